"""Fill the page's template. Everything in it is escaped, and it loads nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, TypeVar

from hvtrain.cli.report import charts
from hvtrain.cli.report.reading import Fault
from hvtrain.cli.report.spread import PASSES, Spread, find_spread

PAGE_VERSION = 1
PAGE_MARK = 'name="generator" content="hvtrain report'
MAX_DETAILED = 50
_DRAWN = ("history", "context", "load")
_SURVIVED = ("out-of-memory", "bad-input", "nonfinite")  # any other that is not fatal is a finding
_MAX_CHARACTERS = 20_000  # of one piece of evidence
_MAX_DEPTH = 5
_MAX_ROWS = 200
T = TypeVar("T")
Rows = list[tuple[str, Any]]


@dataclass(frozen=True)
class Section:
    fault: Fault
    spread: Spread | None
    evidence: Rows


def from_evidence(fault: Fault, read: Callable[[Fault], T], problems: list[str]) -> T | None:
    """Damaged evidence costs only its own part of the page."""
    try:
        return read(fault)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
        problem = f"{fault.path}: part of the evidence is damaged and left out. Copy it again."
        if problem not in problems:
            problems.append(problem)
        return None


def render_page(title: str, faults: list[Fault], problems: list[str], timeline: str | None) -> str:
    """Adds to `problems`. The first fault is the verdict."""
    import jinja2  # only this command pays for it

    sections = [
        Section(
            fault,
            from_evidence(fault, find_spread, problems),
            from_evidence(fault, _evidence, problems) or [],
        )
        for fault in faults[:MAX_DETAILED]
    ]
    findings = [
        s for s in sections[1:] if not (s.fault.fatal or s.fault.kind.startswith(_SURVIVED))
    ]
    survived = [fault.step for fault in faults if not fault.fatal]
    # A watchdog's report has no history, but an earlier event's may still show the run.
    histories = (
        from_evidence(fault, lambda own: charts.chart_history(own, survived), problems)
        for fault in faults
    )
    history = next(filter(None, histories), None)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        version=PAGE_VERSION,
        title=title,
        verdict=sections[0],
        findings=findings,
        others=[own for own in sections[1:] if own not in findings],
        undetailed=faults[MAX_DETAILED:],
        history=history,
        problems=problems,
        timeline=timeline,
        passes=PASSES,
        box=charts,
    )


def _evidence(fault: Fault) -> Rows:
    return [_row(key, value) for key, value in fault.evidence.items() if key not in _DRAWN]


def _row(name: object, value: Any, depth: int = _MAX_DEPTH) -> tuple[str, Any]:
    """A text, or the rows of a table within the table."""
    label = str(name).replace("_", " ")
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value, start=1))
    if isinstance(value, dict) and depth:
        filled = [item for item in value.items() if item[1] not in (None, [], {})][:_MAX_ROWS]
        return label, [_row(key, item, depth - 1) for key, item in filled]
    return label, _text(value)[:_MAX_CHARACTERS]


def _text(value: Any) -> str:
    if isinstance(value, list):
        parts = []
        for item in value:
            if isinstance(item, list):
                parts.append(f"({_text(item)})")
            else:
                parts.append(_text(item).rstrip("\n"))
        if any("\n" in str(item) for item in value):
            return "\n".join(parts)
        return ", ".join(parts)
    if value is None or isinstance(value, bool):
        return {None: "unknown", True: "yes", False: "no"}[value]
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value)

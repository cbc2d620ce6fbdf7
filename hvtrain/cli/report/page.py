"""Fill the page's template. Everything in it is escaped, and it loads nothing."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, TypeVar

from hvtrain.cli.report import charts
from hvtrain.cli.report.reading import Fault
from hvtrain.cli.report.spread import PASSES, Spread, find_spread

PAGE_VERSION = 1
PAGE_MARK = 'name="generator" content="hvtrain report'
MAX_DETAILED = 50
_DRAWN = ("history", "context")
_MAX_CHARACTERS = 20_000  # of one piece of evidence
T = TypeVar("T")


@dataclass(frozen=True)
class Section:
    fault: Fault
    spread: Spread | None
    evidence: list[tuple[str, str]]


def from_evidence(fault: Fault, read: Callable[[Fault], T], problems: list[str]) -> T | None:
    """Damaged evidence costs only its own part of the page."""
    try:
        return read(fault)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
        problem = f"{fault.path}: part of the evidence is damaged and left out. Copy it again."
        problems += [problem] * (problem not in problems)
        return None


def render_page(title: str, faults: list[Fault], problems: list[str], timeline: str | None) -> str:
    """Adds to `problems`. The first fault is the verdict."""
    import jinja2  # only this command pays for it

    sections = [
        Section(
            fault,
            from_evidence(fault, find_spread, problems),
            from_evidence(fault, lambda own: list(_evidence(own)), problems) or [],
        )
        for fault in faults[:MAX_DETAILED]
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
        others=sections[1:],
        undetailed=faults[MAX_DETAILED:],
        history=history,
        problems=problems,
        timeline=timeline,
        passes=PASSES,
        box=charts,
    )


def _evidence(fault: Fault) -> Iterator[tuple[str, str]]:
    for key, value in fault.evidence.items():
        if key not in _DRAWN:
            yield from ((name, text[:_MAX_CHARACTERS]) for name, text in _flatten(key, value))


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Opened up just far enough for stacks and tracebacks to keep their lines."""
    inner = value.items() if isinstance(value, dict) else None
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        inner = dict(enumerate(value)).items()
    if inner is not None and "\\n" in json.dumps(value):
        for key, item in inner:
            yield from _flatten(f"{name} {key}", item)
    elif isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        yield name, "\n".join(item.rstrip("\n") for item in value)
    else:
        yield name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

"""The command: the verdict on the terminal, and the page and timeline on disk."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from hvtrain.cli.chrome_trace import MAX_ACTIONS, TRACE_MARK, chrome_trace
from hvtrain.cli.outputs import write_own_file
from hvtrain.cli.report.page import PAGE_MARK, from_evidence, render_page
from hvtrain.cli.report.reading import Fault, read_faults
from hvtrain.cli.report.spread import step_shape
from hvtrain.cli.terminal import say
from hvtrain.errors import InputError
from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.pipeline.schedule.timeline import simulate
from hvtrain.runs import RUN_FILE, UNPUBLISHED


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's output_dir.")],
    output: Annotated[
        Path | None, typer.Option(help="The page to write.", show_default="DIR/report.html")
    ] = None,
) -> None:
    """Print a run's verdict, and write its evidence as one HTML page."""
    if (folder / UNPUBLISHED / RUN_FILE).exists():
        if (folder / "faults").is_dir():
            say(f"{folder} also holds reports of its own: `hvtrain report {folder / 'faults'}`.")
        folder /= UNPUBLISHED  # the page is kept from the upload too
    faults, problems = read_faults(folder)
    if faults:
        say(*_summary(faults))
        _write(output or folder / "report.html", folder, faults, problems)
    elif not problems:
        say(f"{folder} holds no fault reports. A run writes them to its output_dir, in faults/.")
    if problems:
        raise InputError("\n".join(problems))


def _summary(faults: list[Fault]) -> Iterator[str]:
    verdict, *others = faults
    if verdict.is_old:
        yield "The newest run has reported no fault. From an earlier run in this folder:"
    if not verdict.fatal:
        yield "No fault stopped the run. The latest event that it survived:"
    yield f"{verdict.kind}: {verdict.message}"
    if verdict.advice:
        yield f"  What to do: {verdict.advice}"
    if isinstance(where := verdict.evidence.get("stack") or verdict.evidence.get("traceback"), str):
        yield where.rstrip()
    sections = {
        "Other fatal faults": [f for f in others if f.fatal and f.is_old == verdict.is_old],
        "Other events, survived": [f for f in others if not f.fatal and f.is_old == verdict.is_old],
        "Earlier runs": [f for f in others if f.is_old != verdict.is_old],
    }
    for heading, section in sections.items():
        if kinds := Counter(fault.kind for fault in section):
            yield f"{heading}: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}"


def _write(page: Path, folder: Path, faults: list[Fault], problems: list[str]) -> None:
    traces = (from_evidence(fault, _timeline, problems) for fault in faults)
    trace = next(filter(None, traces), None)
    timeline = page.parent / f"{page.stem}.timeline.json"
    html = render_page(folder.resolve().name, faults, problems, timeline.name if trace else None)
    write_own_file(page, html, PAGE_MARK, "--output")
    say(f"wrote {page}")
    if trace:
        write_own_file(timeline, trace, TRACE_MARK, "--output")
        say(f"wrote {timeline}, the cost model's schedule, for Perfetto or chrome://tracing")


def _timeline(fault: Fault) -> str | None:
    if (shape := step_shape(fault)) is None:
        return None
    name, stages, microbatches = shape
    if name is None or name not in SCHEDULES or stages * microbatches > MAX_ACTIONS:
        return None
    schedule = SCHEDULES[name]
    usual = None
    if not schedule.takes_any_multiple:
        usual = stages // schedule.stages_per_worker
    # The first release's reports do not give the workers.
    workers = fault.by_rank("context")[0].get("workers", usual)
    if workers not in range(1, stages + 1) or stages % workers or usual not in (None, workers):
        return None
    timeline = simulate(schedule.build(workers, stages, microbatches))
    return json.dumps(chrome_trace(timeline, name, "all stages take equal time"))

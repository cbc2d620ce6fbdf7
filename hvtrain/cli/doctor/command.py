"""The command. Rank 0 speaks for all, unless the ranks cannot reach each other."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from hvtrain.cli.doctor.findings import FINDINGS_MARK, Finding, describe, merge
from hvtrain.cli.doctor.record import Findings
from hvtrain.cli.outputs import write_own_file
from hvtrain.cli.terminal import say

EXIT_UNFIT = 2  # as for any set-up that cannot work


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    output: Annotated[Path | None, typer.Option(help="Also write the JSON to this file.")] = None,
    timeout: Annotated[int, typer.Option(min=1, max=86400, help="Seconds for each check.")] = 120,
) -> None:
    """Check this machine, or under horovodrun or torchrun the whole job. Errors exit with 2."""

    def publish(result: dict[str, Any], size: int) -> None:
        if as_json:
            say(json.dumps(result))
        else:
            say(*describe(result, size))
        if output is not None:
            write_own_file(output, json.dumps(result, indent=1) + "\n", FINDINGS_MARK, "--output")

    def give_up(notes: Findings) -> None:
        try:
            publish(merge({notes.rank: notes.findings}), notes.size)
        finally:
            os._exit(EXIT_UNFIT)  # the main thread is stuck, and exit hooks would wait for it

    notes = Findings(timeout, give_up)
    job = None
    try:
        if _has_torch(notes):
            from hvtrain.cli.doctor.examination import examine

            job = examine(notes)
        by_rank = {notes.rank: notes.findings}
        if job is not None:
            notes.begin("collecting the ranks' findings")
            # Rank 0 prints them all, and every rank exits with the same code.
            by_rank = dict(enumerate(job.gather(notes.findings)))
    finally:
        notes.finish()
    result = merge(by_rank)
    try:
        if job is None or job.rank == 0:
            publish(result, notes.size)
    finally:
        if job is not None:
            job.barrier()  # a launcher kills rank 0 as soon as another rank exits
    if not result["ok"]:
        raise typer.Exit(EXIT_UNFIT)


def _has_torch(notes: Findings) -> bool:
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        remedy = "Install it again: pip install --force-reinstall torch"
        notes.add(Finding("versions", "error", f"torch does not load: {error}", remedy))
        return False
    return True

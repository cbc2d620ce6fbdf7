"""A note in the output folder on its newest run: which reports are older, and how it ended."""

import json
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

RUN_FILE = ".run"
STOP_FILE = "STOP"
# For reports within a folder that transformers may upload. It leaves out names that begin with "_".
UNPUBLISHED = "_hvtrain"
# Set by `hvtrain restart`, so that a fault has a place for its report before there is a Trainer.
FOLDER_VARIABLE = "HVTRAIN_RESTART_DIR"
_MOST_BYTES = 2**26  # of a run file: far more than the names of all a folder's reports
EXIT_TRAINING_FAULT = 1
EXIT_PREEMPTED = 75  # EX_TEMPFAIL


@dataclass(frozen=True)
class Run:
    name: str = ""
    earlier_reports: list[str] = field(default_factory=list)
    processes: list[Any] = field(default_factory=list)  # each rank's identity
    ending: str | None = None  # "exited" or "pre-empted"; a run that is killed leaves None
    version: int = 1


def newest_run(folder: Path) -> Run:
    """Blank if there is no note."""
    path = folder / RUN_FILE
    with suppress(OSError, ValueError, TypeError, RecursionError), path.open("rb") as file:
        run = Run(**json.loads(file.read(_MOST_BYTES)))
        if isinstance(run.earlier_reports, list) and isinstance(run.processes, list):
            return run
    return Run()


def begin_run(folder: Path, processes: list[Any]) -> None:
    reports = sorted(path.name for path in folder.glob("faults/*.json"))
    _write(folder, Run(secrets.token_hex(8), reports, processes))


def end_run(folder: Path, process: Any, ending: str) -> None:
    """Any of its ranks may say so, and the first word holds."""
    if process in (run := newest_run(folder)).processes and run.ending is None:
        _write(folder, replace(run, ending=ending))


def replace_file(path: Path, text: str) -> None:
    """Whole or not at all, even if several ranks write it at once."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write(folder: Path, run: Run) -> None:
    with suppress(OSError):  # a full disk is for the checkpoints to report
        replace_file(folder / RUN_FILE, json.dumps(asdict(run)))

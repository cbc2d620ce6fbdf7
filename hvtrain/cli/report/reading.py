"""Find a run's fault reports, and check the fields that every one must have."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import NoneType
from typing import Any

from hvtrain.errors import InputError
from hvtrain.files import read_json
from hvtrain.report import REPORT_VERSION
from hvtrain.runs import newest_run

MAX_REPORT_BYTES = 2**26
_FIELDS: dict[str, tuple[type, ...]] = {
    "kind": (str,),
    "fatal": (bool,),
    "step": (int, NoneType),
    "ranks": (list,),
    "stage": (int, NoneType),
    "microbatch": (int, NoneType),
    "module": (str, NoneType),
    "phase": (str, NoneType),
    "message": (str,),
    "evidence": (dict,),
    "advice": (str, NoneType),
}
_REPEAT = re.compile(r"-([0-9]+)$")


@dataclass(frozen=True)
class Fault:
    path: Path
    kind: str
    fatal: bool
    step: int | None
    ranks: list[int]
    stage: int | None
    microbatch: int | None
    module: str | None
    phase: str | None
    message: str
    evidence: dict[str, Any]
    advice: str | None
    is_old: bool = False  # whether a later run has used the folder

    def by_rank(self, part: str) -> list[Any]:
        """The ranks' entries for a part of the evidence, which any report may lack."""
        return list((self.evidence.get(part) or {}).values())


def read_faults(folder: Path) -> tuple[list[Fault], list[str]]:
    """The faults, the newest run's verdict first, and why any file was unreadable."""
    faults = []
    problems = []
    earlier = newest_run(folder).earlier_reports
    for path in _report_files(folder):
        try:
            faults.append(replace(_read_fault(path), is_old=path.name in earlier))
        except InputError as error:
            problems.append(str(error))
    faults.sort(key=_recency, reverse=True)
    if verdict := next((f for f in faults if f.fatal and f.is_old == faults[0].is_old), None):
        faults = [verdict, *(fault for fault in faults if fault is not verdict)]
    return faults, problems


def _report_files(folder: Path) -> list[Path]:
    try:
        names = {path.name for path in folder.iterdir()}
        if "faults" in names:
            return sorted(p for p in (folder / "faults").iterdir() if p.match("[!.]*.json"))
    except OSError as error:
        raise InputError(
            f"Cannot list {error.filename}: {error.strerror}. Name a run's output_dir."
        ) from None
    # Reports that were copied out of their run, among other files.
    return sorted(folder / name for name in names if Path(name).match("step-*.json"))


def _read_fault(path: Path) -> Fault:
    try:
        values = read_json(path, max_bytes=MAX_REPORT_BYTES)
    except InputError as error:
        raise InputError(f"{error} {_remedy(path)}") from None
    version = values.get("version")
    if type(version) is int and version > REPORT_VERSION:
        raise InputError(
            f"{path} is a version {version} report, and this hvtrain reads version "
            f"{REPORT_VERSION}. Upgrade hvtrain."
        )
    for key, types in {"version": (int,), **_FIELDS}.items():
        value = values.get(key)
        is_right = type(value) in types
        if not is_right or (key == "ranks" and any(type(r) is not int for r in values[key])):
            found = f"{value!r:.40}" if key in values else "missing"
            raise InputError(f"{path}: {key} is {found}. {_remedy(path)}")
    return Fault(path, **{key: values.get(key) for key in _FIELDS})


def _remedy(path: Path) -> str:
    return f"It is damaged, or no fault report: copy it again, or move it out of {path.parent}."


def _recency(fault: Fault) -> tuple[bool, int, int]:
    number = 1  # among the reports of one step and kind
    if repeat := _REPEAT.search(fault.path.stem):
        number = int(repeat[1])
    return not fault.is_old, fault.step or 0, number

"""The fault report and its file."""

import json
import logging
import math
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from hvtrain.errors import TrainingFault
from hvtrain.runs import newest_run, replace_file

REPORT_VERSION = 1

Report = dict[str, Any]
log = logging.getLogger("hvtrain")
_tensor_ranks: dict[int, int] = {}  # by rank, if the job has several


def note_tensor_ranks(groups: Iterable[Sequence[int]]) -> None:
    """So that every report can name them. Each group is those of one stage."""
    _tensor_ranks.clear()
    for group in groups:
        if len(group) > 1:
            _tensor_ranks.update({rank: number for number, rank in enumerate(group)})


class Hint(NamedTuple):
    """A sentence of advice that holds only where the user could still turn to `about`."""

    text: str
    about: str


def advise(*sentences: str | Hint, ruled_out: Collection[str]) -> str:
    """`ruled_out` names the settings that are on already, and what the loop does not have."""
    fitting = []
    for sentence in sentences:
        if isinstance(sentence, str):
            fitting.append(sentence)
        elif sentence.about not in ruled_out:
            fitting.append(sentence.text)
    return " ".join(fitting)


def make_report(
    kind: str,
    message: str,
    advice: str,
    *,
    step: int,
    ranks: Iterable[int],
    stage: int | None = None,
    microbatch: int | None = None,
    module: str | None = None,
    phase: str | None = None,
    evidence: dict[str, Any] | None = None,
    fatal: bool = True,
) -> Report:
    """The message is given the place as its opening."""
    ranks = sorted(set(ranks))
    return {
        "version": REPORT_VERSION,
        "kind": kind,
        "fatal": fatal,
        "step": step,
        "ranks": ranks,
        "stage": stage,
        "microbatch": microbatch,
        "module": module,
        "phase": phase,
        "message": f"{locate(step, ranks, stage, microbatch)}: {message}",
        "evidence": strict_json(evidence or {}),
        "advice": advice,
    }


def place_of(found: dict[str, Any]) -> dict[str, Any]:
    """Those of its entries that are arguments of `make_report`."""
    return {key: found.get(key) for key in ("stage", "microbatch", "module", "phase")}


def locate(
    step: int, ranks: Iterable[int], stage: int | None = None, microbatch: int | None = None
) -> str:
    """Such as "step 3, rank 1, stage 0, micro-batch 2"."""
    ranks = list(ranks)
    parts = [f"step {step}", name_ranks(ranks)]
    if stage is not None:
        parts.append(f"stage {stage}")
    if len(among := {_tensor_ranks.get(rank) for rank in ranks}) == 1 and None not in among:
        parts.append(f"tensor rank {among.pop()}")
    if microbatch is not None:
        parts.append(f"micro-batch {microbatch}")
    return ", ".join(part for part in parts if part)


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in sorted(set(ranks))]
    if len(names) > 1:
        return f"ranks {', '.join(names[:-1])} and {names[-1]}"
    if names:
        return f"rank {names[0]}"
    return ""


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float` reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return value


def announce(report: Report, output_dir: Path | None, *, replace: bool = False) -> None:
    """With `replace`, several ranks may write the same report, and one file results."""
    path = write_report(report, output_dir, replace=replace)
    where = report["evidence"].get("stack") or report["evidence"].get("traceback") or ""
    lines = [str(TrainingFault(report))]
    if where:
        lines.append(where.rstrip())
    if path:
        lines.append(f"The fault report is in {path}; `hvtrain report` shows it.")
    level = logging.ERROR if report["fatal"] else logging.WARNING
    log.log(level, "%s", "\n".join(lines))


def write_report(report: Report, output_dir: Path | None, *, replace: bool = False) -> Path | None:
    """Overwrites only this run's report, if told to. A full disk never hides the fault itself."""
    if output_dir is None:
        return None
    folder = output_dir / "faults"
    stem = f"step-{report['step']:08d}-{report['kind']}"
    names = (folder / f"{stem}{f'-{n}' if n > 1 else ''}.json" for n in count(1))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = newest_run(output_dir).earlier_reports
        path = next(n for n in names if not n.exists() or (replace and n.name not in earlier))
        replace_file(path, json.dumps(report, indent=1) + "\n")
    except OSError as error:
        log.warning("could not write the fault report to %s: %s", folder, error)
        return None
    return path

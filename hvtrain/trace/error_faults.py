"""Reports for exceptions: running out of memory, a failed device, and all the rest."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch

from hvtrain.comm.engine import ProtocolError
from hvtrain.comm.job import Job
from hvtrain.comm.progress import Position
from hvtrain.devices.memory import UnorderedAccessError
from hvtrain.errors import InputError, shared
from hvtrain.trace.report import Report, locate, make_report
from hvtrain.trace.transfer_faults import race_report

_ALLOCATION_FAILURES = ("can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
_TRACEBACK_CHARACTERS = 8000


def is_device_error(error: BaseException) -> bool:
    """After one of these, nothing on the device can be read."""
    if is_out_of_memory(error):
        return False
    return isinstance(error, torch.AcceleratorError) or str(error).startswith("CUDA error")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in _ALLOCATION_FAILURES)
    )


def ends_the_job(error: BaseException, position: Position) -> bool:
    """Whether the ranks cannot even agree on it, or an update is left half applied."""
    half_applied = position.phase == "optimizer"
    return half_applied or is_device_error(error) or isinstance(error, ProtocolError)


def local_report(job: Job, error: BaseException) -> Report:
    """For an error that this rank cannot share by a collective."""
    progress = job._progress
    failure = describe_failure(error, progress.position)
    failure["stage"] = (
        job.stage if job.stages > 1 and failure["stage"] is None else failure["stage"]
    )
    report = error_report(progress.step, [None] * job.rank + [failure])
    if is_device_error(error):
        return report | _device_findings(job, failure["error"], report["evidence"])
    if isinstance(error, ProtocolError):
        ranks = sorted({job.rank, error.peer})
        return report | {
            "kind": "collective-mismatch",
            "ranks": ranks,
            "message": f"{locate(progress.step, ranks)}: rank {job.rank} {error}.",
            "advice": "The ranks of one replica must read the same batches, and call step, "
            "evaluate and the pipeline in the same order. If they do, check the transport.",
        }
    if report["kind"] == "out-of-memory" and progress.position.phase == "optimizer":
        report["message"] += " The update is half applied, so it cannot be tried again."
        report["advice"] = "The optimizer's state does not fit. Use more stages."
    return report


def _device_findings(job: Job, error: str, evidence: dict[str, Any]) -> dict[str, Any]:
    progress = job._progress
    suspect = progress.unfinished or progress.position
    last = progress.finished and progress.finished._asdict()
    known = "No work is known to have finished before it."
    if last is not None:
        known = "The last work known to have finished is the {phase} pass of stage {stage}, "
        known = known.format(**last) + f"micro-batch {last['microbatch']}."
    where = locate(progress.step, [job.rank], suspect.stage, suspect.microbatch)
    return suspect._asdict() | {
        "kind": "device-error",
        "message": f"{where}: the device failed, and this {suspect.phase} work is the first that "
        f"did not finish. {known} The error surfaced as {error}",
        "advice": "A device reports errors late, so the traceback may show an innocent call; "
        "CUDA_LAUNCH_BLOCKING=1 makes it exact. `hvtrain doctor` looks for a display watchdog "
        "and mixed GPUs. Run the same command again to resume from the last checkpoint.",
        "evidence": evidence | {"finished": last, "unfinished": suspect._asdict()},
    }


def describe_failure(error: BaseException, position: Position) -> dict[str, Any]:
    """As JSON, so that ranks can share it."""
    headline = str(error).strip().partition("\n")[0][:500]
    failure: dict[str, Any] = position._asdict() | {
        "error": type(error).__name__ + f": {headline}" * bool(headline),
        "traceback": "".join(traceback.format_exception(error))[-_TRACEBACK_CHARACTERS:],
        "out_of_memory": is_out_of_memory(error),
        "bad_input": str(error) if isinstance(error, InputError) else None,
    }
    if isinstance(error, UnorderedAccessError):
        accesses = {"earlier": str(error.earlier), "later": str(error.later)}
        failure["race"] = accesses | {"missing": error.remedy}
    return failure


def raise_bad_input(failures: Sequence[dict[str, Any] | None], cause: Exception | None) -> None:
    """One rank's bad input is every rank's, and is no training fault."""
    found = {rank: f["bad_input"] for rank, f in enumerate(failures) if f and f["bad_input"]}
    for rank, message in found.items():
        whose = "" if len(found) == len(failures) else f"On rank {rank}: "
        raise shared(InputError(whose + message)) from cause


def error_report(step: int, failures: Sequence[dict[str, Any] | None]) -> Report:
    """`failures` has an entry for each rank: None for one that only stopped because a peer did."""
    found = {rank: failure for rank, failure in enumerate(failures) if failure}
    worst = {rank: f for rank, f in found.items() if not f["out_of_memory"]} or found
    rank, first = next(iter(worst.items()))
    if "race" in first:
        return race_report(step, rank, first)
    advice = "Fix the cause of this exception; the other ranks only stopped with it."
    if first["out_of_memory"] and first["phase"] == "loading":
        advice = "The loader cannot be tried again. Give it smaller batches, and resume."
    elif first["out_of_memory"]:
        advice = "Use more micro-batches or stages, recompute=True, or a smaller batch."
    return make_report(
        "out-of-memory" if first["out_of_memory"] else "rank-error",
        f"{locate(step, worst, first['stage'], first['microbatch'])}, during {first['phase']}: "
        f"{first['error'].rstrip('.')}.",
        advice,
        step=step,
        ranks=worst,
        stage=first["stage"],
        microbatch=first["microbatch"],
        phase=first["phase"],
        evidence={"error": first["error"], "traceback": first["traceback"]},
    )

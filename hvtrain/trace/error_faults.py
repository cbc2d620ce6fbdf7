"""Reports for exceptions: running out of memory, a failed device, and all the rest."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch

from hvtrain.comm.progress import Position
from hvtrain.devices.memory import UnorderedAccessError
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


def describe_failure(error: BaseException, position: Position) -> dict[str, Any]:
    """As JSON, so that ranks can share it."""
    headline = str(error).strip().partition("\n")[0][:500]
    failure: dict[str, Any] = position._asdict() | {
        "error": type(error).__name__ + f": {headline}" * bool(headline),
        "traceback": "".join(traceback.format_exception(error))[-_TRACEBACK_CHARACTERS:],
        "out_of_memory": is_out_of_memory(error),
    }
    if isinstance(error, UnorderedAccessError):
        accesses = {"earlier": str(error.earlier), "later": str(error.later)}
        failure["race"] = accesses | {"missing": error.remedy}
    return failure


def error_report(step: int, failures: Sequence[dict[str, Any] | None]) -> Report:
    """`failures` has an entry for each rank: None for one that only stopped because a peer did."""
    found = {rank: failure for rank, failure in enumerate(failures) if failure}
    worst = {rank: f for rank, f in found.items() if not f["out_of_memory"]} or found
    rank, first = next(iter(worst.items()))
    if "race" in first:
        return race_report(step, rank, first)
    advice = "Fix the cause of this exception; the other ranks only stopped with it."
    if first["out_of_memory"]:
        advice = "Use more micro-batches or stages, recompute=True, or a smaller batch."
    return make_report(
        "out-of-memory" if first["out_of_memory"] else "rank-error",
        f"{locate(step, worst, first['stage'], first['microbatch'])}, during {first['phase']}: "
        f"{first['error']}",
        advice,
        step=step,
        ranks=worst,
        stage=first["stage"],
        microbatch=first["microbatch"],
        phase=first["phase"],
        evidence={"error": first["error"], "traceback": first["traceback"]},
    )

"""Reports for exceptions: running out of memory, a failed device, and all the rest."""

import os
import re
import traceback
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from hvtrain.comm.group import Group
from hvtrain.comm.mailbox import ProtocolError
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.progress import Position
from hvtrain.devices.memory import UnorderedAccessError
from hvtrain.errors import InputError, PeerAbortedError, shared
from hvtrain.report import Hint, Report, advise, make_report, place_of

# The host's allocator, CUDA's own, and those of cuBLAS, cuDNN and their like.
_ALLOCATION_FAILURE = re.compile(
    "can't allocate memory|CUDA error: out of memory|_ALLOC(ATION)?_FAILED"
)
# What NCCL, Gloo and Horovod say when a connection fails.
_NETWORK_FAILURE = re.compile(
    "there was a network error|unhandled system error|NCCL communicator was aborted"
    "|gloo/transport|Horovod has been shut down"
)
NETWORK_ADVICE = (
    "Run the same command again to resume from the last checkpoint. If it recurs, run `hvtrain "
    "doctor` under the launcher, and train with NCCL_DEBUG=WARN."
)
_TRACEBACK_CHARACTERS = 8000
_LATE_ERRORS = (
    "A device reports errors late, so the traceback may show an innocent call; "
    "CUDA_LAUNCH_BLOCKING=1 makes it exact. "
)
RECOMPUTE_HINT = Hint("recompute=True saves most.", about="recompute=True")
LEAK_ADVICE = (
    "Something keeps each step's tensors or their graph, so a smaller batch only puts the end off. "
    "Look for a loss or a metric that is stored or summed without .detach() or .item()."
)
_leak = 0.0  # bytes a step. Memory is the whole process's, wherever it runs out.


def note_leak(bytes_a_step: float) -> None:
    global _leak
    _leak = bytes_a_step


def describe_leak(bytes_a_step: float) -> str:
    return f"memory in use grows by {bytes_a_step / 2**20:.1f} MiB with every step: a leak."


class Failure(NamedTuple):
    """An exception that ended this rank's part in a pass."""

    error: Exception
    position: Position


def own_error(failure: Failure | None) -> Exception | None:
    """None too if this rank only stopped because another did."""
    if failure is None or isinstance(failure.error, PeerAbortedError):
        return None
    return failure.error


def headline(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:500]


def is_device_error(error: BaseException) -> bool:
    """After one of these, nothing on the device can be read."""
    if is_out_of_memory(error):
        return False
    return isinstance(error, torch.AcceleratorError) or str(error).startswith("CUDA error")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILURE.search(str(error)))
    )


def is_network_error(error: BaseException) -> bool:
    """A peer's death looks the same, so the watchdog must have its say first."""
    return isinstance(error, RuntimeError) and bool(_NETWORK_FAILURE.search(str(error)))


def ends_the_job(error: BaseException, position: Position) -> bool:
    """Whether the ranks cannot even agree on it, or an update is left half applied."""
    half_applied = position.phase == "optimizer"
    cannot_agree = is_network_error(error) or isinstance(error, ProtocolError)
    return half_applied or cannot_agree or is_device_error(error)


def local_report(mesh: Mesh, error: BaseException) -> Report:
    """For an error that this rank cannot share by a collective."""
    step = mesh.progress.step
    position = mesh.progress.position
    if position.stage is None and mesh.stages > 1:
        position = position._replace(stage=mesh.here.stage)
    failure = describe_failure(error, position)
    report = _error_report(step, {mesh.rank: failure})
    if is_device_error(error):
        return _device_report(mesh, report["evidence"])
    if is_network_error(error):
        return report | {"kind": "network-error", "advice": NETWORK_ADVICE}
    if isinstance(error, ProtocolError):
        return make_report(
            "collective-mismatch",
            f"rank {mesh.rank} {error}.",
            "The ranks of one replica must read the same batches, and call step, evaluate and the "
            "pipeline in the same order. If they do, check the transport.",
            step=step,
            ranks=[mesh.rank, error.peer],
            evidence=report["evidence"],
            **place_of(failure),
        )
    if report["kind"] == "out-of-memory" and position.phase == "optimizer":
        report["message"] += " The update is half applied, so it cannot be tried again."
        if "leak" not in report["evidence"]:
            report["advice"] = "The optimizer's state does not fit. Use more stages."
    return report


def shared_report(
    world: Group, step: int, failure: Failure | None, ruled_out: Collection[str]
) -> Report | None:
    """All ranks call this. One rank's bad input is raised on every rank, and is no fault."""
    error = own_error(failure)
    failures = world.gather(describe_failure(*failure) if failure and error else None)
    found = {rank: failure for rank, failure in enumerate(failures) if failure}
    bad_inputs = {rank: f["bad_input"] for rank, f in found.items() if f["bad_input"]}
    if bad_inputs:
        first = min(bad_inputs)
        message = bad_inputs[first]
        if len(bad_inputs) < world.size:
            message = f"On rank {first}: {message}"
        raise shared(InputError(message)) from error
    if found:
        return _error_report(step, found, ruled_out)
    return None


def _device_report(mesh: Mesh, evidence: dict[str, Any]) -> Report:
    progress = mesh.progress
    suspect = (progress.unfinished or progress.position)._asdict()
    last = progress.finished and progress.finished._asdict()
    known = "No work is known to have finished before it."
    if last is not None and last["stage"] is None:
        known = f"The last work known to have finished is in phase '{last['phase']}'."
    elif last is not None:
        known = "The last work known to have finished is the {phase} pass of stage {stage}, "
        known = known.format(**last) + f"micro-batch {last['microbatch']}."
    advice = (
        "`hvtrain doctor` looks for a display watchdog and mixed GPUs. Run the same command "
        "again to resume from the last checkpoint."
    )
    if os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
        advice = _LATE_ERRORS + advice
    return make_report(
        "device-error",
        f"the device failed, and this {suspect['phase']} work is the first that did not finish. "
        f"{known} The error surfaced as {evidence['error']}",
        advice,
        step=progress.step,
        ranks=[mesh.rank],
        evidence=evidence | {"finished": last, "unfinished": suspect},
        **place_of(suspect),
    )


def describe_failure(error: BaseException, position: Position) -> dict[str, Any]:
    """As JSON, so that ranks can share it."""
    summary = type(error).__name__
    if headline(error):
        summary += f": {headline(error)}"
    failure: dict[str, Any] = position._asdict() | {
        "error": summary,
        "traceback": "".join(traceback.format_exception(error))[-_TRACEBACK_CHARACTERS:],
        "out_of_memory": is_out_of_memory(error),
        "leak": _leak if is_out_of_memory(error) else 0.0,
        "bad_input": str(error) if isinstance(error, InputError) else None,
    }
    if isinstance(error, UnorderedAccessError):
        accesses = {"earlier": str(error.earlier), "later": str(error.later)}
        failure["race"] = accesses | {"missing": error.remedy}
    return failure


def race_report(step: int, rank: int, failure: dict[str, Any]) -> Report:
    race = failure["race"]
    return make_report(
        "stream-race",
        f"{race['earlier']}, then {race['later']}, and no event orders the two.",
        f"{race['missing'][0].upper()}{race['missing'][1:]}.",
        step=step,
        ranks=[rank],
        evidence={
            "accesses": [race["earlier"], race["later"]],
            "missing_wait": race["missing"],
            "traceback": failure["traceback"],
        },
        **place_of(failure),
    )


def _error_report(
    step: int, found: dict[int, dict[str, Any]], ruled_out: Collection[str] = ()
) -> Report:
    worst = {rank: f for rank, f in found.items() if not f["out_of_memory"]} or found
    rank, first = next(iter(worst.items()))
    if "race" in first:
        return race_report(step, rank, first)
    advice = "Fix the cause of this exception; the other ranks only stopped with it."
    message = f"during {first['phase']}: {first['error'].rstrip('.')}."
    evidence = {"error": first["error"], "traceback": first["traceback"]}
    if first["leak"]:
        message = f"{message} Before that, {describe_leak(first['leak'])}"
        advice = LEAK_ADVICE
        evidence["leak"] = first["leak"]
    elif first["out_of_memory"] and first["phase"] == "loading":
        advice = "The loader cannot be tried again. Give it smaller batches, and resume."
    elif first["out_of_memory"]:
        advice = advise(
            "Use more micro-batches or stages, or a smaller batch.",
            RECOMPUTE_HINT,
            ruled_out=ruled_out,
        )
    return make_report(
        "out-of-memory" if first["out_of_memory"] else "rank-error",
        message,
        advice,
        step=step,
        ranks=worst,
        evidence=evidence,
        **place_of(first),
    )

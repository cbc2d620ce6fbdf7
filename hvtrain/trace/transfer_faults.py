"""Reports for a tensor that changed between two stages, and for a fault that does not recur."""

from typing import Any

from hvtrain.trace.report import Report, locate, make_report

_LINK_ADVICE = (
    "The link itself is at fault. On GPUs the usual cause is peer-to-peer traffic through an "
    "IOMMU or PCIe ACS: boot with iommu=pt or disable ACS, and confirm with `hvtrain doctor`. "
    "Until then, Pipeline(..., through_host=[({low}, {high})]) stages this link through the host."
)
_NETWORK_ADVICE = (
    "The transport between these ranks is at fault. Check the network adapters and the MPI "
    "build; with CUDA-aware MPI, also the IOMMU and PCIe ACS settings. `horovodrun --gloo` "
    "stages this link through the host and plain TCP."
)
_RACE_ADVICE = (
    "Look for code that uses streams of its own or non_blocking copies, or that overwrites a "
    "tensor it has already returned; each needs wait_stream and record_stream. To see both "
    "accesses, run on devices=['cpu', ...] with HVTRAIN_CHECK_STREAMS=1. If there is no such "
    "code, suspect the hardware, and run `hvtrain doctor`."
)


def transfer_report(
    step: int, rank: int, mismatch: dict[str, Any], recurs: bool | None, sender: int | None = None
) -> Report:
    """`rank` received the tensor. `recurs` is what a serialised replay found, if one ran."""
    source, target = mismatch["source"], mismatch["target"]
    ranks = {rank, rank if sender is None else sender}
    message = (
        f"{locate(step, ranks, None, mismatch['microbatch'])}: {mismatch['tensor']} changed on its "
        f"way from stage {source} to stage {target}, in the {mismatch['phase']} pass (fingerprint "
        f"{mismatch['sent']} when sent, {mismatch['received']} when received)."
    )
    advice = _LINK_ADVICE.format(low=min(source, target), high=max(source, target))
    advice = advice if len(ranks) == 1 else _NETWORK_ADVICE
    if recurs:
        message += " It changed again with every transfer waited for, so this is not a race."
    elif recurs is not None:
        message += " It arrived intact with every transfer waited for: a race, or a passing fault."
        advice = _RACE_ADVICE
    return make_report(
        "stream-race" if recurs is False else "transfer-corrupt",
        message,
        advice,
        step=step,
        ranks=ranks,
        stage=target,
        microbatch=mismatch["microbatch"],
        phase=mismatch["phase"],
        evidence={"edge": [source, target], "recurs_when_serialised": recurs, **mismatch},
    )


def vanished_report(step: int, ranks: list[int], symptom: str, seen: dict[str, Any]) -> Report:
    """`seen` is the earliest place at which the step's own probes met a non-finite value."""
    stage, microbatch, module = (seen.get(key) for key in ("stage", "microbatch", "module"))
    where = f", first seen in the output of '{module}'" if module else ""
    return make_report(
        "stream-race",
        f"{locate(step, ranks, stage, microbatch)}: {symptom} was not finite{where}. A replay with "
        "the same data, weights and randomness, waiting after every operation, was finite, so the "
        "arithmetic is not to blame: this is a race, or a passing hardware fault.",
        _RACE_ADVICE + " trace='module' names the module even when a fault does not recur.",
        step=step,
        ranks=ranks,
        stage=stage,
        microbatch=microbatch,
        module=module,
        phase=seen.get("phase"),
        evidence={"recurs_when_serialised": False},
    )


def race_report(step: int, rank: int, failure: dict[str, Any]) -> Report:
    """A race that a checker caught in the act."""
    race = failure["race"]
    return make_report(
        "stream-race",
        f"{locate(step, [rank], failure['stage'], failure['microbatch'])}: {race['earlier']}, then "
        f"{race['later']}, and no event orders the two.",
        f"{race['missing'][0].upper()}{race['missing'][1:]}.",
        step=step,
        ranks=[rank],
        stage=failure["stage"],
        microbatch=failure["microbatch"],
        phase=failure["phase"],
        evidence={
            "accesses": [race["earlier"], race["later"]],
            "missing_wait": race["missing"],
            "traceback": failure["traceback"],
        },
    )

"""Reports for a race that was caught in the act, and for a fault that does not recur."""

import socket
from typing import Any

from hvtrain.faults.evidence import Evidence
from hvtrain.faults.report import Report, make_report, place_of

_BOTH_ACCESSES = {  # by whether the loop is the user's own
    False: "HVTRAIN_CHECK_STREAMS=1, on devices=['cpu', ...], names both accesses of a race.",
    True: "watch(..., check_streams=True) names both accesses of a race.",
}


def race_advice(*, own_loop: bool) -> str:
    return (
        "Look for code that uses streams of its own or non_blocking copies, or that overwrites a "
        "tensor it has already returned; each needs wait_stream and record_stream. "
        f"{_BOTH_ACCESSES[own_loop]} If there is none, suspect the hardware: run `hvtrain doctor`."
    )


def vanished_report(
    evidence: Evidence, ranks: list[int], symptom: str, seen: dict[str, Any]
) -> Report:
    """`seen` is the earliest place at which the step's own probes met a non-finite value."""
    where = f", first seen at '{seen['module']}'" if seen.get("module") else ""
    text = (
        f"{'the loss' if symptom == 'losses' else 'a gradient'} was not finite{where}. A replay "
        "with the same data, weights and randomness, waiting after every operation, was finite."
    )
    report = unrepeatable_report(evidence, ranks, text, seen, {"recurs_when_serialised": False})
    if not (evidence.own_loop or seen.get("module")):
        report["advice"] += " trace='module' names the module even when a fault does not recur."
    return report


def unrepeatable_report(
    evidence: Evidence, ranks: list[int], text: str, place: dict[str, Any], figures: dict[str, Any]
) -> Report:
    """All ranks call this."""
    own = {item.stage: item.device for item in evidence.learners}.get(place.get("stage"))
    device = f"{(own or evidence.devices[0]).name} on {socket.gethostname()}"
    device = evidence.mesh.world.gather(device)[ranks[0]] if len(ranks) == 1 else "the hardware"
    return make_report(
        "unrepeatable-result",
        f"{text} The result does not repeat, so suspect {device}, or a race between streams.",
        "If it happens there again, replace that card; `nvidia-smi -q -d ECC` and `hvtrain doctor` "
        "may show why. Code that uses streams of its own or non_blocking copies needs wait_stream "
        f"and record_stream. {_BOTH_ACCESSES[evidence.own_loop]}",
        step=evidence.step,
        ranks=ranks,
        evidence=figures | {"device": device},
        **place_of(place),
    )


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

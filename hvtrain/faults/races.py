"""Reports for a fault that does not recur."""

import math
import socket
from typing import Any

from hvtrain.faults.origins import SKIP_ADVICE
from hvtrain.faults.record import Record, Repeated
from hvtrain.report import Report, make_report, place_of

_SUMMING_NOISE = 1e-3  # how far the order of a card's sums may move a loss or a norm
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


def is_random(record: Record, first: Repeated | None) -> bool:
    """Whether the model has noise of its own, so that no two runs agree. All ranks call this."""
    second = record.repeat()
    differs = first is not None and first.has_drawn
    if first is not None and second is not None:
        for one, other in zip(first.share, second.share, strict=True):
            if math.isfinite(one + other) and not math.isclose(one, other, rel_tol=_SUMMING_NOISE):
                differs = True
    return any(record.mesh.world.gather(differs))


def vanished_report(record: Record, ranks: list[int], symptom: str, seen: dict[str, Any]) -> Report:
    """`seen` is the earliest place at which the step's own probes met a non-finite value."""
    text = {"losses": "the loss", "gradients": "a gradient"}[symptom] + " was not finite"
    if seen.get("module"):
        text += f", first seen at '{seen['module']}'"
    if is_random(record, record.repeat()):
        phase = {"losses": "forward", "gradients": "backward"}[symptom]
        report = make_report(
            f"nonfinite-{phase}",
            f"{text}. The model draws random numbers of its own, and a replay with other such "
            "numbers was finite.",
            "Look for a draw that the model cannot take, such as a zero that it divides by. With "
            "torch's global generator, a replay names the operation." + SKIP_ADVICE,
            step=record.step,
            ranks=ranks,
            evidence={"is_random": True},
            **place_of(seen | {"phase": phase}),
        )
    else:
        text += (
            ". A replay with the same data, weights and randomness, waiting after every operation, "
            "was finite."
        )
        figures = {"recurs_when_serialised": False}
        report = unrepeatable_report(record, ranks, text, seen, figures)
    if not (record.own_loop or seen.get("module")):
        report["advice"] += " trace='module' names the module even when a fault does not recur."
    return report


def unrepeatable_report(
    record: Record, ranks: list[int], text: str, place: dict[str, Any], figures: dict[str, Any]
) -> Report:
    """All ranks call this."""
    own = {item.stage: item.device for item in record.learners}.get(place.get("stage"))
    device = f"{(own or record.devices[0]).name} on {socket.gethostname()}"
    if len(ranks) == 1:
        device = record.mesh.world.gather(device)[ranks[0]]
    else:
        device = "the hardware"
    return make_report(
        "unrepeatable-result",
        f"{text} The result does not repeat, so suspect {device}, or a race between streams.",
        "If it happens there again, replace that card; `nvidia-smi -q -d ECC` and `hvtrain doctor` "
        "may show why. Code that uses streams of its own or non_blocking copies needs wait_stream "
        f"and record_stream. {_BOTH_ACCESSES[record.own_loop]}",
        step=record.step,
        ranks=ranks,
        evidence=figures | {"device": device},
        **place_of(place),
    )

"""Reports for a fault that does not recur."""

import math
import socket
from typing import Any

from hvtrain.control.exceptions import race_report
from hvtrain.faults.origins import SKIP_HINT
from hvtrain.faults.record import Record, Rerun
from hvtrain.report import Hint, Report, advise, make_report, place_of

_SUMMING_NOISE = 1e-3  # how far the order of a card's sums may move a loss or a norm
_BOTH_ACCESSES = (
    Hint(
        "HVTRAIN_CHECK_STREAMS=1, on devices=['cpu', ...], names both accesses of a race.",
        about="HVTRAIN_CHECK_STREAMS=1",
    ),
    Hint(
        "watch(..., check_streams=True) names both accesses of a race.", about="check_streams=True"
    ),
)
_TRACE_MODULES = Hint(
    "trace='module' names the module even when a fault does not recur.", about="trace='module'"
)


def race_advice(record: Record) -> str:
    return advise(
        "Look for code that uses streams of its own or non_blocking copies, or that overwrites a "
        "tensor it has already returned; each needs wait_stream and record_stream.",
        *_BOTH_ACCESSES,
        "If there is none, suspect the hardware: run `hvtrain doctor`.",
        ruled_out=record.ruled_out,
    )


def find_race(record: Record) -> Report | None:
    """Both accesses of a race, where a checker can look for them. All ranks call this."""
    for rank, failure in enumerate(record.mesh.world.gather(record.source.find_race())):
        if failure:
            return race_report(record.step, rank, failure)
    return None


def is_random(record: Record, first: Rerun) -> bool:
    """Whether the model has noise of its own, so that no two runs agree. All ranks call this."""
    second = record.source.rerun()
    differs = first.has_drawn
    if first.contribution is not None and second.contribution is not None:
        for one, other in zip(first.contribution, second.contribution, strict=True):
            if math.isfinite(one + other) and not math.isclose(one, other, rel_tol=_SUMMING_NOISE):
                differs = True
    return any(record.mesh.world.gather(differs))


def vanished_report(record: Record, ranks: list[int], seen: dict[str, Any]) -> Report:
    """`seen` is the earliest place at which the step's own probes met a non-finite value."""
    phase = record.status.spoilt_phase
    text = {"forward": "the loss", "backward": "a gradient"}[phase] + " was not finite"
    if seen.get("module"):
        text += f", first seen at '{seen['module']}'"
    if is_random(record, record.source.rerun()):
        report = make_report(
            f"nonfinite-{phase}",
            f"{text}. The model draws random numbers of its own, and a replay with other such "
            "numbers was finite.",
            advise(
                "Look for a draw that the model cannot take, such as a zero that it divides by.",
                "With torch's global generator, a replay names the operation.",
                SKIP_HINT,
                ruled_out=record.ruled_out,
            ),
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
        report = unrepeatable_report(record, ranks, text, seen, {"recurs_when_serialised": False})
    if not seen.get("module"):
        report["advice"] = advise(report["advice"], _TRACE_MODULES, ruled_out=record.ruled_out)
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
        advise(
            "If it happens there again, replace that card; `nvidia-smi -q -d ECC` and `hvtrain "
            "doctor` may show why.",
            "Code that uses streams of its own or non_blocking copies needs wait_stream and "
            "record_stream.",
            *_BOTH_ACCESSES,
            ruled_out=record.ruled_out,
        ),
        step=record.step,
        ranks=ranks,
        evidence=figures | {"device": device},
        **place_of(place),
    )

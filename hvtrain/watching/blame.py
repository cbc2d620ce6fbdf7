"""From what a rerun saw in each call to the call in which the fault was born."""

from collections.abc import Collection
from typing import Any, NamedTuple

from hvtrain.faults.record import Rerun
from hvtrain.trace.origins import Origin
from hvtrain.watching.passes import KeptCall


class Outcome(NamedTuple):
    """The rerun of one call."""

    call: KeptCall
    output: Origin | None  # why an output is not finite
    target: Origin | None  # why the loss's target is not
    vanished: bool  # an output was not finite in the step, and is now
    got_bad_gradient: bool
    gradients: list[Origin]  # of the non-finite ones that it made from finite ones
    ranges: list[list[float]]


def blame_loss(own: list[Outcome], others: list[Outcome], behind: Collection[KeptCall]) -> Rerun:
    """`behind` are the calls that the loss came from, and `others` those of other models."""
    involved = [outcome for outcome in own if outcome.call in behind]
    if not involved:
        return Rerun()
    first = next(filter(_spoilt, involved), None)
    if first is None or (first.output and first.output["cause"] == "input"):
        # It may have been handed on through detach(), or by another model.
        suspects = filter(_spoilt, own + others)
        first = min(suspects, key=lambda outcome: outcome.call.serial, default=None)
    if first is not None:
        if first.output is None:  # it has vanished
            return Rerun()
        return Rerun(origins=[first.output])
    rest = [o.target for o in involved if o.target] + [o.output for o in involved if o.output]
    if rest:
        return Rerun(origins=rest[:1])
    return Rerun(outside=_after(involved, "forward"))


def blame_gradient(own: list[Outcome], others: list[Outcome]) -> Rerun:
    origins = [origin for outcome in own for origin in outcome.gradients]
    receivers = [outcome for outcome in own if outcome.got_bad_gradient]
    # A value that the loss discarded, as torch.where does, still spoils its gradient.
    origins += [o for r in receivers for o in (r.output, r.target) if o and not could_be_a_mask(o)]
    if origins or not receivers:
        return Rerun(origins=origins)
    origins = [origin for outcome in others for origin in outcome.gradients]
    return Rerun(origins=origins, outside=_after(receivers, "backward"))


def could_be_a_mask(origin: Origin) -> bool:
    return origin["value"] == "-inf"


def _spoilt(outcome: Outcome) -> bool:
    return outcome.vanished or bool(outcome.output and not could_be_a_mask(outcome.output))


def _after(outcomes: list[Outcome], phase: str) -> dict[str, Any]:
    """The fault is in the code that follows the last call of the earliest loss."""
    last = min(outcomes, key=lambda outcome: (outcome.call.backwards, -outcome.call.serial))
    place = {"microbatch": last.call.microbatch, "part": last.call.part, "phase": phase}
    return place | {"ranges": last.ranges}

"""From what a replay saw in each call to the call in which the fault was born."""

from collections.abc import Collection
from typing import NamedTuple

from hvtrain.faults.record import Replayed
from hvtrain.trace.origins import Origin
from hvtrain.watching.passes import KeptCall


class Outcome(NamedTuple):
    """The replay of one call."""

    record: KeptCall
    output: Origin | None  # why an output is not finite
    target: Origin | None  # why the loss's target is not
    vanished: bool  # an output was not finite in the step, and is now
    got_bad_gradient: bool
    gradients: list[Origin]  # of the non-finite ones that it made from finite ones
    ranges: list[list[float]]


def blame_loss(own: list[Outcome], others: list[Outcome], behind: Collection[KeptCall]) -> Replayed:
    """`behind` are the calls that the loss came from, and `others` those of other models."""
    involved = [outcome for outcome in own if outcome.record in behind]
    if not involved:
        return {}
    first = next(filter(_spoilt, involved), None)
    if first is None or (first.output and first.output["cause"] == "input"):
        # It may have been handed on through detach(), or by another model.
        suspects = filter(_spoilt, own + others)
        first = min(suspects, key=lambda outcome: outcome.record.serial, default=None)
    if first is not None:
        return {"losses": [first.output] if first.output else []}
    rest = [o.target for o in involved if o.target] + [o.output for o in involved if o.output]
    if rest:
        return {"losses": rest[:1]}
    return _after(involved, "forward")


def blame_gradient(own: list[Outcome], others: list[Outcome]) -> Replayed:
    origins = [origin for outcome in own for origin in outcome.gradients]
    receivers = [outcome for outcome in own if outcome.got_bad_gradient]
    # A value that the loss discarded, as torch.where does, still spoils its gradient.
    origins += [o for r in receivers for o in (r.output, r.target) if o and not could_be_a_mask(o)]
    if origins or not receivers:
        return {"gradients": origins}
    origins = [origin for outcome in others for origin in outcome.gradients]
    return {"gradients": origins} | _after(receivers, "backward")


def could_be_a_mask(origin: Origin) -> bool:
    return origin["value"] == "-inf"


def _spoilt(outcome: Outcome) -> bool:
    return outcome.vanished or bool(outcome.output and not could_be_a_mask(outcome.output))


def _after(outcomes: list[Outcome], phase: str) -> Replayed:
    """The fault is in the code that follows the last call of the earliest loss."""
    last = min(outcomes, key=lambda outcome: (outcome.record.backwards, -outcome.record.serial))
    place = {"microbatch": last.record.microbatch, "part": last.record.part, "phase": phase}
    return {"outside": place | {"ranges": last.ranges}}

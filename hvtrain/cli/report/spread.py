"""Where a fault began and where it went, by stage and micro-batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from hvtrain.cli.report.reading import Fault

MAX_CELLS = 8192
PASSES = ("forward", "backward")


class Place(NamedTuple):
    phase: str
    stage: int
    microbatch: int | None  # None for the stage as a whole


@dataclass(frozen=True)
class Spread:
    stages: int
    microbatches: int
    origin: Place | None
    reached: dict[Place, list[str]]  # with what was seen there

    def state(self, phase: str, stage: int, microbatch: int | None) -> str:
        place = Place(phase, stage, microbatch)
        if place == self.origin:
            return "origin"
        if place in self.reached:
            return "reached"
        return "clear"

    def sightings(self, phase: str, stage: int, microbatch: int) -> str:
        return "; ".join(self.reached.get(Place(phase, stage, microbatch), []))


def step_shape(fault: Fault) -> tuple[str | None, int, int] | None:
    """The schedule, stages and micro-batches of the step, if the report has them."""
    if not (contexts := fault.by_rank("context")):
        return None
    stages = max(int(context["stages"]) for context in contexts)
    microbatches = max(int(context["microbatches"]) for context in contexts)
    if min(stages, microbatches) <= 0:
        return None
    return contexts[0].get("schedule"), stages, microbatches


def find_spread(fault: Fault) -> Spread | None:
    if (shape := step_shape(fault)) is None:
        return None
    _, stages, microbatches = shape
    if stages * microbatches > MAX_CELLS:
        return None
    reached: dict[Place, list[str]] = {}
    is_scaled = any(
        float(steps[-1].get("loss_scale") or 1) > 1 for steps in fault.by_rank("history")
    )
    for context in fault.by_rank("context"):
        for place, seen in _sightings(context, stages - 1):
            # Under a loss scale, the other micro-batches may simply have overflowed.
            is_ours = place.microbatch in (fault.microbatch, *context.get("nonfinite_losses", []))
            if is_ours or place.phase == "forward" or not is_scaled:
                reached.setdefault(place, []).append(seen)
    phase = "forward" if fault.phase == "input" else fault.phase
    origin = None
    if phase is not None and phase in PASSES and fault.stage is not None:
        origin = Place(phase, fault.stage, fault.microbatch)
    if not origin and not reached:
        return None
    return Spread(stages, microbatches, origin, reached)


def _sightings(context: dict[str, Any], last_stage: int) -> Iterator[tuple[Place, str]]:
    for transfer in context.get("nonfinite_transfers", []):
        phase = transfer["phase"]
        microbatch = transfer["microbatch"]
        low = float(transfer["min"])
        high = float(transfer["max"])
        is_mask = phase == "forward" and high < math.inf
        if microbatch is not None and not is_mask:
            what = f"{transfer['tensor']}, in [{low:.4g}, {high:.4g}]"
            yield Place(phase, transfer["source"], microbatch), f"sent {what}"
            yield Place(phase, transfer["target"], microbatch), f"received {what}"
    for microbatch in context.get("nonfinite_losses", []):
        yield Place("forward", last_stage, microbatch), "the loss was not finite"

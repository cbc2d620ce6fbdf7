"""The recent past of each stage, kept for a fault report. Its size is fixed."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

from hvtrain.faults.record import Record
from hvtrain.trace.observer import Crossing

STEPS_KEPT = 200
_RUNAWAY_STEPS = 20
_RUNAWAY_GROWTH = 3


class History:
    def __init__(self) -> None:
        self.steps: deque[dict[str, Any]] = deque(maxlen=STEPS_KEPT)
        # Each step's number, this rank's seconds of work, and its bytes in use.
        self.load: deque[list[float]] = deque(maxlen=STEPS_KEPT)

    def record(
        self,
        record: Record,
        loss: float | None,
        loss_scale: float,
        gradient_norms: dict[int, float],
        crossings: Iterable[tuple[Crossing, int, float, float]] = (),
    ) -> None:
        """A stage's `forward` and `backward` are the ranges of what it sent in those passes."""
        stages: dict[int, dict[str, Any]] = {s: {"norm": n} for s, n in gradient_norms.items()}
        for crossing, _, low, high in crossings:
            if crossing.microbatch is not None and low != -math.inf:  # not a weight, nor a mask
                ranges = stages.setdefault(crossing.source, {})
                known = ranges.get(crossing.phase, (low, high))
                ranges[crossing.phase] = [_worst(min, known[0], low), _worst(max, known[1], high)]
        if self.steps and self.steps[-1]["step"] == record.step:
            self.steps.pop()  # the step has been tried again
        self.steps.append(
            {"step": record.step, "loss": loss, "loss_scale": loss_scale, "stages": stages}
            | {"rate": record.rate(), "weights": record.weight_norm}
        )
        self.load.append([record.step, round(sum(record.seconds.values()), 5), record.memory])

    def runaway(self) -> dict[str, Any] | None:
        """If the latest updates have made the weights several times as large."""
        recent = [step for step in list(self.steps)[-_RUNAWAY_STEPS:] if step["weights"]]
        first = min(recent, key=lambda step: step["weights"], default=None)
        if first is None or recent[-1]["weights"] < _RUNAWAY_GROWTH * first["weights"]:
            return None
        rate = max((step["rate"] for step in recent[:-1] if step["rate"]), default=None)
        sizes = [first["weights"], recent[-1]["weights"]]
        return {"since": first["step"], "norms": sizes, "rate": rate}


def _worst(pick: Any, first: float, second: float) -> float:
    if math.isnan(first) or math.isnan(second):
        return math.nan
    return pick(first, second)

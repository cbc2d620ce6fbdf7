"""The recent past of each stage, kept for a fault report. Its size is fixed."""

import math
from collections import deque
from typing import Any

from hvtrain.faults.record import Record
from hvtrain.trace.boundaries import BoundaryProbes

STEPS_KEPT = 200
_RUNAWAY_STEPS = 20
_RUNAWAY_GROWTH = 3


class History:
    def __init__(self) -> None:
        self._steps: deque[dict[str, Any]] = deque(maxlen=STEPS_KEPT)
        self._load: deque[list[float]] = deque(maxlen=STEPS_KEPT)

    def record(
        self,
        record: Record,
        loss: float | None,
        loss_scale: float,
        gradient_norms: dict[int, float],
        probes: BoundaryProbes | None = None,
    ) -> None:
        """A stage's `forward` and `backward` are the ranges of what it sent in those passes."""
        stages: dict[int, dict[str, Any]] = {s: {"norm": n} for s, n in gradient_norms.items()}
        crossings = []
        if probes is not None:
            crossings = list(probes.ranges())
        for crossing, _, low, high in crossings:
            if crossing.microbatch is not None and low != -math.inf:  # not a weight, nor a mask
                ranges = stages.setdefault(crossing.source, {})
                known = ranges.get(crossing.phase, (low, high))
                ranges[crossing.phase] = [_worst(min, known[0], low), _worst(max, known[1], high)]
        if self._steps and self._steps[-1]["step"] == record.step:
            self._steps.pop()  # the step has been tried again
        self._steps.append(
            {"step": record.step, "loss": loss, "loss_scale": loss_scale, "stages": stages}
            | {"rate": record.rate(), "weights": record.weight_norm}
        )
        self._load.append([record.step, round(sum(record.seconds.values()), 5), record.memory])

    def load(self) -> list[list[float]]:
        """Each step's number, this rank's seconds of work, and its bytes in use."""
        return list(self._load)

    def runaway(self) -> dict[str, Any] | None:
        """If the latest updates have made the weights several times as large."""
        recent = [step for step in self.steps()[-_RUNAWAY_STEPS:] if step["weights"]]
        first = min(recent, key=lambda step: step["weights"], default=None)
        if first is None or recent[-1]["weights"] < _RUNAWAY_GROWTH * first["weights"]:
            return None
        rate = max((step["rate"] for step in recent[:-1] if step["rate"]), default=None)
        sizes = [first["weights"], recent[-1]["weights"]]
        return {"since": first["step"], "norms": sizes, "rate": rate}

    def steps(self) -> list[dict[str, Any]]:
        return list(self._steps)


def _worst(pick: Any, first: float, second: float) -> float:
    if math.isnan(first) or math.isnan(second):
        return math.nan
    return pick(first, second)

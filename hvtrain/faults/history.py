"""The recent past of each stage, kept for a fault report. Its size is fixed."""

import math
from collections import deque
from typing import Any

from hvtrain.trace.boundaries import BoundaryProbes

STEPS_KEPT = 200


class History:
    def __init__(self) -> None:
        self._steps: deque[dict[str, Any]] = deque(maxlen=STEPS_KEPT)

    def record(
        self,
        step: int,
        loss: float | None,
        loss_scale: float,
        gradient_norms: dict[int, float],
        probes: BoundaryProbes | None = None,
    ) -> None:
        """A stage's `forward` and `backward` are the ranges of what it sent in those passes."""
        stages: dict[int, dict[str, Any]] = {s: {"norm": n} for s, n in gradient_norms.items()}
        for crossing, _, low, high in probes.ranges() if probes else ():
            if crossing.microbatch is not None and low != -math.inf:  # not a weight, nor a mask
                ranges = stages.setdefault(crossing.source, {})
                known = ranges.get(crossing.phase, (low, high))
                ranges[crossing.phase] = [_worst(min, known[0], low), _worst(max, known[1], high)]
        if self._steps and self._steps[-1]["step"] == step:
            self._steps.pop()  # the step has been tried again
        self._steps.append({"step": step, "loss": loss, "loss_scale": loss_scale, "stages": stages})

    def steps(self) -> list[dict[str, Any]]:
        return list(self._steps)


def _worst(pick: Any, first: float, second: float) -> float:
    return math.nan if math.isnan(first) or math.isnan(second) else pick(first, second)

"""The loss scale, with apex's rules and state format. It holds no tensor and never communicates:
all ranks tell theirs the same verdict."""

import math
from typing import Any

from hvtrain.errors import InputError

INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


class LossScaler:
    def __init__(
        self,
        loss_scale: float | str = "dynamic",
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        self.dynamic = loss_scale == "dynamic"
        if self.dynamic:
            self.scale = min(INITIAL_SCALE, max_loss_scale)
        else:
            self.scale = _parse(loss_scale)
        self.unskipped = 0
        self._smallest = min_loss_scale or 0.0
        self._largest = max_loss_scale

    def update(self, overflow: bool) -> bool:
        """Adapt to one step's outcome, and say whether that step must be skipped."""
        if self.dynamic and overflow:
            self.scale = max(self.scale / 2, self._smallest)
            self.unskipped = 0
            return True
        self.unskipped += 1
        if self.dynamic and self.unskipped >= GROWTH_INTERVAL:
            self.scale = min(self.scale * 2, self._largest)
            self.unskipped = 0
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": self.scale, "unskipped": self.unskipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = float(state["loss_scale"])
        self.unskipped = int(state["unskipped"])


def _parse(loss_scale: float | str) -> float:
    try:
        scale = float(loss_scale)
    except (TypeError, ValueError):
        scale = math.nan
    if not 0 < scale < math.inf:
        raise InputError(f"loss_scale={loss_scale!r} must be 'dynamic' or a positive number.")
    return scale

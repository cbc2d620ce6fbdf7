"""What each loss is multiplied by before its backward pass: a loss scale, over a count.

The true global count is known only after the pass. So losses are divided by a guess that all ranks
share, which keeps float16 in range, and the update corrects for the rest.
"""

import math
from collections import defaultdict
from typing import Any

from hvtrain.optim.scaler import LossScaler


class LossScaling:
    """Each `loss_id` has its own scale and its own guess."""

    def __init__(self, loss_scale: float | str) -> None:
        self._is_dynamic = loss_scale == "dynamic"
        self.scalers: dict[int, LossScaler] = defaultdict(lambda: LossScaler(loss_scale))
        self.first_count: float | None = None  # the examples of the first batch
        self._counts: dict[int, float] = {}

    def expected_count(self, loss_id: int) -> float:
        return self._counts.get(loss_id, self.first_count or 1.0)

    def expect(self, loss_id: int, count: float) -> None:
        if 0 < count < math.inf:
            self._counts[loss_id] = count

    def state_dict(self) -> dict[str, Any]:
        return {
            "scalers": {str(key): s.state_dict() for key, s in self.scalers.items() if s.dynamic},
            "expected_counts": {str(key): count for key, count in self._counts.items()},
            "first_count": self.first_count,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.first_count = saved["first_count"]
        self._counts = {int(key): count for key, count in saved["expected_counts"].items()}
        self.scalers.clear()
        if self._is_dynamic:  # a fixed scale is the caller's choice
            for key, scaler in saved["scalers"].items():
                self.scalers[int(key)].load_state_dict(scaler)

"""How far a call of `fit` is to go."""

import math
from dataclasses import dataclass
from typing import Any

from hvtrain.errors import InputError, require_count


@dataclass(frozen=True)
class Limits:
    """Both count from the start of the run."""

    steps: int | None
    epochs: int | None

    def __post_init__(self) -> None:
        if not self._given():
            raise InputError("fit needs steps= or epochs=, to know when to stop.")
        for name, limit in self._given().items():
            require_count(name, limit, minimum=0)

    def __str__(self) -> str:
        return ", ".join(f"{name}={limit}" for name, limit in self._given().items())

    def as_list(self) -> list[int | None]:
        return [self.steps, self.epochs]

    def are_reached(self, steps: int, epochs: int) -> bool:
        if self.steps is not None and steps >= self.steps:
            return True
        return self.epochs is not None and epochs >= self.epochs

    def total_steps(self, loader: Any, accumulate: int) -> int | None:
        if self.epochs is None:
            return self.steps
        try:
            total = self.epochs * math.ceil(len(loader) / accumulate)
        except (TypeError, NotImplementedError):  # the loader has no length
            return self.steps
        return total if self.steps is None else min(total, self.steps)

    def _given(self) -> dict[str, int]:
        limits = {"steps": self.steps, "epochs": self.epochs}
        return {name: limit for name, limit in limits.items() if limit is not None}

"""Batches and micro-batches, and how a model is called on one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from hvtrain.errors import InputError, require_count

MAX_SHRINK = 8  # how many times less may be put in flight after running out of memory


class Microbatches:
    """A batch that the caller has cut into `(inputs, target)` pairs; it is never cut again.

    Args:
        pairs: The micro-batches.
        weights: They multiply the losses as given, before the average over replicas. Without
            them, losses are weighted as those of hvtrain's own micro-batches are.
        loss_id: Picks the loss scaler, as in apex.
    """

    def __init__(
        self,
        pairs: Iterable[tuple[Any, Any]],
        weights: Iterable[float] | None = None,
        loss_id: int = 0,
    ) -> None:
        self.pairs = list(pairs)
        self.weights: list[float] | None = None
        if weights is not None:
            self.weights = [float(weight) for weight in weights]
        self.loss_id = loss_id
        require_count("loss_id", loss_id, minimum=0)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in self.pairs):
            raise InputError("Microbatches takes a list of (inputs, target) pairs.")
        if self.weights is not None and not (
            len(self.weights) == len(self.pairs) and all(map(math.isfinite, self.weights))
        ):
            raise InputError(
                f"Microbatches needs one finite weight for each of its {len(self.pairs)} pairs, "
                f"but weights={self.weights}."
            )

    def __len__(self) -> int:
        return len(self.pairs)


class Recuttable(Microbatches, ABC):
    """Micro-batches that can go back to the examples that they were made of."""

    max_shrink = MAX_SHRINK

    @abstractmethod
    def finer(self, shrink: int) -> Microbatches:
        """The same batch in `shrink` times as many pieces."""

    @abstractmethod
    def describe_nonfinite(self) -> list[str]:
        """The examples that hold a NaN or an infinity."""


class Microbatch(NamedTuple):
    inputs: Any
    target: Any
    examples: int
    weight: float | None = None
    restore: Callable[[Any], Any] | None = None  # pads the output, if the inputs have lost padding


def as_pair(item: Any) -> tuple[Any, Any]:
    """What a loader yielded, as `(inputs, target)`."""
    if isinstance(item, Microbatches):
        return item, None
    if isinstance(item, Mapping):
        return item, item.get("labels")
    if isinstance(item, tuple | list) and len(item) == 2:
        return item[0], item[1]
    found = type(item).__name__
    if isinstance(item, tuple | list):
        found += f" of {len(item)}"
    raise InputError(
        f"The loader must yield (inputs, target), a dict or Microbatches, not {found}. "
        "Use None as the target if the model computes its own loss."
    )


def call(function: Any, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return function(**inputs)
    if type(inputs) in (tuple, list):  # a DataLoader turns tuples into lists
        return function(*inputs)
    return function(inputs)

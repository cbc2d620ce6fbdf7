"""Weigh each micro-batch's loss so that the gradients add up to those of the whole batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hvtrain.devices.base import Device
from hvtrain.errors import InputError
from hvtrain.optim.levels import widen
from hvtrain.pipeline.batches import Microbatch
from hvtrain.trace.observer import Observer
from hvtrain.trace.readout import Readings, Readout

LossFunction = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Weighting:
    loss_fn: LossFunction
    scale: float
    expected_count: float  # see `LossScaling`
    replicas: int


class Losses:
    """Those of one pass."""

    def __init__(
        self, weighting: Weighting, microbatches: Sequence[Microbatch], observer: Observer
    ) -> None:
        self._weighting, self._microbatches, self._observer = weighting, microbatches, observer
        self.tensors: dict[int, Tensor] = {}
        self._terms: dict[int, tuple[float, Tensor | float]] = {}
        self._readings: dict[int, Readings] = {}

    def compute(self, index: int, output: Any, target: Any) -> Tensor:
        weighting = self._weighting
        with self._observer.inside("loss_fn"):
            loss, count = _as_sum_and_count(weighting.loss_fn(output, target))
        microbatch = self._microbatches[index]
        if microbatch.weight is not None:
            if count is not None:
                loss = loss / (count.clamp(min=1e-12) if isinstance(count, Tensor) else count or 1)
            factor, count, divisor = microbatch.weight / weighting.replicas, 0.0, 1.0
        elif count is None:
            factor, count, divisor = (
                microbatch.examples,
                microbatch.examples,
                weighting.expected_count,
            )
        else:
            factor, divisor = 1.0, weighting.expected_count
        # A clone, because a reduced loss may still own the memory of the unreduced one.
        self.tensors[index], self._terms[index] = loss.detach().clone(), (factor, count)
        return loss * (factor * weighting.scale / divisor)

    def defer(self, readout: Readout, device: Device) -> None:
        for index, (_, count) in self._terms.items():
            self._readings[index] = readout.add(device, [self.tensors[index], count])

    def totals(self) -> tuple[float, float]:
        """The weighted sum of the losses, and the sum of the counts."""
        loss = sum(self._terms[index][0] * loss for index, (loss, _) in self._readings.items())
        return loss, sum(count for _, count in self._readings.values())

    def nonfinite(self) -> list[int]:
        return [i for i, found in self._readings.items() if not all(map(math.isfinite, found))]


def _as_sum_and_count(result: Any) -> tuple[Tensor, Tensor | float | None]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    loss, count = result if is_pair else (result, None)
    countable = not is_pair or isinstance(count, int | float) or _is_scalar(count)
    if not (_is_scalar(loss) and loss.is_floating_point() and countable):
        got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(
            f"loss_fn must return one floating-point tensor, the mean, or (sum, count); got {got}."
        )
    if isinstance(count, Tensor):
        count = count.detach().reshape(())
    return widen(loss.reshape(()) if loss.dim() else loss), count


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1

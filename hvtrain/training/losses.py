"""Weigh each micro-batch's loss so that the gradients add up to those of the whole batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from hvtrain.amp.levels import widen
from hvtrain.devices.base import Device
from hvtrain.errors import InputError
from hvtrain.pipeline.batches import Microbatch
from hvtrain.trace.observer import Observer
from hvtrain.trace.readout import Readings, Readout

LossFunction = Callable[[Any, Any], Any]


class Losses:
    """The true global count is known only after the pass. So losses are divided by `expected`, a
    count that all ranks share, which keeps float16 in range; the update corrects for the rest."""

    def __init__(
        self,
        loss_fn: LossFunction,
        microbatches: Sequence[Microbatch],
        observer: Observer,
        *,
        scale: float,
        expected: float,
        replicas: int,
    ) -> None:
        self._loss_fn, self._microbatches, self._observer = loss_fn, microbatches, observer
        self._scale, self._expected, self._replicas = scale, expected, replicas
        self.tensors: dict[int, Tensor] = {}
        self._terms: dict[int, tuple[float, Tensor | float]] = {}
        self._readings: dict[int, Readings] = {}

    def conclude(self, index: int, output: Any, target: Any) -> Tensor:
        with self._observer.inside("loss_fn"):
            loss, count = _as_sum_and_count(self._loss_fn(output, target))
        microbatch = self._microbatches[index]
        if microbatch.weight is not None:
            if count is not None:
                loss = loss / (count.clamp(min=1e-12) if isinstance(count, Tensor) else count or 1)
            factor, count, divisor = microbatch.weight / self._replicas, 0.0, 1.0
        elif count is None:
            factor, count, divisor = microbatch.examples, microbatch.examples, self._expected
        else:
            factor, divisor = 1.0, self._expected
        # A clone, because a reduced loss may still own the memory of the unreduced one.
        self.tensors[index], self._terms[index] = loss.detach().clone(), (factor, count)
        return loss * (factor * self._scale / divisor)

    def defer(self, readout: Readout, device: Device) -> None:
        for index, (_, count) in self._terms.items():
            on_device = isinstance(count, Tensor) and count.device == device.torch_device
            scalars: list[Any] = (
                [self.tensors[index], count] if on_device else [self.tensors[index]]
            )
            self._readings[index] = readout.add(device, scalars)

    def totals(self) -> tuple[float, float]:
        """The weighted sum of the losses, and the sum of the counts."""
        loss = count = 0.0
        for index, readings in self._readings.items():
            factor, given = self._terms[index]
            loss += factor * readings.values[0]
            count += readings.values[1] if len(readings.values) > 1 else float(given)
        return loss, count

    def nonfinite(self) -> list[int]:
        return [
            i for i, found in self._readings.items() if not all(map(math.isfinite, found.values))
        ]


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

"""Weigh each micro-batch's loss so that the gradients add up to those of the whole batch."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from hvtrain.devices.base import Device
from hvtrain.errors import InputError
from hvtrain.optim.levels import widen
from hvtrain.pipeline.batches import Microbatch
from hvtrain.trace.observer import Observer
from hvtrain.trace.readout import Readings, Readout
from hvtrain.training.own_loss import own_loss

LossFunction = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Weighting:
    loss_fn: LossFunction | None  # None for the model's own loss
    loss_state: Any  # what it kept before the first step
    whole_batch: bool
    model: nn.Module
    scale: float
    expected_count: float  # see `LossScaling`
    replicas: int


class _Term(NamedTuple):
    factor: float  # what the loss is multiplied by, in the sum over micro-batches
    counted: Tensor | float
    share: Tensor | float  # the weight of its metrics, which are means
    metrics: dict[str, Tensor | float]


class Losses:
    """Those of one pass."""

    def __init__(
        self, weighting: Weighting, microbatches: Sequence[Microbatch], observer: Observer
    ) -> None:
        self._weighting, self._microbatches, self._observer = weighting, microbatches, observer
        self.tensors: dict[int, Tensor] = {}
        self.are_means = False
        self._terms: dict[int, _Term] = {}
        self._readings: dict[int, Readings] = {}

    def compute(self, index: int, output: Any, target: Any) -> Tensor:
        weighting, microbatch = self._weighting, self._microbatches[index]
        with self._observer.inside("loss_fn"):
            if weighting.loss_fn is None:
                result = own_loss(weighting.model, output, microbatch.inputs)
            else:
                result = weighting.loss_fn(output, target)
            loss, count, metrics = _parts_of(result)
        share, self.are_means = microbatch.examples if count is None else count, count is None
        if microbatch.weight is not None:
            if count is not None:
                loss = loss / (count.clamp(min=1e-12) if isinstance(count, Tensor) else count or 1)
            factor, count, divisor = microbatch.weight / weighting.replicas, 0.0, 1.0
        else:
            factor, divisor = microbatch.examples if count is None else 1, weighting.expected_count
            count = share
        # A clone, because a reduced loss may still own the memory of the unreduced one.
        self.tensors[index] = loss.detach().clone()
        self._terms[index] = _Term(factor, count, share, metrics)
        return loss * (factor * weighting.scale / divisor)

    def defer(self, readout: Readout, device: Device) -> None:
        for index, (_, count, share, metrics) in self._terms.items():
            values = [self.tensors[index], count, *([share, *metrics.values()] if metrics else ())]
            self._readings[index] = readout.add(device, values)

    def totals(self) -> tuple[float, float]:
        """The weighted sum of the losses, and the sum of the counts."""
        loss = sum(self._terms[index].factor * found[0] for index, found in self._readings.items())
        return loss, sum(found[1] for found in self._readings.values())

    def metrics(self) -> list[tuple[str, float, float]]:
        """Each micro-batch's named parts, with their weights."""
        return [
            (name, value, found[2])
            for index, found in self._readings.items()
            for name, value in zip(self._terms[index].metrics, found[3:], strict=True)
        ]

    def nonfinite(self) -> list[int]:
        return [i for i, found in self._readings.items() if not all(map(math.isfinite, found[:2]))]


def average(metrics: Iterable[Sequence[Any]]) -> dict[str, float]:
    sums: dict[str, list[float]] = {}
    for name, value, share in metrics:
        total, shares = sums.setdefault(name, [0.0, 0.0])
        sums[name] = [total + value * share, shares + share] if share else sums[name]
    return {name: total / shares if shares else math.nan for name, (total, shares) in sums.items()}


def _parts_of(result: Any) -> tuple[Tensor, Tensor | float | None, dict[str, Tensor | float]]:
    """The loss, its count if it is a sum, and the metrics."""
    loss, count, metrics = result, None, {}
    if isinstance(result, Mapping) and "loss" in result:
        metrics = dict(result)
        loss, count = metrics.pop("loss"), metrics.pop("count", None)
    elif isinstance(result, tuple | list) and len(result) == 2 and result[1] is not None:
        loss, count = result
    if not (_is_scalar(loss) and loss.is_floating_point()):
        got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(
            "loss_fn must return one floating-point tensor, the mean, or (sum, count), or a dict "
            f"with a 'loss'; got {got}."
        )
    if getattr(count, "requires_grad", False):
        raise InputError(
            "loss_fn returned a pair, which means (sum, count), but the count has a gradient, as a "
            "second loss has. Return their sum, or {'loss': first + second, 'second': second}."
        )
    count = None if count is None else _as_number("count", count)
    numbers = {str(name): _as_number(name, value) for name, value in metrics.items()}
    return widen(loss.reshape(()) if loss.dim() else loss), count, numbers


def _as_number(name: str, value: Any) -> Tensor | float:
    if _is_scalar(value):
        return value.detach().reshape(())
    if not isinstance(value, Real):
        raise InputError(
            f"loss_fn must return (sum, count), or a dict, of single numbers; {name!r} is none."
        )
    return float(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1

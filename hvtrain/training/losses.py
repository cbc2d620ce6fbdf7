"""Weigh each micro-batch's loss so that the gradients add up to those of the whole batch."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from hvtrain.devices.base import Device
from hvtrain.errors import InputError
from hvtrain.pipeline.batches import Microbatch
from hvtrain.pipeline.cutting import Cutting
from hvtrain.pipeline.label_counts import count_labels, loss_in
from hvtrain.pipeline.outputs import sum_of
from hvtrain.pipeline.proof.objective import Term
from hvtrain.trace.observer import Observer
from hvtrain.trace.readout import Readings, Readout
from hvtrain.training.divisors import divisors_of
from hvtrain.weights.levels import widen

_NO_LOSS = "The model returned no loss. Put `labels` in the batch, or give the Trainer a loss_fn."

LossFunction = Callable[[Any, Any], Any]


class Joined(NamedTuple):
    """Micro-batches whose joined outputs the loss function gets."""

    indices: range
    whole: Microbatch  # as the loss takes them; with no target, it gets theirs joined
    with_other_replicas: bool = False


@dataclass(frozen=True)
class Weighting:
    loss_fn: LossFunction | None  # None for the model's own loss
    groups: list[Joined] | None  # None if the loss is taken for each micro-batch
    model: nn.Module
    scale: float
    expected_count: float  # see `LossScaling`
    replicas: int


@dataclass(frozen=True)
class _Loss:
    value: Tensor  # a sum if there is a count, and otherwise a mean
    count: Tensor | float | None
    share: Tensor | float  # the weight of its metrics, which are means
    metrics: dict[str, Tensor | float]
    is_pair: bool = False  # whether the loss function returned (sum, count)
    other_divisors: Sequence[Tensor | float] = ()


class _Weighted(NamedTuple):
    factor: float  # what the loss is multiplied by, in the sum over micro-batches
    counted: Tensor | float
    loss: _Loss


class Losses:
    """Those of one pass."""

    def __init__(
        self, weighting: Weighting, microbatches: Sequence[Microbatch], observer: Observer
    ) -> None:
        self._weighting = weighting
        self._microbatches = microbatches
        self._observer = observer
        self.tensors: dict[int, Tensor] = {}
        self._terms: dict[int, _Weighted] = {}
        self._readings: dict[int, Readings] = {}
        self._divisors: dict[int, Readings] = {}
        self._pairs: list[Readings] = []

    def compute(self, index: int, output: Any, target: Any) -> Tensor:
        weighting = self._weighting
        microbatch = self._microbatches[index]
        with self._observer.inside("loss_fn"):
            found = _loss_of(
                weighting.loss_fn, weighting.model, output, microbatch._replace(target=target)
            )
        loss = found.value
        count = found.count
        factor = 1.0
        divisor = weighting.expected_count
        if microbatch.weight is not None:
            if isinstance(count, Tensor):
                loss = loss / count.clamp(min=1e-12)
            elif count is not None:
                loss = loss / (count or 1)
            factor = microbatch.weight / weighting.replicas
            count = 0.0
            divisor = 1.0
        elif count is None:
            factor = count = microbatch.examples
        # A clone, because a reduced loss may still own the memory of the unreduced one.
        self.tensors[index] = loss.detach().clone()
        self._terms[index] = _Weighted(factor, count, replace(found, value=self.tensors[index]))
        return loss * (factor * weighting.scale / divisor)

    def defer(self, readout: Readout, device: Device) -> None:
        for index, (_, count, loss) in self._terms.items():
            metrics = []
            if loss.metrics:
                metrics = [loss.share, *loss.metrics.values()]
            self._readings[index] = readout.add(device, [loss.value, count, *metrics])
            if loss.other_divisors:
                self._divisors[index] = readout.add(device, loss.other_divisors)
            if loss.is_pair:
                self._pairs.append(readout.add(device, [loss.value, loss.share]))

    def totals(self) -> tuple[float, float]:
        """The weighted sum of the losses, and the sum of the counts."""
        loss = sum(self._terms[index].factor * found[0] for index, found in self._readings.items())
        return loss, sum(found[1] for found in self._readings.values())

    def values(self) -> dict[int, float]:
        """By micro-batch."""
        return {index: found[0] for index, found in self._readings.items()}

    def metrics(self) -> list[tuple[str, float, float]]:
        """Each micro-batch's named parts, with their weights."""
        return [
            (name, value, found[2])
            for index, found in self._readings.items()
            for name, value in zip(self._terms[index].loss.metrics, found[3:], strict=True)
        ]

    def nonfinite(self) -> list[int]:
        return [i for i, found in self._readings.items() if not all(map(math.isfinite, found[:2]))]

    def has_false_count(self) -> bool:
        """Whether the second of a pair is a fraction, or says that a sum is one of nothing."""
        return any(count % 1 > 0 or (count == 0 and abs(total) > 0) for total, count in self._pairs)

    def least_alike(self, cuttings: Sequence[Cutting]) -> list[int] | None:
        """A batch, and two of its micro-batches in which the terms' divisors are out of step."""
        if not self._divisors or self._weighting.groups is not None:
            return None
        first = 0
        for number, cutting in enumerate(cuttings):
            indices = range(first, first + len(cutting.parts))
            first = indices.stop
            if not cutting.is_cut:
                continue
            divisors = [self._divisors.get(index, []) for index in indices]
            if len(set(map(len, divisors))) > 1:
                continue
            for term in zip(*divisors, strict=True):
                counts = (self._readings[index][1] for index in indices)
                shares = [
                    count / (count + own or 1) for count, own in zip(counts, term, strict=True)
                ]
                if max(shares) > 1.001 * min(shares):
                    return [number, shares.index(min(shares)), shares.index(max(shares))]
        return None


def term_of(loss_fn: LossFunction | None, model: nn.Module, output: Any, part: Microbatch) -> Term:
    """For the proof: the loss, weighted as a step weighs it."""
    loss = _loss_of(loss_fn, model, output, part)
    if loss.count is None:
        return Term(loss.value * part.examples, part.examples, False)
    return Term(loss.value, loss.count, loss.is_pair)


def _loss_of(
    loss_fn: LossFunction | None, model: nn.Module, output: Any, part: Microbatch
) -> _Loss:
    if loss_fn is None:
        result = loss_in(output)
    else:
        if part.restore is not None:
            output = part.restore(output)
        result = loss_fn(output, part.target)
    if loss_fn is None and result is None:
        raise InputError(_NO_LOSS)
    loss, count, metrics = _parts_of(result)
    if count is not None:
        return _Loss(loss, count, count, metrics, is_pair=not isinstance(result, Mapping))
    if loss_fn is not None and part.weight is not None:
        return _Loss(loss, None, part.examples, metrics)
    count, others = divisors_of(loss)
    if count is None and loss_fn is None:
        count = count_labels(model, part.inputs)
    if count is None:
        value = loss
    else:
        value = sum_of(loss, count)
    return _Loss(value, count, part.examples, metrics, other_divisors=others)


def average(metrics: Iterable[Sequence[Any]]) -> dict[str, float]:
    sums: dict[str, list[float]] = {}
    for name, value, share in metrics:
        total, shares = sums.setdefault(name, [0.0, 0.0])
        if share:
            sums[name] = [total + value * share, shares + share]
    return {name: total / shares if shares else math.nan for name, (total, shares) in sums.items()}


def _parts_of(result: Any) -> tuple[Tensor, Tensor | float | None, dict[str, Tensor | float]]:
    """The loss, its count if it is a sum, and the metrics."""
    loss = result
    count = None
    metrics = {}
    if isinstance(result, Mapping) and "loss" in result:
        metrics = dict(result)
        loss = metrics.pop("loss")
        count = metrics.pop("count", None)
    elif isinstance(result, tuple | list) and len(result) == 2 and result[1] is not None:
        loss, count = result
    if not (_is_scalar(loss) and loss.is_floating_point()):
        if isinstance(loss, Tensor):
            got = f"shape {list(loss.shape)}"
        else:
            got = type(loss).__name__
        raise InputError(
            "loss_fn must return one floating-point tensor, the mean, or (sum, count), or a dict "
            f"with a 'loss'; got {got}."
        )
    if getattr(count, "requires_grad", False):
        raise InputError(
            "loss_fn returned a pair, which means (sum, count), but the count has a gradient, as a "
            "second loss has. Return their sum, or {'loss': first + second, 'second': second}."
        )
    if count is not None:
        count = _as_number("count", count)
    numbers = {str(name): _as_number(name, value) for name, value in metrics.items()}
    if loss.dim():
        loss = loss.reshape(())
    return widen(loss), count, numbers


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

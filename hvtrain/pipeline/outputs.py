"""Join the outputs of micro-batches into the output of their batch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.errors import InputError
from hvtrain.pipeline.batches import Microbatch
from hvtrain.pipeline.label_counts import LabelCounts, loss_in
from hvtrain.tree import flatten, plain_values, tensor_names, unflatten, without_objects
from hvtrain.weights.levels import widen


class Outputs:
    """Collects those of one batch's micro-batches, in a pass without gradients."""

    def __init__(self, model: nn.Module, parts: Sequence[Microbatch]) -> None:
        self._parts = parts
        self._label_counts = LabelCounts(model)
        self._outputs: list[Any] = []
        self._examples: list[int] = []
        self._counts: list[Any] = []

    def counting(self) -> AbstractContextManager[None]:
        """Around the pass."""
        return self._label_counts.watching()

    def add(self, index: int, output: Any, _: Any = None) -> None:
        self._outputs.append(output)
        self._examples.append(self._parts[index].examples)
        self._counts.append(self._label_counts.take(self._parts[index].inputs, output))

    @property
    def is_complete(self) -> bool:
        return len(self._outputs) == len(self._parts)

    def count(self) -> Tensor | int | None:
        """Of the targets that the model's own loss is the mean of, if that is known."""
        if any(count is None for count in self._counts):
            return None
        return sum(self._counts)

    def take(self) -> Any:
        """Those that have been added since the last call, joined."""
        joined = concatenate(self._outputs, self._examples, self._counts)
        self._outputs = []
        self._examples = []
        self._counts = []
        return joined


def concatenate(outputs: Sequence[Any], examples: list[int], counts: Sequence[Any] = ()) -> Any:
    """Scalars are averaged by examples, and the model's own loss by the `counts` of its targets.

    Other objects, such as caches, cannot be joined.
    """
    if len(outputs) == 1:
        return outputs[0]
    rows, structures = zip(*map(flatten, outputs), strict=True)
    are_lists = all(type(output) is list for output in outputs)
    if not any(rows) and are_lists and [len(output) for output in outputs] == examples:
        return [item for output in outputs for item in output]
    if len({repr(plain_values(structure)) for structure in structures}) > 1:
        raise InputError(
            "The micro-batches' outputs hold numbers or strings that differ, and those cannot be "
            "joined. Return tensors, or one list with an item for each example."
        )
    shapes = [[tensor.shape[1:] for tensor in row] for row in rows]
    if any(shape != shapes[0] for shape in shapes):
        raise InputError(
            f"The micro-batches' outputs ({', '.join(tensor_names(structures[0], 'output'))}) "
            "differ beyond their first dimension, so they cannot be joined. Call the pipeline on "
            "one at a time, or pass microbatches=1."
        )
    loss = None
    if counts and all(count is not None for count in counts):
        loss = loss_in(outputs[0])
    joined = []
    for parts in zip(*rows, strict=True):
        if parts[0] is loss:
            joined.append(_mean_by_counts(parts, counts))
        else:
            joined.append(_join(parts, examples))
    return unflatten(joined, without_objects(structures[0]))


def _join(parts: Sequence[Tensor], examples: Sequence[int]) -> Tensor:
    if parts[0].dim():
        return torch.cat(list(parts))
    if not parts[0].is_floating_point():
        return torch.stack(list(parts))
    weighted = [part * (count / sum(examples)) for part, count in zip(parts, examples, strict=True)]
    return torch.stack(weighted).sum()


def sum_of(mean: Tensor, count: Tensor | float) -> Tensor:
    """The mean of no target is NaN, but their sum is zero, and so is its gradient."""
    if isinstance(count, Tensor):
        count = count.to(mean.device)
        return torch.where(count > 0, widen(mean), 0) * count
    if count == 0:  # in Python, since copying the number to a card would make the host wait
        return widen(mean).nan_to_num(0.0) * 0
    return widen(mean) * count


def _mean_by_counts(means: Sequence[Tensor], counts: Sequence[Any]) -> Tensor:
    counts = [c.to(means[0].device) if isinstance(c, Tensor) else c for c in counts]
    sums = [sum_of(mean, count) for mean, count in zip(means, counts, strict=True)]
    return (torch.stack(sums).sum(0) / sum(counts)).to(means[0].dtype)

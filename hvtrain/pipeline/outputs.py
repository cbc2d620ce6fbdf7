"""Join the outputs of micro-batches into the output of their batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hvtrain.errors import InputError
from hvtrain.tree import flatten, plain_values, tensor_names, unflatten, without_objects


def concatenate(outputs: Sequence[Any], examples: list[int]) -> Any:
    """Scalars are averaged by examples. Other objects, such as caches, cannot be joined."""
    if len(outputs) == 1:
        return outputs[0]
    rows, structures = zip(*map(flatten, outputs), strict=True)
    if not any(rows) and all(type(o) is list for o in outputs) and [*map(len, outputs)] == examples:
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
            "one at a time, or use Trainer.evaluate."
        )
    joined = [_join(parts, examples) for parts in zip(*rows, strict=True)]
    return unflatten(joined, without_objects(structures[0]))


def _join(parts: Sequence[Tensor], examples: Sequence[int]) -> Tensor:
    if parts[0].dim():
        return torch.cat(list(parts))
    if not parts[0].is_floating_point():
        return torch.stack(list(parts))
    weighted = [part * (count / sum(examples)) for part, count in zip(parts, examples, strict=True)]
    return torch.stack(weighted).sum()

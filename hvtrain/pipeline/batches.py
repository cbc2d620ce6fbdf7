"""Cut a batch into micro-batches."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.errors import InputError, require_count
from hvtrain.tree import Structure, flatten, tensor_names, unflatten

MAX_SHRINK = 8  # how many times less may be put in flight after running out of memory
_PADDING_MASK = re.compile("attention_mask|pad")  # a row for each example, whatever it looks like


class Microbatches:
    """A batch that the caller has cut into `(inputs, target)` pairs; it is never cut again.

    Args:
        pairs: The micro-batches.
        weights: They multiply the losses as given, before the average over replicas. Without
            them, losses are weighted by examples.
        loss_id: Picks the loss scaler, as in apex.
    """

    def __init__(
        self,
        pairs: Iterable[tuple[Any, Any]],
        weights: Iterable[float] | None = None,
        loss_id: int = 0,
    ) -> None:
        self.pairs = list(pairs)
        self.weights = None if weights is None else [float(weight) for weight in weights]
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


def as_pair(item: Any) -> tuple[Any, Any]:
    """What a loader yielded, as `(inputs, target)`."""
    if isinstance(item, Microbatches):
        return item, None
    if isinstance(item, Mapping):
        return item, item.get("labels")
    if isinstance(item, tuple | list) and len(item) == 2:
        return item[0], item[1]
    raise InputError(
        f"The loader must yield (inputs, target), a dict or Microbatches, not {type(item).__name__}"
        + (f" of {len(item)}." if isinstance(item, tuple | list) else ".")
        + " Use None as the target if the model computes its own loss."
    )


def cut(inputs: Any, target: Any, pieces: int, common: set[Any] | None = None) -> list[Microbatch]:
    """`common` remembers the tensors that are for all examples, whatever their size later is."""
    if isinstance(inputs, Microbatches):
        if target is not None:
            raise InputError("Microbatches holds its own targets; pass no other.")
        weights: Sequence[float | None] = inputs.weights or [None] * len(inputs)
        return [
            Microbatch(part, answer, _count_examples(part, answer), weight)
            for (part, answer), weight in zip(inputs.pairs, weights, strict=True)
        ]
    if isinstance(inputs, Mapping):
        inputs = dict(inputs)  # such as a BatchEncoding, which keeps more than its entries
    examples = _count_examples(inputs, target)
    if pieces == 1 or not examples:
        return [Microbatch(inputs, target, examples)] * min(pieces, examples)
    pieces = min(pieces, examples)
    if pieces > 1 and (sizes := _leading_sizes(target)) and examples not in sizes:
        raise InputError(
            f"The inputs hold {examples} examples, but the target's first dimension is "
            f"{sizes[0]}. Put the batch first in both, or cut them with hvtrain.Microbatches."
        )
    tensors, structure = flatten((inputs, target))
    whole = _common_to_all(tensors, structure, examples, set() if common is None else common)
    columns = [
        [tensor] * pieces if is_whole else tensor.tensor_split(pieces)
        for tensor, is_whole in zip(tensors, whole, strict=True)
    ]
    small, extra = divmod(examples, pieces)
    return [
        Microbatch._make(
            (*unflatten([c[n] for c in columns], structure), small + (n < extra), None)
        )
        for n in range(pieces)
    ]


def call(function: Any, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return function(**inputs)
    # A DataLoader turns tuples into lists.
    return function(*inputs) if type(inputs) in (tuple, list) else function(inputs)


def _common_to_all(
    tensors: list[Tensor], structure: Structure, examples: int, known: set[Any]
) -> list[bool]:
    """Which are not to be cut. A mask or a list of positions may be as long as the batch."""
    whole = [not tensor.dim() or len(tensor) != examples for tensor in tensors]
    if not (known or any(whole) or any(t.shape == (examples, examples) for t in tensors[1:])):
        return whole
    for index, name in enumerate(tensor_names(structure, "")):
        tensor = tensors[index]
        if whole[index] and tensor.dim() and len(tensor) > 1:
            known.add((name, tensor.dim()))
        elif index and not whole[index]:
            is_input = name.startswith("[0]") and not _PADDING_MASK.search(name)
            whole[index] = (name, tensor.dim()) in known or (is_input and _is_causal(tensor))
    return whole


def _is_causal(mask: Tensor) -> bool:
    """One value on and below the diagonal, and another above it."""
    if mask.dim() != 2 or not 1 < len(mask) == mask.size(1) or mask.layout is not torch.strided:
        return False
    above = torch.ones_like(mask, dtype=torch.bool).triu(1)
    is_mask = mask.dtype == torch.bool or bool(mask[0, 1] < -1e3) or len(mask) > 4
    alike = mask.equal(torch.where(above, mask[0, 1], mask[0, 0]))
    return is_mask and alike and bool(mask[0, 1] != mask[0, 0])


def _leading_sizes(tree: Any) -> list[int]:
    tensors = [tree] if isinstance(tree, Tensor) else flatten(tree)[0]
    return [tensor.shape[0] for tensor in tensors if tensor.dim()]


def _count_examples(inputs: Any, target: Any) -> int:
    """The first dimension that inputs and target share; failing that, the inputs' first, unless
    that is a 1 that may be meant for broadcasting."""
    sizes = _leading_sizes(inputs)
    if shared := [size for size in _leading_sizes(target) if size in sizes]:
        return next((size for size in shared if size != 1), 1)
    if not sizes or sizes[0] != 1:
        return sizes[0] if sizes else 1
    counts = Counter(sizes)
    return max(counts, key=lambda size: (counts[size], size))

"""Cut a batch into micro-batches. Which rows belong to which example is a guess from this batch
alone; the proof tests the guess, and may name entries that are to be treated the other way."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvtrain.errors import InputError
from hvtrain.pipeline.batches import Microbatch, Microbatches
from hvtrain.pipeline.packed import Bounds, packed_bounds
from hvtrain.tree import KEEP, flatten, replace_nodes

Span = tuple[int, int]  # from one example up to another

_PADDING_MASK = re.compile("attention_mask|pad")  # a row for each example, whatever it looks like
_MOST_SEARCHED = 2**16  # elements; this is done in every step
_INDEX = re.compile(r"\[\d+\]")


class Cutting:
    """One batch, and the way in which it is cut into at most `pieces` micro-batches.

    `markers` are the tokens that stand for images and the like; see `packed.py`. `exceptions`
    gives, for a kind of batch, the entries about which the guess is wrong.
    """

    def __init__(
        self,
        inputs: Any,
        target: Any,
        pieces: int,
        markers: Mapping[str, int] | None = None,
        exceptions: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        self.is_given = isinstance(inputs, Microbatches)  # whether the caller has cut it
        if self.is_given and target is not None:
            raise InputError("Microbatches holds its own targets; pass no other.")
        if isinstance(inputs, Mapping):
            inputs = dict(inputs)  # a mapping such as a BatchEncoding keeps more than its entries
        self.inputs: Any = inputs
        self.target = target
        self._markers = markers or {}
        self._exceptions = dict(exceptions or {})
        self.examples = 0
        if not self.is_given:
            self.examples = _count_examples(inputs, target)
        self.spans = _spans(self.examples, min(pieces, self.examples))
        self.way: str | None = None  # in which the parts leave padding out, if they do

    @property
    def is_cut(self) -> bool:
        """Whether hvtrain divides it."""
        return len(self.spans) > 1

    @cached_property
    def parts(self) -> list[Microbatch]:
        if self.is_given:
            weights = self.inputs.weights or [None] * len(self.inputs)
            return [
                Microbatch(inputs, target, _count_examples(inputs, target), weight)
                for (inputs, target), weight in zip(self.inputs.pairs, weights, strict=True)
            ]
        if self.is_cut:
            self._require_matching_target()
        return [self.take([span]) for span in self.spans]

    @cached_property
    def kind(self) -> str:
        """Equal for batches that differ only in their values and sizes."""
        if self.is_given:
            inputs = target = None
            if self.inputs.pairs:
                inputs, target = self.inputs.pairs[0]
            return f"loss {self.inputs.loss_id}: {Cutting(inputs, target, 1).kind}"
        notes = set()
        for name, value in self._entries.items():
            note = _type_note(value)
            if self.is_cut and name in self._guess:
                if isinstance(self._guess[name], range):
                    note += " in rows"
                else:
                    note += " packed"
            notes.add(f"{_INDEX.sub('[]', name)} {note}")
        return ", ".join(sorted(notes))

    def take(self, spans: Sequence[Span]) -> Microbatch:
        """These examples as one micro-batch."""
        examples = sum(end - start for start, end in spans)
        if examples == self.examples and list(spans) == sorted(spans):
            return Microbatch(self.inputs, self.target, examples)
        taken: dict[Any, Any] = {}  # so that two entries that were one tensor still are

        def replace(name: str, value: Any) -> Any:
            if name not in self._entries:
                return KEEP
            if name not in self.bounds:
                return value
            if id(value) not in taken:
                taken[id(value)] = _rows(value, self.bounds[name], spans)
            return taken[id(value)]

        inputs = replace_nodes(replace, self.inputs, "inputs")
        return Microbatch(inputs, replace_nodes(replace, self.target, "target"), examples)

    def regrouped(self, groups: Sequence[Sequence[int]]) -> "Cutting":
        """The same batch in another order, in which these examples make up the micro-batches."""
        whole = self.take([(example, example + 1) for group in groups for example in group])
        cutting = Cutting(whole.inputs, whole.target, len(groups), self._markers, self._exceptions)
        cutting.spans = list(pairwise([0, *accumulate(map(len, groups))]))
        return cutting

    def replace_parts(self, parts: list[Microbatch], way: str) -> None:
        """By ones that compute the same with less padding. `take` still gives padded examples."""
        self.parts = parts
        self.way = way

    @cached_property
    def bounds(self) -> dict[str, Bounds]:
        """For each entry that is cut, the row at which each example begins, and the end."""
        bounds = dict(self._guess)
        if not self.has_exceptions:
            return bounds
        for name in self._exceptions[self.kind]:
            if name in bounds:
                del bounds[name]
            elif name in self.in_doubt:
                bounds[name] = range(self.examples + 1)
        return bounds

    @property
    def has_exceptions(self) -> bool:
        return bool(self._exceptions) and self.kind in self._exceptions

    @cached_property
    def in_doubt(self) -> list[str]:
        """The entries that could be cut, and could as well be shared by all examples."""
        return [
            name
            for name, value in self._entries.items()
            if name in self._guess or _length(value) == self.examples
        ]

    @cached_property
    def uneven_padding(self) -> dict[str, list[float]]:
        """The labels and masks of which some micro-batches leave more blank than others do, each
        with the blank share of every micro-batch. Tensors on a card are not read."""
        if not self.is_cut:
            return {}
        found = {}
        for name, bounds in self.bounds.items():
            if not isinstance(bounds, range):  # it is packed
                continue
            blanks = _blanks(self._entries[name])
            if blanks is not None and blanks.any():
                shares = [float(blanks[start:end].mean()) for start, end in self.spans]
                if min(shares) < max(shares):
                    found[name] = shares
        return found

    def has_blank_microbatch(self) -> bool:
        return any(max(shares) == 1 for shares in self.uneven_padding.values())

    def excepting(self, names: Collection[str]) -> "Cutting":
        pieces = len(self.spans)
        return Cutting(self.inputs, self.target, pieces, self._markers, {self.kind: names})

    @cached_property
    def _entries(self) -> dict[str, Any]:
        """Tensors, arrays, lists with an item for each example, and plain values, by name."""
        entries: dict[str, Any] = {}

        def note(name: str, value: Any) -> Any:
            is_list = name != "inputs" and _is_list_of_examples(value, self.examples)
            if is_list or isinstance(value, Tensor | np.ndarray | bool | None):
                entries[name] = value
                return value
            return KEEP

        replace_nodes(note, self.inputs, "inputs")
        replace_nodes(note, self.target, "target")
        return entries

    @cached_property
    def _guess(self) -> dict[str, Bounds]:
        guess: dict[str, Bounds] = {}
        for name, value in self._entries.items():
            if _length(value) == self.examples and not (guess and _is_causal_mask(name, value)):
                guess[name] = range(self.examples + 1)
        return guess | packed_bounds(self._entries, self.examples, self._markers)

    def _require_matching_target(self) -> None:
        sizes = _leading_sizes(self.target)
        if sizes and self.examples not in sizes and not self._target_is_cut():
            raise InputError(
                f"The inputs hold {self.examples} examples, but the target's first dimension is "
                f"{sizes[0]}. Put the batch first in both, or cut them with hvtrain.Microbatches."
            )

    def _target_is_cut(self) -> bool:
        return any(name.startswith("target") for name in self.bounds)


def _type_note(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.ndim}-d {value.dtype}"
    if isinstance(value, bool):
        return repr(value)
    return type(value).__name__


def _spans(examples: int, pieces: int) -> list[Span]:
    if not pieces:
        return []
    small, extra = divmod(examples, pieces)
    return list(pairwise(n * small + min(n, extra) for n in range(pieces + 1)))


def _rows(value: Any, bounds: Bounds, spans: Sequence[Span]) -> Any:
    rows = [(bounds[start], bounds[end]) for start, end in spans]
    if isinstance(value, Tensor) and value.layout is not torch.strided:
        indices = [row for start, end in rows for row in range(start, end)]
        return value.index_select(0, torch.tensor(indices, device=value.device))
    parts = [value[start:end] for start, end in rows]
    if not any(map(len, parts)):
        return None  # as a processor leaves out the images of a batch that has none
    if len(parts) == 1:
        return parts[0]
    if isinstance(value, Tensor):
        return torch.cat(parts)
    if isinstance(value, np.ndarray):
        return np.concatenate(parts)
    return type(value)(item for part in parts for item in part)


def _blanks(value: Any) -> np.ndarray | None:
    """Where a small tensor on the host holds what marks padding: zero, NaN, or a negative label."""
    if not isinstance(value, Tensor) or value.numel() > _MOST_SEARCHED or not value.is_cpu:
        return None
    try:
        array = value.numpy(force=True)
    except TypeError:  # bfloat16, or sparse
        return None
    if array.dtype.kind in "fc":
        return (array == 0) | np.isnan(array)
    return array <= 0


def _length(value: Any) -> int | None:
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim:
            return value.shape[0]
    elif isinstance(value, list | tuple):
        return len(value)
    return None


def _is_list_of_examples(value: Any, examples: int) -> bool:
    """As against a few fields, of which there happen to be as many as examples."""
    if type(value) not in (list, tuple) or len(value) != examples or examples < 2:
        return False
    sizes = _leading_sizes(value)
    if not sizes:
        return True
    return type(value) is list and any(size != examples for size in sizes)


def _is_causal_mask(name: str, mask: Any) -> bool:
    """One value on and below the diagonal, and another above it."""
    if not isinstance(mask, Tensor) or not name.startswith("inputs") or _PADDING_MASK.search(name):
        return False
    if mask.dim() != 2 or not 1 < len(mask) == mask.size(1) or mask.layout is not torch.strided:
        return False
    above = torch.ones_like(mask, dtype=torch.bool).triu(1)
    is_mask = mask.dtype == torch.bool or bool(mask[0, 1] < -1e3) or len(mask) > 4
    alike = mask.equal(torch.where(above, mask[0, 1], mask[0, 0]))
    return is_mask and alike and bool(mask[0, 1] != mask[0, 0])


def _leading_sizes(tree: Any) -> list[int]:
    if isinstance(tree, Tensor):
        tensors = [tree]
    else:
        tensors, _ = flatten(tree)
    return [tensor.shape[0] for tensor in tensors if tensor.dim()]


def _count_examples(inputs: Any, target: Any) -> int:
    """The first dimension that inputs and target share; failing that, the inputs' first, unless
    that is a 1 that may be meant for broadcasting."""
    sizes = _leading_sizes(inputs)
    if isinstance(inputs, Mapping):  # a processor may put its patches before the tokens
        tokens = _leading_sizes(inputs.get("input_ids"))
        if tokens and tokens[0] > 1:
            return tokens[0]
    if shared := [size for size in _leading_sizes(target) if size in sizes]:
        return next((size for size in shared if size != 1), 1)
    if not sizes:
        return 1
    if sizes[0] != 1:
        return sizes[0]
    counts = Counter(sizes)
    return max(counts, key=lambda size: (counts[size], size))

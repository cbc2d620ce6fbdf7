"""The ways to leave a batch's padding out, and what each would cost.

the batch      trimmed        packed
a a a a a a    a a a a a a    a a a a a a c
b b . . . .
c . . . . .    b b .          b b d d d
d d d . . .    c . .
               d d d
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hvtrain.errors import InputError
from hvtrain.pipeline.batches import Microbatch
from hvtrain.pipeline.cutting import Cutting
from hvtrain.pipeline.label_counts import IGNORED
from hvtrain.pipeline.padding.axes import Axis, find_axes, is_along
from hvtrain.pipeline.padding.groups import Groups, by_length, by_total
from hvtrain.tree import flatten, tensor_names, unflatten

_WORTH_TRYING = 0.95  # of the padded batch's cost
_USUAL_WIDTH = 1024
_DOCUMENT_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")  # which transformers' collator may add

OutputAxes = Mapping[str, int]  # for each output that has a column for each token, its axis
Span = tuple[int, int]


class Sizes(NamedTuple):
    """What a model's configuration says of long rows."""

    width: int = _USUAL_WIDTH
    longest_row: float = np.inf

    def cost(self, rows: int, length: int) -> float:
        """In a row of six times the model's width, attention costs as much as all the rest."""
        return rows * length * (1 + length / (6 * self.width))


class Trial(NamedTuple):
    """The same examples, in the same order, for the proof to compare."""

    padded: list[Microbatch]
    shortened: Callable[[OutputAxes], list[Microbatch]]


class Plan(ABC):
    """One way to make the micro-batches of one batch."""

    way: str
    description: str  # equal for plans that one proof can vouch for
    cost: float
    reach: int  # the longest row, as given or as made

    def __init__(self, cutting: Cutting, axes: list[Axis], groups: Groups) -> None:
        self.cutting = cutting
        self.axes = axes
        self.groups = groups

    @abstractmethod
    def shorten(self, part: Microbatch, group: list[int], outputs: OutputAxes) -> list[Microbatch]:
        """`part` holds the examples of `group`, as they were given."""

    @abstractmethod
    def witnesses(self) -> Groups:
        """The groups that would best show the plan to be wrong."""

    def apply(self, outputs: OutputAxes) -> Cutting:
        cutting = self.cutting.regrouped(self.groups)
        pairs = zip(cutting.parts, self.groups, strict=True)
        parts = [short for part, group in pairs for short in self.shorten(part, group, outputs)]
        cutting.replace_parts(parts, self.way)
        return cutting

    def trial(self) -> Trial:
        """The padded examples come in pieces, which also shows that they do not interact."""
        groups = self.witnesses()
        usual = max(end - start for start, end in self.cutting.spans)
        padded = []
        for group in groups:
            size = min(usual, -(-len(group) // 2))
            padded += [self._take(group[n : n + size]) for n in range(0, len(group), size)]

        def shortened(outputs: OutputAxes) -> list[Microbatch]:
            return [part for g in groups for part in self.shorten(self._take(g), g, outputs)]

        return Trial(padded, shortened)

    def _take(self, group: list[int]) -> Microbatch:
        return self.cutting.take([(example, example + 1) for example in group])

    def _has_labels(self, group: list[int]) -> bool:
        return any(axis.labels[group].any() for axis in self.axes)


class Trimmed(Plan):
    """Examples of like length go together, without the columns that none of them needs."""

    way = "trimmed"

    def __init__(self, cutting: Cutting, axes: list[Axis], sizes: Sizes) -> None:
        lengths = sum(axis.lengths for axis in axes)
        super().__init__(cutting, axes, by_length(np.asarray(lengths).tolist(), len(cutting.spans)))
        self.cost = 0.0
        # For each edge of each axis, the groups that lose columns there, and how many.
        self._losses: dict[str, list[tuple[list[int], int]]] = {}
        for axis in axes:
            for group in self.groups:
                start, end = _span_of(axis, group)
                self.cost += sizes.cost(len(group), end - start)
                for edge, lost in (("left", start), ("right", axis.width - end)):
                    if lost:
                        self._losses.setdefault(f"{edge} of {axis.keys}", []).append((group, lost))
        self.description = f"{self.way} {sorted(self._losses)} in {[axis.keys for axis in axes]}"
        self.reach = max(axis.width for axis in axes)

    def witnesses(self) -> Groups:
        chosen = []
        for losses in self._losses.values():
            group, _ = max(losses, key=lambda loss: (self._has_labels(loss[0]), loss[1]))
            if group not in chosen:
                chosen.append(group)
        return chosen

    def shorten(self, part: Microbatch, group: list[int], outputs: OutputAxes) -> list[Microbatch]:
        inputs = dict(part.inputs)
        spans = [_span_of(axis, group) for axis in self.axes]
        for axis, (start, end) in zip(self.axes, spans, strict=True):
            for key in axis.keys:
                if inputs[key] is not None:  # as the images of examples that have none are
                    inputs[key] = inputs[key][:, start:end].contiguous()

        def pad(output: Tensor, number: int) -> Tensor:
            start, end = spans[number]
            _require_shape(output, len(group), end - start)
            return _padded(output, (start, end), self.axes[number].width)

        return [part._replace(inputs=inputs, restore=partial(_restore, pad, outputs))]


class Packed(Plan):
    """A micro-batch is one row, whose `position_ids` tell the model where each example begins."""

    way = "packed"

    def __init__(self, cutting: Cutting, axis: Axis, sizes: Sizes) -> None:
        super().__init__(cutting, [axis], by_total(axis.lengths.tolist(), len(cutting.spans)))
        self.totals = [int(axis.lengths[group].sum()) for group in self.groups]
        self.cost = sum(sizes.cost(1, total) for total in self.totals)
        self.reach = max(axis.width, *self.totals)
        # Each of these is harmless to some models only.
        has_left_padding = bool(axis.starts.any())
        self._drops_label = np.zeros(cutting.examples, dtype=bool)
        if "labels" in axis.keys:
            first = cutting.inputs["labels"][range(cutting.examples), axis.starts.tolist()]
            self._drops_label = (first != IGNORED).numpy()
        drops_labels = bool(self._drops_label.any())
        self.description = f"{self.way} {axis.keys}, {has_left_padding=}, {drops_labels=}"

    @staticmethod
    def suits(cutting: Cutting, axis: Axis) -> bool:
        """All inputs must lie along the axis, and some row must get several examples."""
        inputs = cutting.inputs
        others = [value for key, value in inputs.items() if key not in axis.keys]
        is_plain = all(isinstance(value, bool | None) for value in others)
        has_rows = all(len(inputs[key]) == cutting.examples for key in axis.keys)
        is_text = "input_ids" in axis.keys or "inputs_embeds" in axis.keys
        is_own = "position_ids" not in inputs
        has_room = cutting.examples > len(cutting.spans)
        return axis.is_solid and is_plain and has_rows and is_text and is_own and has_room

    def witnesses(self) -> Groups:
        def merit(number: int) -> tuple[bool, bool, bool, int]:
            group = self.groups[number]
            # Only an example that follows another can see what it must not.
            shows_a_leak = len(group) > 1 and self._has_labels(group[1:])
            drops_label = bool(self._drops_label[group].any())
            return shows_a_leak, len(group) > 1, drops_label, self.totals[number]

        return [self.groups[max(range(len(self.groups)), key=merit)]]

    def shorten(self, part: Microbatch, group: list[int], outputs: OutputAxes) -> list[Microbatch]:
        [axis] = self.axes
        spans = list(zip(axis.starts[group].tolist(), axis.ends[group].tolist(), strict=True))
        lengths = [end - start for start, end in spans]
        inputs = dict(part.inputs)
        for key in axis.keys:
            rows = [row[start:end] for row, (start, end) in zip(inputs[key], spans, strict=True)]
            inputs[key] = torch.cat(rows)[None]
            if key.endswith("attention_mask"):  # even one of ones lets examples see each other
                del inputs[key]
        inputs["position_ids"] = torch.cat([torch.arange(n, device="cpu") for n in lengths])[None]
        if "labels" in axis.keys:  # or the example before would be trained to predict it
            inputs["labels"][0, [0, *accumulate(lengths[:-1])]] = IGNORED

        def unpack(output: Tensor, _: int) -> Tensor:
            _require_shape(output, 1, sum(lengths))
            rows = zip(output.split(lengths, 1), spans, strict=True)
            return torch.cat([_padded(row, span, axis.width) for row, span in rows])

        return [part._replace(inputs=inputs, restore=partial(_restore, unpack, outputs))]


class Divided(Plan):
    """A batch that came as one row of documents is cut where they begin."""

    way = "divided"

    def __init__(self, cutting: Cutting, cuts: list[int], sizes: Sizes) -> None:
        super().__init__(cutting, [], [[0]])
        self.reach = cutting.inputs["position_ids"].size(1)
        self._spans = list(pairwise([0, *cuts, self.reach]))
        self.cost = sum(sizes.cost(1, end - start) for start, end in self._spans)
        self.description = self.way

    def witnesses(self) -> Groups:
        return self.groups

    def shorten(self, part: Microbatch, group: list[int], outputs: OutputAxes) -> list[Microbatch]:
        parts = []
        for start, end in self._spans:
            inputs = {key: self._columns(value, start, end) for key, value in part.inputs.items()}
            for key in inputs.keys() & _DOCUMENT_BOUNDS:
                bounds = inputs[key]
                inputs[key] = bounds[(bounds >= start) & (bounds <= end)] - start
            parts.append(Microbatch(inputs, self._columns(part.target, start, end), 1))
        return parts

    def _columns(self, value: Any, start: int, end: int) -> Any:
        if is_along(value, 1, self.reach):
            return value[:, start:end]
        return value


def sizes_of(model: nn.Module) -> Sizes:
    """From the first transformers configuration in the model that has a width."""
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(width := getattr(config, "hidden_size", None), int):
            positions = getattr(config, "max_position_embeddings", None)
            if isinstance(positions, int) and positions > 0:
                return Sizes(width, positions)
            return Sizes(width)
    return Sizes()


def plans_for(cutting: Cutting, pieces: int, sizes: Sizes) -> list[Plan]:
    """Those that would save work, the cheapest first. `pieces` is how many are wanted."""
    if cutting.is_given or not cutting.examples or cutting.has_exceptions:
        return []
    if cuts := _cuts_between_documents(cutting, pieces):
        return [Divided(cutting, cuts, sizes)]
    axes = find_axes(cutting.inputs, cutting.target, cutting.examples)
    if all((axis.lengths == axis.width).all() for axis in axes):
        return []
    plans: list[Plan] = [Trimmed(cutting, axes, sizes)]
    if len(axes) == 1 and Packed.suits(cutting, axes[0]):
        packed = Packed(cutting, axes[0], sizes)
        if max(packed.totals) <= sizes.longest_row:
            plans.append(packed)
    padded = sum(sizes.cost(cutting.examples, axis.width) for axis in axes)
    cheaper = [plan for plan in plans if plan.cost < _WORTH_TRYING * padded]
    return sorted(cheaper, key=lambda plan: plan.cost)


def _cuts_between_documents(cutting: Cutting, pieces: int) -> list[int]:
    inputs = cutting.inputs
    if cutting.examples != 1 or not isinstance(inputs, Mapping) or "attention_mask" in inputs:
        return []
    positions = inputs.get("position_ids")
    if not isinstance(positions, Tensor) or positions.dim() != 2 or len(positions) != 1:
        return []
    read = [inputs.get(key) for key in ("position_ids", "labels", *_DOCUMENT_BOUNDS)]
    if any(isinstance(value, Tensor) and not value.is_cpu for value in read):
        return []  # reading it would make the host wait for the card
    length = positions.size(1)
    begins = positions[0, 1:] <= positions[0, :-1]
    labels = inputs.get("labels")
    if isinstance(labels, Tensor) and labels.shape == positions.shape:
        begins &= labels[0, 1:] == IGNORED  # or the cut would lose its prediction
    starts = 1 + begins.numpy().nonzero()[0]
    if not len(starts):
        return []
    ideal = (length * number / pieces for number in range(1, pieces))
    return sorted({int(starts[np.abs(starts - place).argmin()]) for place in ideal})


def _span_of(axis: Axis, group: list[int]) -> Span:
    return int(axis.starts[group].min()), int(axis.ends[group].max())


def _restore(pad: Callable[[Tensor, int], Tensor], outputs: OutputAxes, output: Any) -> Any:
    """The model's output in the shape that the padded examples would have given it."""
    tensors, structure = flatten(output)
    for index, name in enumerate(tensor_names(structure, "output")):
        if name in outputs:
            tensors[index] = pad(tensors[index], outputs[name])
    return unflatten(tensors, structure)


def _padded(output: Tensor, span: Span, width: int) -> Tensor:
    start, end = span
    return nn.functional.pad(output, [0, 0] * (output.dim() - 2) + [start, width - end])


def _require_shape(output: Tensor, rows: int, length: int) -> None:
    if output.shape[:2] != (rows, length):
        raise InputError(
            f"An output has shape {list(output.shape)} for {rows} rows of {length} tokens, so its "
            "padding cannot be put back. Cut the batch yourself, with hvtrain.Microbatches."
        )

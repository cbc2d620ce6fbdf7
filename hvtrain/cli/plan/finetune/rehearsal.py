"""One micro-batch's forward and backward pass on hollow tensors, noted block by block.

A block that is like an earlier one is passed over and takes that one's notes, so eighty layers
cost as much as two.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvtrain.cli.plan.finetune.cards_kernels import cards_kernels
from hvtrain.cli.plan.finetune.hollow import Hollow, hollow_like
from hvtrain.internals import CALL_SLOT, current_node, inner_call, next_node_number, node_number
from hvtrain.pipeline.label_counts import loss_in
from hvtrain.pipeline.logits.head import Head
from hvtrain.pipeline.partition.operations import OperationCounter
from hvtrain.pipeline.partition.split_points import blocks_within_stages
from hvtrain.pipeline.unmodified.caches import caches_off, configs_of
from hvtrain.tensor_parallel.slices import Slices
from hvtrain.tree import flatten, unflatten
from hvtrain.weights.levels import OptLevel
from hvtrain.weights.slots import all_slots, substituted, tensors_of

_OUTPUT = -1  # in the place of a tensor's number


class Change(NamedTuple):
    tensor: int  # its number
    size: int  # the bytes that are allocated for it; 0 when they are freed


@dataclass
class Pass:
    changes: list[Change] = field(default_factory=list)
    operations: int = 0


@dataclass
class Notes:
    """Of a block's call, and of what the model does from there to the next block's."""

    input_sizes: list[int]
    forward: Pass = field(default_factory=Pass)
    backward: Pass = field(default_factory=Pass)
    # What a backward pass in two halves puts off, and the gradients that it keeps for that.
    weight_operations: int = 0
    gradient_sizes: list[int] = field(default_factory=list)

    @cached_property
    def kept_sizes(self) -> list[int]:
        """From the forward pass to the backward pass."""
        sizes = dict(self.forward.changes)  # of a tensor that is freed, the 0 comes last
        return [size for size in sizes.values() if size]

    @cached_property
    def checkpointed(self) -> "Notes":
        """If the layer kept only its output, and made the rest again for its backward pass."""
        if not self.backward.changes:  # it ran without gradients
            return self
        forward = self.forward
        frees = [Change(tensor, 0) for tensor, size in dict(forward.changes).items() if size]
        output = Change(_OUTPUT, self.input_sizes[0])
        return replace(
            self,
            forward=Pass([*forward.changes, output, *frees], forward.operations),
            backward=Pass(
                [*forward.changes, *self.backward.changes, *frees, Change(_OUTPUT, 0)],
                forward.operations + self.backward.operations,
            ),
            weight_operations=0,
            gradient_sizes=[],
        )


class Call(NamedTuple):
    block: nn.Module
    notes: Notes


def rehearse(
    model: nn.Module, slices: Slices, level: OptLevel, inputs: dict[str, Tensor]
) -> list[Call]:
    """The calls of the model's blocks, in their order."""
    slots = all_slots([model])
    stand_ins = {tensor: _stand_in(tensor) for tensor in tensors_of([model])}
    recorder = _Recorder()
    with ExitStack() as stack:
        # First, while the weights still have their own classes.
        stack.enter_context(cards_kernels(model))
        stack.enter_context(substituted(slots, [stand_ins[slot.tensor] for slot in slots]))
        stack.enter_context(caches_off(configs_of(model)))
        stack.enter_context(slices.in_use(generators=()))
        stack.enter_context(
            Head(model).deferring(partial(_if_training, inputs), slices.vocabularies)
        )
        recorder.attach(model, stack)
        stack.enter_context(Hollow(recorder.note_allocation))
        stack.enter_context(recorder.counter)
        with level.autocast("cpu"):
            loss = loss_in(model(**inputs))
        assert loss is not None
        recorder.begin_backward()
        loss.backward()
        recorder.finish()
    return recorder.calls


def _if_training(inputs: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """DPO's reference holds whole logits: in an earlier lap, and in every evaluation."""
    if torch.is_grad_enabled():
        return inputs
    return None


def _stand_in(weight: Tensor) -> Tensor:
    if not weight.is_meta:
        return weight
    hollow = hollow_like(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
    if not isinstance(weight, nn.Parameter):
        return hollow
    parameter = nn.Parameter(hollow, weight.requires_grad)
    if weight.requires_grad:
        parameter.grad = hollow  # a step adds to gradients that are there already
    return parameter


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.counter = OperationCounter()
        self._numbers = count()
        self._notes = Notes([])  # the first block takes these over
        self._is_backward = False
        self._is_inside_block = False
        self._first_nodes: list[int] = []  # of autograd's graph, for each block that has run
        self._run: list[Notes] = []
        self._seen: dict[Hashable, tuple[Notes, Any, list[int]]] = {}

    def attach(self, model: nn.Module, stack: ExitStack) -> None:
        for block in blocks_within_stages(model, []):
            vars(block)[CALL_SLOT] = partial(self._call, block, inner_call(block))
            stack.callback(vars(block).pop, CALL_SLOT)
        for module in model.modules():
            if any(p.requires_grad and p.dim() > 1 for p in module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_hook(self._note_product))

    def note_allocation(self, size: int) -> Callable[[], None]:
        if self._is_backward:
            self._follow_graph()
        number = next(self._numbers)
        self._pass_of(self._notes).changes.append(Change(number, size))
        return partial(self._note_release, self._notes, number)

    def begin_backward(self) -> None:
        self._switch_to(self._notes)
        self._is_backward = True

    def finish(self) -> None:
        self._switch_to(self._notes)

    def _note_release(self, owner: Notes, number: int) -> None:
        """With the block that made the tensor, so that each block's notes stand on their own."""
        self._pass_of(owner).changes.append(Change(number, 0))

    def _pass_of(self, notes: Notes) -> Pass:
        if self._is_backward:
            return notes.backward
        return notes.forward

    def _switch_to(self, notes: Notes) -> None:
        self._pass_of(self._notes).operations += self.counter.operations
        self.counter.operations = 0
        self._notes = notes

    def _follow_graph(self) -> None:
        """A node belongs to the block that made it. One that adds to a weight has no number."""
        node = current_node()
        if node is not None and not hasattr(node, "variable"):
            index = bisect_right(self._first_nodes, node_number(node)) - 1
            self._switch_to(self._run[max(index, 0)])

    def _call(self, block: nn.Module, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_inside_block:
            return call(*args, **kwargs)
        inputs, _ = flatten((args, kwargs))
        kind = _kind_of(block), tuple(map(_form_of, inputs)), torch.is_grad_enabled()
        if kind in self._seen:
            notes, structure, places = self._seen[kind]
            self.calls.append(Call(block, notes))
            return unflatten([inputs[place] for place in places], structure)

        if self._run:
            self._switch_to(Notes([]))
        notes = self._notes
        notes.input_sizes = [tensor.untyped_storage().nbytes() for tensor in inputs]
        self.calls.append(Call(block, notes))
        self._run.append(notes)
        self._first_nodes.append(next_node_number())
        self._is_inside_block = True
        result = call(*args, **kwargs)
        self._is_inside_block = False

        outputs, structure = flatten(result)
        forms = list(map(_form_of, inputs))
        if all(_form_of(output) in forms for output in outputs):  # its inputs can pass for them
            self._seen[kind] = notes, structure, [forms.index(_form_of(o)) for o in outputs]
        return result

    def _note_product(self, module: nn.Module, _: Any, output: Any) -> None:
        if type(output) is not Tensor or not output.requires_grad:
            return
        self._notes.gradient_sizes.append(output.nbytes)
        if not isinstance(module, nn.Embedding):
            weights = sum(weight.numel() for weight in module.parameters(recurse=False))
            self._notes.weight_operations += 2 * output.shape[:-1].numel() * weights


def _form_of(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.requires_grad


def _kind_of(block: nn.Module) -> tuple[Any, ...]:
    """Its classes, weights and switches. Numbers are left out, as each layer knows its own."""
    return tuple(
        (
            type(module),
            *map(_form_of, module.parameters(recurse=False)),
            *(value for value in vars(module).values() if isinstance(value, bool | str)),
        )
        for module in block.modules()
    )

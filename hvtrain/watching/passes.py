"""Remember each forward pass of a step, so that it can be replayed."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hvtrain.devices.choose import HOST
from hvtrain.internals import (
    current_node,
    version_of,
)
from hvtrain.trace.boundaries import has_range
from hvtrain.tree import flatten, snapshot, tensor_names, unflatten
from hvtrain.watching.probes import Stages, unobserved

PASSES_KEPT = 256
BYTES_KEPT = 2**29  # beyond either limit, the oldest passes of the step are forgotten


class Pass:
    """One call of the model, and the gradients that the loss sent back into its outputs."""

    def __init__(self, microbatch: int, call: Any, generators: list[torch.Generator]) -> None:
        self.microbatch = microbatch
        self.reached = False  # by a backward pass
        self.gradients: list[tuple[int, Tensor]] = []  # each with its output's number
        self.targets: list[Tensor] = []
        self.highest: dict[int, Tensor] = {}  # of each output; read only after a fault
        self.unscaled = False  # whether `gradients` are those of loss scale 1
        self.kept = True
        tensors, self._structure = flatten(snapshot(call))
        # The original shows a late copy's final value; the clone survives an edit in place.
        self._inputs = [
            (t.detach(), version_of(t), t.requires_grad, t.detach().clone()) for t in tensors
        ]
        self._random = [(generator, generator.get_state()) for generator in generators]
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        }

    def inputs(self) -> tuple[list[Tensor], list[str]]:
        """Fresh copies, and their names."""
        tensors = [
            (alias if version_of(alias) == version else clone).clone().requires_grad_(needs).clone()
            for alias, version, needs, clone in self._inputs
        ]
        names = tensor_names(self._structure, "")
        # Without the index that tells positional from keyword arguments.
        return tensors, ["inputs" + name[len("[0]") :] for name in names]

    def call(self, tensors: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return snapshot(unflatten(tensors, self._structure))

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """The randomness and the autocasting of the original."""
        with ExitStack() as stack:
            for generator, state in self._random:
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for kind in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
                dtype = self._autocast.get(kind)
                enabled = dtype is not None
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    def spoilt_output(self) -> bool:
        """Whether an output that the loss used held NaN or inf. Masks hold -inf."""
        used = [self.highest[n] for n, _ in self.gradients if n in self.highest]
        with unobserved():
            return not all(highest < torch.inf for highest in used)

    def size(self) -> int:
        tensors = [clone for *_, clone in self._inputs] + [g for _, g in self.gradients]
        return sum(t.numel() * t.element_size() for t in tensors + self.targets)

    def forget(self) -> None:
        """A graph that the user keeps also keeps this object."""
        self.kept = False
        self._inputs, self._random, self.gradients, self.targets = [], [], [], []
        self._structure, self.highest = flatten(None)[1], {}


class Passes:
    """The forward passes since the last update."""

    def __init__(self, model: nn.Module, stages: Stages) -> None:
        self._model = model
        devices = (HOST, *stages.devices)
        self._generators = list({id(g): g for d in devices for g in d.generators()}.values())
        self.kept: deque[Pass] = deque()
        self.buffers: dict[str, Tensor] = {}  # as they were before the first pass
        self.count = 0
        self.lost = False  # whether one that had a backward pass has been forgotten
        self._open: list[Pass | None] = []
        self._in_training: list[Pass] = []

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        recomputed = current_node() is not None
        if self._open or recomputed or not torch.is_grad_enabled():
            self._open.append(None)
            return
        with unobserved():
            if not self.count:
                buffers = self._model.named_buffers()
                self.buffers = {name: b.clone() for name, b in buffers if not is_lazy(b)}
            self._open.append(Pass(self.count, (args, kwargs), self._generators))

    def end(self, output: Any) -> None:
        record = self._open.pop() if self._open else None
        outputs = flatten(output)[0] if record else []
        if record is None or all(tensor.grad_fn is None for tensor in outputs):
            return
        for number, tensor in enumerate(outputs):
            if (node := tensor.grad_fn) is not None:
                # A mark on the graph, because a reference to it would keep its activations alive.
                marks: Any = node.metadata
                marks[id(self), tensor.output_nr] = record, number
                node.register_prehook(lambda _: setattr(record, "reached", True))
                if tensor.layout is torch.strided and not tensor.is_nested and has_range(tensor):
                    with unobserved():
                        record.highest[number] = tensor.amax()
        self.count += 1
        self.kept.append(record)
        if self._model.training:
            self._in_training = [*self._in_training[-PASSES_KEPT:], record]
        self.trim()

    def output_at(self, node: Any, output_nr: int) -> tuple[Pass, int] | None:
        return node.metadata.get((id(self), output_nr))

    def abandoned(self) -> int:
        """Training passes that no backward pass followed."""
        return sum(not record.reached for record in self._in_training)

    def trim(self) -> None:
        size = sum(record.size() for record in self.kept)
        while len(self.kept) > PASSES_KEPT or (size > BYTES_KEPT and len(self.kept) > 1):
            oldest = self.kept.popleft()
            size -= oldest.size()
            self.lost |= oldest.reached
            oldest.forget()

    def clear(self) -> None:
        while self.kept:
            self.kept.pop().forget()
        self.count, self.lost, self.buffers, self._in_training = 0, False, {}, []

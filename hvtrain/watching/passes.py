"""Remember each forward pass of a step, so that it can be rerun."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hvtrain.bits import has_range
from hvtrain.devices.choose import HOST
from hvtrain.internals import version_of
from hvtrain.randomness import PYTHON_STREAMS, Randomness, streams_of
from hvtrain.tree import flatten, snapshot, tensor_names, unflatten
from hvtrain.watching.probes import Stages, unobserved

PASSES_KEPT = 256
BYTES_KEPT = 2**29  # beyond either limit, the oldest passes of the step are forgotten
_serials = count()


class KeptCall:
    """One call of the model or of a part, and the gradients that came back into its outputs."""

    def __init__(self, part: str, arguments: Any, generators: list[torch.Generator]) -> None:
        self.part = part  # the module's name, which is empty for the whole model
        self.serial = next(_serials)  # orders the calls of all watched models
        self.microbatch = 0
        self.number = self.backwards = 0  # how many calls and backward passes the step had had
        self.reached = False  # by a backward pass
        self.gradients: list[tuple[int, Tensor]] = []  # each with its output's number
        self.targets: list[Tensor] = []
        self.highest: dict[int, Tensor] = {}  # of each output; read only after a fault
        self.unscaled = False  # whether `gradients` are those of loss scale 1
        self.kept = True
        self.drawn_from = b""  # the states of the generators that it used
        tensors, self._structure = flatten(snapshot(arguments))
        self.computed = [index for index, t in enumerate(tensors) if t.grad_fn is not None]
        # The original shows a late copy's final value; the clone survives an edit in place.
        self._inputs = [
            (t.detach(), version_of(t), t.requires_grad, t.detach().clone()) for t in tensors
        ]
        self._random = Randomness(generators)
        self._python_randomness = Randomness(PYTHON_STREAMS)
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        }

    def inputs(self) -> tuple[list[Tensor], list[str]]:
        """Fresh copies, and their names."""
        tensors = []
        for alias, version, needs_gradient, clone in self._inputs:
            source = alias
            if version_of(alias) != version:
                source = clone
            tensors.append(source.clone().requires_grad_(needs_gradient).clone())
        names = tensor_names(self._structure, "")
        owner = ""
        if self.part:
            owner = f" of '{self.part}'"
        # Without the index that tells positional from keyword arguments.
        return tensors, ["inputs" + name[len("[0]") :] + owner for name in names]

    def arguments(self, tensors: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return snapshot(unflatten(tensors, self._structure))

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """The randomness and the autocasting of the original."""
        with ExitStack() as stack:
            stack.enter_context(self._python_randomness.repeated())
            stack.enter_context(self._random.repeated())
            kinds = ["cpu"]
            if torch.cuda.is_available():
                kinds.append("cuda")
            for kind in kinds:
                dtype = self._autocast.get(kind)
                enabled = dtype is not None
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    def note_draws(self) -> None:
        """Called as the pass ends."""
        self.drawn_from = b"".join(state.numpy().tobytes() for state in self._random.drawn_from())

    def given(self) -> list[Tensor]:
        """Its inputs as they were, not to be edited."""
        return [clone for *_, clone in self._inputs]

    def spoilt_output(self) -> bool:
        """Whether an output that the loss used held NaN or inf. Masks hold -inf."""
        numbers = [number for number, _ in self.gradients] or list(self.highest)
        used = [self.highest[number] for number in numbers if number in self.highest]
        with unobserved():
            return not all(highest < torch.inf for highest in used)

    def size(self) -> int:
        tensors = self.given() + [g for _, g in self.gradients]
        return sum(t.numel() * t.element_size() for t in tensors + self.targets)

    def forget(self) -> None:
        """A graph that the user keeps also keeps this object."""
        self.kept = False
        self._inputs = []
        self._random = self._python_randomness = Randomness(())
        self.gradients = []
        self.targets = []
        self._structure = flatten(None)[1]
        self.highest = {}


class Passes:
    """The forward passes since the last update."""

    def __init__(self, model: nn.Module, stages: Stages) -> None:
        self._model = model
        self._generators = streams_of([HOST, *stages.devices])
        self.kept: deque[KeptCall] = deque()
        self.buffers: dict[str, Tensor] = {}  # as they were before the first pass
        self.count = 0  # of the calls of the whole model
        self.lost = False  # whether one that had a backward pass has been forgotten
        self._calls = self._backwards = 0
        self._open: KeptCall | None = None
        self._in_training: list[KeptCall] = []
        self._following: tuple[set[KeptCall], set[KeptCall]] | None = None

    def microbatch(self, part: str = "") -> int:
        """That of the next call. Parts share one, from a backward pass to the next."""
        if part:
            return max(self.count - 1, self._backwards)
        return self.count

    def begin(self, part: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._open = None
        if not torch.is_grad_enabled():
            return
        with unobserved():
            if not self._calls:
                buffers = self._model.named_buffers()
                self.buffers = {name: b.clone() for name, b in buffers if not is_lazy(b)}
            self._open = KeptCall(part, (args, kwargs), self._generators)

    def end(self, output: Any) -> None:
        call = self._open
        self._open = None
        outputs = []
        if call:
            outputs = flatten(output)[0]
        if call is None or not self._matters(call.part, outputs):
            return
        call.microbatch = self.microbatch(call.part)
        call.number = self._calls
        call.backwards = self._backwards
        for number, tensor in enumerate(outputs):
            if (node := tensor.grad_fn) is not None:
                # A mark on the graph, because a reference to it would keep its activations alive.
                marks: Any = node.metadata
                marks[id(self), tensor.output_nr] = call, number
                node.register_prehook(partial(self._reach, call, number, tensor.output_nr))
            if tensor.layout is torch.strided and not tensor.is_nested and has_range(tensor):
                with unobserved():
                    call.highest[number] = tensor.amax()
        with unobserved():
            call.note_draws()
        self._calls += 1
        self.count += not call.part
        self.kept.append(call)
        if self._model.training and not call.part:
            self._in_training = [*self._in_training[-PASSES_KEPT:], call]
        self.trim()

    @contextmanager
    def in_backward(self, direct: set[KeptCall]) -> Iterator[set[KeptCall]]:
        """Collects the passes that it reaches. The `direct` ones feed the loss, not other calls."""
        reached = set(direct)
        self._following = direct, reached
        try:
            yield reached
        finally:
            self._following = None
            self._backwards += bool(reached)

    def output_at(self, node: Any, output_nr: int) -> tuple[KeptCall, int] | None:
        return node.metadata.get((id(self), output_nr))

    def abandoned(self) -> int:
        """Training passes that no backward pass followed."""
        return sum(not call.reached for call in self._in_training)

    def trim(self) -> None:
        size = sum(call.size() for call in self.kept)
        while len(self.kept) > PASSES_KEPT or (size > BYTES_KEPT and len(self.kept) > 1):
            oldest = self.kept.popleft()
            size -= oldest.size()
            self.lost |= oldest.reached
            oldest.forget()

    def clear(self) -> None:
        while self.kept:
            self.kept.pop().forget()
        self.count = self._calls = self._backwards = 0
        self.lost = False
        self.buffers = {}
        self._in_training = []

    def _matters(self, part: str, outputs: list[Tensor]) -> bool:
        """A frozen part does, as it feeds the others. A metric, which has no weights, does not."""
        if any(tensor.grad_fn is not None for tensor in outputs):
            return True
        return bool(part and outputs and list(self._model.get_submodule(part).parameters()))

    def _reach(self, call: KeptCall, number: int, slot: int, gradients: Any) -> None:
        call.reached = True
        if self._following is not None and call.kept:
            direct, reached = self._following
            reached.add(call)
            if call not in direct and gradients[slot] is not None:
                call.gradients.append((number, gradients[slot].detach()))

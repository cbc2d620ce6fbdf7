"""The forward pass of a layer sequence, whose stages may be on this rank or on several."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hvtrain.errors import InputError
from hvtrain.pipeline.batches import call
from hvtrain.pipeline.executor import Activations, Cut, Executor, editable
from hvtrain.pipeline.slots import copies_of, substituted
from hvtrain.pipeline.transfers import Label
from hvtrain.trace.observer import Crossing
from hvtrain.tree import flatten, opaque_holder, unflatten


class LayerExecutor(Executor):
    def forward(self, stage: int, microbatch: int) -> None:
        kept = self.kept[stage, microbatch] if self.plan.training else Activations()
        recomputes = self.plan.training and stage in self.placement.recomputed
        load: Callable[[], Any] = partial(self.upload, "inputs", stage, microbatch)
        if stage > 0:
            load = self._receive(stage, microbatch, kept, keep_unedited=recomputes)
        slots = self.placement.borrowed[stage]
        with substituted(slots, [self.loans.borrow(slot.tensor, stage) for slot in slots]):
            if recomputes:
                kept.recompute = self._recomputation(stage, microbatch, kept, load)
            with _nothing_saved() if recomputes else nullcontext():
                self._compute(stage, microbatch, kept, load)
        self.loans.write_back(stage)
        for crossing, outputs, label in kept.exports:
            self.transfers.send(crossing, self._unshared(stage, outputs), label)
        if recomputes:
            kept.exports, kept.loss = [], None

    def _receive(
        self, stage: int, microbatch: int, kept: Activations, *, keep_unedited: bool
    ) -> Callable[[], Any]:
        crossing = Crossing(stage - 1, stage, microbatch, "forward")
        leaves, label = self.transfers.receive(crossing)
        for leaf, requires_grad in zip(leaves, label.requires_grad, strict=True):
            leaf.requires_grad_(requires_grad)
        kept.imports.append(Cut(crossing, leaves, label))
        enter = torch.clone if keep_unedited else editable
        return lambda: unflatten([enter(leaf) for leaf in leaves], label.structure)

    def _compute(
        self, stage: int, microbatch: int, kept: Activations, load: Callable[[], Any]
    ) -> None:
        placement, precision = self.placement, self.plan.precision
        layers = iter(placement.layers[stage])
        value = load()
        self.seed(stage, microbatch)
        with precision.autocast(placement.workers[stage].device.torch_device.type):
            if stage == 0:
                value = call(next(layers), precision.cast_inputs(value))
            for layer in layers:
                value = layer(value)
        if stage == placement.stages - 1:
            target = self.upload("target", stage, microbatch)
            kept.loss = self.plan.conclude(microbatch, precision.cast_outputs(value), target)
            return
        outputs, structure = flatten(value)
        if holder := opaque_holder(structure):
            raise InputError(
                f"Stage {stage} returned a {holder.__name__} that holds tensors. Between stages, "
                "use tuples, lists, dicts, dataclasses or types registered with torch's pytree."
            )
        label = Label("output", structure, None, [output.requires_grad for output in outputs])
        kept.exports = [Cut(Crossing(stage, stage + 1, microbatch, "forward"), outputs, label)]

    def _recomputation(
        self, stage: int, microbatch: int, kept: Activations, load: Callable[[], Any]
    ) -> Callable[[], None]:
        # The second run gets the buffers as the first found them, and its updates are dropped.
        buffers = self.placement.buffers[stage]
        borrowed = [slot for slot in self.placement.borrowed[stage] if slot not in buffers]
        stand_ins = copies_of(buffers) + [slot.tensor for slot in borrowed]

        def recompute() -> None:
            with substituted(buffers + borrowed, stand_ins):
                self._compute(stage, microbatch, kept, load)

        return recompute

    def _unshared(self, stage: int, outputs: Any) -> list[Tensor]:
        """The next micro-batch may update a buffer while this one's copy of it is pending."""
        if not self.placement.buffers[stage]:
            return outputs
        updated = {_address(slot.tensor) for slot in self.placement.buffers[stage]}
        return [output.clone() if _address(output) in updated else output for output in outputs]


def _address(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else None


def _nothing_saved() -> Any:
    """Unlike no_grad, this still shows which outputs will need a gradient."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_inner_backward)


def _refuse_inner_backward(_: None) -> Tensor:
    raise InputError("A stage that calls autograd in its forward pass cannot be recomputed.")

"""A stage of a layer sequence. Its neighbours may be on this rank or on others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hvtrain.bits import address_of
from hvtrain.errors import InputError
from hvtrain.internals import editable
from hvtrain.pipeline.batches import call
from hvtrain.pipeline.channels.base import Label
from hvtrain.pipeline.channels.router import Router
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.stage import Activations, Cut, Stage
from hvtrain.pipeline.stored_losses import Stored, StoredLosses
from hvtrain.pipeline.tied import TiedWeights
from hvtrain.pipeline.unmodified.caches import caches_off, configs_of
from hvtrain.randomness import PYTHON_STREAMS, Randomness
from hvtrain.trace.observer import Crossing
from hvtrain.tree import flatten, opaque_holder, unflatten
from hvtrain.weights.slots import all_slots, buffer_slots, copies_of, substituted


class LayerStage(Stage):
    def __init__(self, index: int, placement: Placement, router: Router, tied: TiedWeights) -> None:
        layout = placement.layout
        super().__init__(index, layout.workers[index], router, tied)
        self._layers = placement.layers.get(index, [])
        self._is_last = index == layout.stages - 1
        self._recomputes = index in layout.recomputed
        roots = self._layers or [placement.model]
        holders = placement.partition.holders
        self._buffers = [slot for slot in buffer_slots(roots) if index in holders[slot.tensor]]
        held = [slot for slot in all_slots(roots) if index in holders[slot.tensor]]
        self._stored = StoredLosses(placement.model, self._layers)
        self._borrowed = [slot for slot in held if placement.held[slot.tensor].stage != index]
        self._configs = configs_of(placement.model)

    @contextmanager
    def running(self, current: Pass) -> Iterator[None]:
        with super().running(current), caches_off(self._configs):
            yield

    def receive_activations(self, microbatch: int) -> None:
        crossing = Crossing(self.index - 1, self.index, microbatch, "forward")
        leaves, label = self.router.receive(crossing)
        for leaf, requires_grad in zip(leaves, label.requires_grad, strict=True):
            leaf.requires_grad_(requires_grad)
        self.saved[microbatch].imports.append(Cut(crossing, leaves, label))

    def forward(self, microbatch: int) -> None:
        saved = self.saved[microbatch]
        training = self.current.training
        recomputes = training and self._recomputes
        copies = [self.tied.borrow(slot.tensor, self.index) for slot in self._borrowed]
        with substituted(self._borrowed, copies):
            if recomputes:
                saved.recompute = self._recomputation(microbatch, saved)
                with _nothing_saved():
                    self._compute(microbatch, saved)
            else:
                self._compute(microbatch, saved)
        self.tied.write_back(self.index)
        if self._buffers:
            self.unsent = [self._unshared(cut) for cut in saved.exports]
        else:
            self.unsent = list(saved.exports)
        if recomputes:
            saved.exports = []
            saved.roots = []
        if not training:
            del self.saved[microbatch]

    def _compute(self, microbatch: int, saved: Activations) -> None:
        precision = self.current.precision
        layers = iter(self._layers)
        stored: Stored = {}
        if saved.imports:
            [(_, leaves, label)] = saved.imports
            if saved.recompute:  # a layer may edit its input, which the second run needs as it was
                value = unflatten([leaf.clone() for leaf in leaves], label.structure)
            else:
                value = unflatten([editable(leaf) for leaf in leaves], label.structure)
            if label.note:
                value, stored = value
        else:
            value = self.upload("inputs", microbatch)
        self.seed(microbatch)
        self._stored.put_back(stored)
        with precision.autocast(self.worker.device.torch_device.type):
            if self.index == 0:
                value = call(next(layers), precision.cast_inputs(value))
            for layer in layers:
                value = layer(value)
        if self._is_last:
            target = self.upload("target", microbatch)
            saved.start_from(self.current.loss(microbatch, value, target))
            return
        stored |= self._stored.own(look=microbatch == 0)
        if stored:
            value = (value, stored)
        outputs, structure = flatten(value)
        if holder := opaque_holder(structure):
            raise InputError(
                f"Stage {self.index} returned a {holder.__name__} that holds tensors. Between "
                "stages, use tuples, lists, dicts, dataclasses or types registered with torch's "
                "pytree."
            )
        requires_grad = [output.requires_grad for output in outputs]
        label = Label("output", structure, requires_grad=requires_grad, note=bool(stored))
        crossing = Crossing(self.index, self.index + 1, microbatch, "forward")
        saved.exports = [Cut(crossing, outputs, label)]

    def _recomputation(self, microbatch: int, saved: Activations) -> Callable[[], None]:
        # The second run gets the buffers as the first found them, and its updates are dropped.
        borrowed = [slot for slot in self._borrowed if slot not in self._buffers]
        stand_ins = copies_of(self._buffers) + [slot.tensor for slot in borrowed]
        randomness = Randomness(PYTHON_STREAMS)

        def recompute() -> None:
            with substituted(self._buffers + borrowed, stand_ins), randomness.repeated():
                self._compute(microbatch, saved)

        return recompute

    def _unshared(self, cut: Cut) -> Cut:
        """The next micro-batch may update a buffer while this one's copy of it is pending."""
        updated = {address_of(slot.tensor) for slot in self._buffers}
        tensors = []
        for tensor in cut.tensors:
            if address_of(tensor) in updated:
                tensor = tensor.clone()
            tensors.append(tensor)
        return cut._replace(tensors=tensors)


def _nothing_saved() -> Any:
    """Unlike no_grad, this still shows which outputs will need a gradient."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_inner_backward)


def _refuse_inner_backward(_: None) -> Tensor:
    raise InputError("A stage that calls autograd in its forward pass cannot be recomputed.")

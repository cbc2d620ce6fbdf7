"""A stage: one part of the model on one device, with the activations that it has saved.

Autograd is cut at every boundary: no graph spans two stages, so each transfer, in either
direction, is one that this package orders and checks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.devices.worker import Worker
from hvtrain.pipeline.channels.base import Label
from hvtrain.pipeline.channels.router import Router
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.split_backward import backward_inputs
from hvtrain.pipeline.tied import TiedWeights
from hvtrain.randomness import seed_device
from hvtrain.trace.observer import Crossing
from hvtrain.tree import flatten, tensor_names, unflatten


class Cut(NamedTuple):
    """One side of a transfer: what is sent, or the leaves that it became."""

    crossing: Crossing
    tensors: Sequence[Tensor]
    label: Label


@dataclass
class Activations:
    """What a stage keeps of one micro-batch between its forward and backward passes."""

    imports: list[Cut] = field(default_factory=list)
    exports: list[Cut] = field(default_factory=list)
    roots: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)  # with gradients
    recompute: Callable[[], None] | None = None  # fills in `exports`, or the loss as a root
    weight_gradients: Callable[[], None] | None = None
    kept: dict[int, Tensor] = field(default_factory=dict)  # by this device's lap before
    note: Any = None  # for the subclass

    def start_from(self, loss: Tensor | None) -> None:
        self.roots = []
        if loss is not None and loss.requires_grad:
            self.roots.append((loss, None))


class Stage:
    """The runner calls one method for each instruction, with the worker's stream current.

    This class has the backward half. Its forward pass is a subclass's, or another stage's, to run.
    """

    current: Pass

    def __init__(self, index: int, worker: Worker, router: Router, tied: TiedWeights) -> None:
        self.index = index
        self.worker = worker
        self.router = router
        self.tied = tied
        self.saved: dict[int, Activations] = defaultdict(Activations)
        self.unsent: list[Cut] = []

    @contextmanager
    def running(self, current: Pass) -> Iterator[None]:
        self.current = current
        try:
            yield
        finally:
            del self.current
            self.saved.clear()
            self.unsent = []

    def expect_activations(self, microbatch: int) -> None:
        self.router.expect((self.index - 1, self.index))

    def receive_activations(self, microbatch: int) -> None:
        """For a subclass."""

    def forward(self, microbatch: int) -> None:
        """For a subclass."""

    def send(self, microbatch: int) -> None:
        while self.unsent:
            cut = self.unsent.pop(0)
            self.router.send(cut.crossing, cut.tensors, cut.label)

    def recompute(self, microbatch: int) -> None:
        saved = self.saved[microbatch]
        if saved.recompute is not None:
            saved.recompute()
            saved.recompute = None

    def expect_gradients(self, microbatch: int) -> None:
        self.router.expect((self.index + 1, self.index))

    def receive_gradients(self, microbatch: int) -> None:
        saved = self.saved[microbatch]
        for cut in saved.exports:
            arrived, label = self.router.receive(_reverse(cut.crossing))
            outputs = (cut.tensors[index] for index in label.chosen or ())
            saved.roots += zip(outputs, arrived, strict=True)

    def backward(self, microbatch: int) -> None:
        saved = self.saved.pop(microbatch, None) or Activations()
        if saved.roots:
            roots, gradients = zip(*saved.roots, strict=True)
            torch.autograd.backward(roots, gradients)
        self.unsent = list(map(_gradients_of, saved.imports))

    def input_gradient(self, microbatch: int) -> None:
        saved = self.saved[microbatch]
        if saved.roots:
            leaves = [leaf for cut in saved.imports for leaf in cut.tensors if leaf.requires_grad]
            roots, gradients = zip(*saved.roots, strict=True)
            saved.weight_gradients = backward_inputs(roots, gradients, leaves)
            saved.roots = []
        self.unsent = list(map(_gradients_of, saved.imports))

    def weight_gradient(self, microbatch: int) -> None:
        if finish := self.saved.pop(microbatch).weight_gradients:
            finish()

    def follow_transfers(self, microbatch: int) -> None:
        self.router.follow_transfers()

    def arm_reduction(self, microbatch: int) -> None:
        if gradients := self.current.gradients:
            gradients.arm(self.index, self.tied.lent())

    def reduce(self, microbatch: int) -> None:
        if gradients := self.current.gradients:
            gradients.reduce(self.index)

    def seed(self, microbatch: int) -> None:
        run_seed, step, replica = self.current.seed
        seed_device(self.worker.device, run_seed, step, replica, microbatch, self.index)

    def upload(self, part: str, microbatch: int) -> Any:
        """The micro-batch's "inputs" or "target", copied so that a retry finds them unedited."""
        upload = self.worker.device.upload
        tensors, structure = flatten(getattr(self.current.microbatches[microbatch], part))
        copies = []
        for tensor in tensors:
            if tensor.requires_grad:
                copies.append(upload(tensor.detach()).requires_grad_())
            else:
                copies.append(upload(tensor))
        self.current.observer.entered(microbatch, copies, lambda: tensor_names(structure, part))
        return unflatten(copies, structure)


def _gradients_of(imported: Cut) -> Cut:
    crossing, leaves, label = imported
    found = {index: leaf.grad for index, leaf in enumerate(leaves) if leaf.grad is not None}
    present = Label(f"the gradient of {label.root}", label.structure, list(found))
    return Cut(_reverse(crossing), list(found.values()), present)


def _reverse(crossing: Crossing) -> Crossing:
    source, target, microbatch, _, serial = crossing
    return Crossing(target, source, microbatch, "backward", serial)

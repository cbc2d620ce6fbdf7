"""Runs a schedule's actions for this rank's stages. Subclasses supply the forward pass.

Autograd is cut at every boundary: no graph spans two stages, so each transfer, in either
direction, is one that this package orders and checks.
"""

import traceback
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hvtrain.comm.job import Job
from hvtrain.comm.progress import Position
from hvtrain.errors import is_shared
from hvtrain.pipeline.loans import Loans
from hvtrain.pipeline.placement import Placement
from hvtrain.pipeline.plan import Failure, Plan
from hvtrain.pipeline.randomness import preserved_randomness, seed_device
from hvtrain.pipeline.schedules import FORWARD_ONLY, Action, Kind
from hvtrain.pipeline.split_backward import backward_inputs
from hvtrain.pipeline.timeline import issue_order
from hvtrain.pipeline.transfers import Label, Transfers
from hvtrain.trace.error_faults import ends_the_job
from hvtrain.trace.observer import Crossing
from hvtrain.tree import flatten, tensor_names, unflatten

PHASES = {kind: "forward" if kind is Kind.FORWARD else "backward" for kind in Kind}


class Cut(NamedTuple):
    """One side of a forward transfer: what was sent, or the leaves that it became."""

    crossing: Crossing
    tensors: Sequence[Tensor]
    label: Label


@dataclass
class Activations:
    """What one stage keeps of one micro-batch between its forward and backward passes."""

    imports: list[Cut] = field(default_factory=list)
    exports: list[Cut] = field(default_factory=list)
    loss: Tensor | None = None
    recompute: Callable[[], None] | None = None  # fills in `exports` or `loss`
    weight_gradients: Callable[[], None] | None = None


class Executor(ABC):
    """Lasts one pass."""

    whole_forwards: ClassVar[bool] = False

    def __init__(self, placement: Placement, transfers: Transfers, job: Job, plan: Plan) -> None:
        self.placement, self.transfers, self.plan = placement, transfers, plan
        self.microbatches = [microbatch for batch in plan.rounds for microbatch in batch]
        self.loans = Loans(placement, transfers, plan.training)
        self.kept: dict[tuple[int, int], Activations] = defaultdict(Activations)
        self.progress = job._progress
        self._replica = job.replica

    @abstractmethod
    def forward(self, stage: int, microbatch: int) -> None: ...

    def prepared(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def run(self) -> Failure | None:
        """An exception is returned, not raised, once the peers have had all that they wait for."""
        plan, workers = self.plan, self.placement.distinct_workers()
        self.transfers.begin(plan.observer, plan.step, len(self.microbatches), plan.training)
        for worker in workers:
            worker.enter()
        failure = None
        try:
            with (
                preserved_randomness(worker.device for worker in workers),
                torch.set_grad_enabled(plan.training),
                self.prepared(),
            ):
                for action in self._actions():
                    self._perform(action)
                self.loans.repay()
        except Exception as error:
            cut_off = self.progress.waiting_in is not None
            if cut_off or is_shared(error) or ends_the_job(error, self.progress.position):
                raise
            failure = Failure(error, self.progress.position)
            if isinstance(error, torch.OutOfMemoryError):
                traceback.clear_frames(error.__traceback__)  # they hold the activations
        self.kept.clear()
        self.transfers.end()
        if plan.gradients is not None:
            plan.gradients.start_remaining()
        self.progress.at("device")
        self.progress.follow_devices(block=True)
        self.progress.at("allreduce")
        if plan.gradients is not None:
            plan.gradients.finish()
        for worker in workers:
            worker.leave()
        return failure

    def seed(self, stage: int, microbatch: int) -> None:
        device = self.placement.workers[stage].device
        seed_device(device, self.plan.seed, self.plan.step, self._replica, microbatch, stage)

    def upload(self, part: str, stage: int, microbatch: int) -> Any:
        """The micro-batch's "inputs" or "target", copied so that a retry finds them unedited."""
        device = self.placement.workers[stage].device
        tensors, structure = flatten(getattr(self.microbatches[microbatch], part))
        copies = [device.upload(t.detach()).requires_grad_(t.requires_grad) for t in tensors]
        self.plan.observer.entered(microbatch, copies, lambda: tensor_names(structure, part))
        return unflatten(copies, structure)

    def _actions(self) -> Iterator[Action]:
        placement, first = self.placement, 0
        name = placement.schedule if self.plan.training else FORWARD_ONLY
        for batch in () if self.plan.abandoned else self.plan.rounds:
            sizes = placement.worker_count, placement.stages, len(batch)
            for kind, stage, index in issue_order(name, *sizes, whole_forwards=self.whole_forwards):
                if stage in placement.workers:
                    yield Action(kind, stage, first + index)
            first += len(batch)

    def _perform(self, action: Action) -> None:
        kind, stage, microbatch = action
        worker, sink = self.placement.workers[stage], self.plan.gradients
        closes = kind in (Kind.BACKWARD, Kind.WEIGHT_GRADIENT)
        if not closes or microbatch < len(self.microbatches) - 1:
            sink = None
        self.progress.at(PHASES[kind], stage, microbatch)
        if sink is not None:
            sink.last_backward_begins(stage, self.loans.lent())
        with worker.active():
            self._HANDLERS[kind](self, stage, microbatch)
        if sink is not None:
            sink.last_backward_ends(stage)
        self.progress.position = Position(PHASES[kind], stage, microbatch)
        self.progress.issued(worker.stream.record_event())
        self.transfers.poll()

    def _forward(self, stage: int, microbatch: int) -> None:
        self.forward(stage, microbatch)

    def _backward(self, stage: int, microbatch: int) -> None:
        kept = self.kept.pop((stage, microbatch), None) or Activations()
        roots, gradients = self._receive_gradients(kept)
        if roots:
            torch.autograd.backward(roots, gradients)
        self._send_gradients(kept)

    def _input_gradient(self, stage: int, microbatch: int) -> None:
        kept = self.kept[stage, microbatch]
        roots, gradients = self._receive_gradients(kept)
        if roots:
            leaves = [leaf for cut in kept.imports for leaf in cut.tensors if leaf.requires_grad]
            kept.weight_gradients = backward_inputs(roots, gradients, leaves)
        self._send_gradients(kept)

    def _weight_gradient(self, stage: int, microbatch: int) -> None:
        if finish := self.kept.pop((stage, microbatch)).weight_gradients:
            finish()

    _HANDLERS: ClassVar[dict[Kind, Callable[[Any, int, int], None]]] = {
        Kind.FORWARD: _forward,
        Kind.BACKWARD: _backward,
        Kind.INPUT_GRADIENT: _input_gradient,
        Kind.WEIGHT_GRADIENT: _weight_gradient,
    }

    def _receive_gradients(self, kept: Activations) -> tuple[list[Tensor], list[Any]]:
        if kept.recompute is not None:
            kept.recompute()  # first, so that it overlaps the wait for the gradients
            kept.recompute = None
        roots: list[Tensor] = []
        gradients: list[Tensor | None] = []
        if kept.loss is not None and kept.loss.requires_grad:
            roots, gradients = [kept.loss], [None]
        for cut in kept.exports:
            arrived, label = self.transfers.receive(_reverse(cut.crossing))
            roots += [cut.tensors[index] for index in label.chosen or ()]
            gradients += arrived
        return roots, gradients

    def _send_gradients(self, kept: Activations) -> None:
        for crossing, leaves, label in kept.imports:
            found = {i: leaf.grad for i, leaf in enumerate(leaves) if leaf.grad is not None}
            present = Label(f"the gradient of {label.root}", label.structure, list(found))
            self.transfers.send(_reverse(crossing), list(found.values()), present)


def editable(leaf: Tensor) -> Tensor:
    """The same memory, but open to in-place operations, which autograd forbids on a leaf."""
    return torch.ops.aten._unsafe_view.default(leaf, leaf.shape) if leaf.requires_grad else leaf


def _reverse(crossing: Crossing) -> Crossing:
    return Crossing(
        crossing.target, crossing.source, crossing.microbatch, "backward", crossing.serial
    )

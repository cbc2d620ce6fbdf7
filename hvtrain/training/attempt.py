"""One try at a step: the pass, the reduction, one read from each device, and the verdict."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hvtrain.comm.progress import Position
from hvtrain.errors import InputError
from hvtrain.pipeline.batches import Microbatch, Microbatches, cut
from hvtrain.pipeline.plan import Failure, PeerAbortedError, Plan
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.error_faults import is_out_of_memory
from hvtrain.trace.fingerprint import Fingerprinter
from hvtrain.trace.module_probes import ModuleProbes
from hvtrain.trace.observer import Observer
from hvtrain.trace.readout import Readings, Readout
from hvtrain.trace.weight_checks import PRIME, Checked, WeightCheck
from hvtrain.training.losses import Losses, LossFunction
from hvtrain.training.model_state import ModelState
from hvtrain.training.verdict import Flag, Row, Verdict
from hvtrain.tree import flatten

Batch = tuple[Any, Any]
_TARGET_SAMPLE = 4096  # elements


class Work(NamedTuple):
    """This replica's share of a step."""

    rounds: list[list[Microbatch]]
    loss_id: int = 0
    failure: Failure | None = None  # from loading or cutting it; the peers must still be told
    given: Sequence[Microbatches] = ()  # the batches that the caller has cut

    @property
    def microbatches(self) -> list[Microbatch]:
        return [microbatch for batch in self.rounds for microbatch in batch]

    @property
    def weighted(self) -> bool:
        return any(microbatch.weight is not None for microbatch in self.microbatches)


def prepare_work(batches: list[Batch], pieces: int, shrink: int = 1) -> Work:
    """With `shrink`, that many times less is in flight at once."""
    try:
        rounds = []
        for inputs, target in batches:
            finer = inputs.finer(shrink) if isinstance(inputs, Microbatches) else inputs
            parts = cut(finer, target, pieces * shrink)
            size = max(1, len(parts) // shrink)
            rounds += [parts[start : start + size] for start in range(0, len(parts), size)]
        loss_ids = {getattr(inputs, "loss_id", 0) for inputs, _ in batches} or {0}
        if len(loss_ids) > 1 or len({p.weight is None for parts in rounds for p in parts}) > 1:
            raise InputError(
                "The batches of one update must share a loss_id, and all or none have weights."
            )
        given = [inputs for inputs, _ in batches if isinstance(inputs, Microbatches)]
        return Work(rounds, loss_ids.pop(), given=given)
    except InputError as error:
        return Work([], failure=Failure(error, Position("input")))


@dataclass(frozen=True)
class Task:
    """All that a replay needs in order to repeat a try."""

    work: Work
    loss_fn: LossFunction
    step: int
    seed: int
    scale: float
    expected_count: float

    def plan(self, state: ModelState, observer: Observer) -> tuple[Plan, Losses]:
        losses = Losses(
            self.loss_fn,
            self.work.microbatches,
            observer,
            scale=self.scale,
            expected=self.expected_count,
            replicas=state.pipe._job.replicas,
        )
        plan = Plan(self.work.rounds, losses.conclude, True, self.step, self.seed)
        plan.observer = observer
        return plan, losses


class Attempt:
    """Making one runs it. Every rank must make one, even with no data."""

    def __init__(self, state: ModelState, task: Task, trace: str, stop_requested: bool) -> None:
        self.task, self._state = task, state
        self.last_stage = state.pipe.num_stages - 1
        self._readout = readout = Readout()
        self.probes = BoundaryProbes(readout)
        self.module_probes = self._make_module_probes()
        plan, self.losses = task.plan(state, Observer() if trace == "off" else self.probes)
        plan.gradients = state.buckets
        state.buckets.begin()
        with self.module_probes.attached() if trace == "module" else nullcontext():
            self.failure = state.pipe._run(plan) or task.work.failure
        state.pipe._job._progress.at("verdict")
        self._read(traced=trace != "off" and self.failure is None)
        row = self._row(Flag.STOP_REQUESTED if stop_requested else Flag(0))
        self.verdict = Verdict(state.pipe._job, row, state.buckets.used, state.parameter_count)

    @property
    def own_error(self) -> Exception | None:
        """None too if this rank only stopped because another did."""
        error = self.failure.error if self.failure else None
        return None if isinstance(error, PeerAbortedError) else error

    def _make_module_probes(self) -> ModuleProbes:
        pipe = self._state.pipe
        workers, readout = pipe._placement.workers, self._readout
        return ModuleProbes(
            pipe.model,
            lambda: pipe._job._progress.position,
            lambda position, scalars: readout.add(workers[position.stage or 0].device, scalars),
        )

    def _read(self, *, traced: bool) -> None:
        state, readout = self._state, self._readout
        if last := state.pipe._placement.workers.get(self.last_stage):
            self.losses.defer(readout, last.device)
        buckets = state.buckets.buckets
        norms = [readout.add(bucket.worker.device, [bucket.norm()]) for bucket in buckets]
        checked = state.checked + state.buffers.now() if traced else []
        self.weights = WeightCheck(checked, readout, thorough=False)
        self._targets = self._fingerprint_targets() if traced else Readings([])
        readout.fetch()
        self._squares = [
            (b, n.values[0] * n.values[0]) for b, n in zip(buckets, norms, strict=True)
        ]
        suspects = self.weights.suspects()
        self.suspect_weights = [item for item in suspects if item.role != "buffer"]
        if traced:
            self.suspect_weights = state.without_masks(self.suspect_weights)
        self.suspect_buffers: list[Checked] = state.buffers.newly_suspect(
            [item for item in suspects if item.role == "buffer"]
        )

    def _fingerprint_targets(self) -> Readings:
        """The first stage's inputs must belong to the last stage's targets."""
        pipe, parts = self._state.pipe, self.task.work.microbatches
        device = pipe._placement.distinct_workers()[0].device
        targets = flatten(parts[0].target)[0] if parts and pipe._job.stages > 1 else []
        samples = [
            t.detach().flatten()[:_TARGET_SAMPLE] for t in targets if t.layout is torch.strided
        ]
        fingerprint = Fingerprinter()
        return self._readout.add(device, [fingerprint(device.upload(s)) for s in samples])

    def stage_norms(self) -> dict[int, float]:
        """Of the reduced gradients, still scaled."""
        squares: dict[int, float] = defaultdict(float)
        for bucket, square in self._squares:
            squares[bucket.stage] += square
        return {stage: math.sqrt(square) for stage, square in squares.items()}

    def _row(self, flags: Flag) -> Row:
        rank, work = self._state.pipe._job.rank, self.task.work
        if error := self.own_error:
            # A loader that has raised cannot be asked again: a generator would just be empty.
            can_retry = is_out_of_memory(error) and work.failure is None
            flags |= Flag.OUT_OF_MEMORY if can_retry else Flag.ERROR
        symptoms = {
            Flag.TRANSFER_CHANGED: self.probes.mismatches(),
            Flag.NONFINITE_LOSS: self.losses.nonfinite(),
            Flag.NONFINITE_GRADIENT: not all(math.isfinite(s) for _, s in self._squares),
            Flag.SUSPECT_WEIGHT: self.suspect_weights,
            Flag.SUSPECT_BUFFER: self.suspect_buffers,
        }
        return Row(
            self.task.step,
            flags | sum(flag for flag, present in symptoms.items() if present),
            len(work.microbatches),
            work.loss_id,
            work.weighted,
            max([Microbatches.max_shrink, *(batch.max_shrink for batch in work.given)]),
            sum(self._targets.values) % PRIME,
            self.weights.drift(rank),
            *self.losses.totals(),
            sum(square for bucket, square in self._squares if bucket.ranks[0] == rank),
        )

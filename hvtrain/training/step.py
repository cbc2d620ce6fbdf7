"""The training step. Every branch is taken on the status, so all ranks take it together."""

import logging
import math
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from hvtrain.devices.stopwatch import Work
from hvtrain.errors import InputError, TrainingFault, shared
from hvtrain.faults.judge import Judge
from hvtrain.faults.log import FaultLog
from hvtrain.faults.record import Record, take_seconds
from hvtrain.faults.status import Flag, Row, StepStatus
from hvtrain.faults.untraced import first_sighting
from hvtrain.optim.scaling import LossScaling
from hvtrain.pipeline.proof.prover import Prover
from hvtrain.report import locate
from hvtrain.training.attempt import Attempt
from hvtrain.training.batch import Batch, Loaded, cut_batch
from hvtrain.training.losses import Joined, LossFunction, Weighting, average
from hvtrain.training.model_state import ModelState
from hvtrain.training.proving import Proving
from hvtrain.training.recovery import Recovery
from hvtrain.training.whole_batch import across_replicas, as_loaded, as_one_group

log = logging.getLogger("hvtrain")

_EVALUATION_MODE = (
    "The program has put the whole model in evaluation mode, so it trains without dropout or "
    "gradient checkpointing. If that is not meant, call pipe.train()."
)
_NO_LABELS = (
    "{batches} had no target that counts, and so gave no update: all the labels are ignored, as "
    "-100 is. Check how the labels are masked, and whether truncation cuts the answers off."
)
_NO_USE_HERE = ("watch", "check_streams=True")  # what advice must not offer
_MOST_WITHOUT_LABELS = 20  # steps in a row


@dataclass(frozen=True)
class StepResult:
    """What a step did. It is the same on every rank.

    Attributes:
        step: How many steps are done, skipped ones included.
        loss: None while batches accumulate, and for a batch skipped for want of memory.
        grad_norm: Before clipping. None where `loss` is.
        loss_scale: The scale that the step used.
        skipped: Whether the weights were left as they were.
        metrics: The means of the other entries of a dict that `loss_fn` returned.
    """

    step: int
    loss: float | None
    grad_norm: float | None
    loss_scale: float
    skipped: bool
    metrics: dict[str, float] = field(default_factory=dict, hash=False)


class Measured(NamedTuple):
    """This rank's own figures for a step."""

    rate: float | None
    norms: dict[int, float]  # of each stage's gradient
    seconds: dict[Work, float]


@dataclass(frozen=True)
class StepOptions:
    loss_fn: LossFunction | None
    whole_batch: bool | Literal["all"]
    grad_norm: float | None
    seed: int | None  # None leaves it to the run's first launch
    trace: str


class Stepper:
    def __init__(
        self,
        state: ModelState,
        options: StepOptions,
        scaling: LossScaling,
        recovery: Recovery,
        faults: FaultLog,
        prover: Prover,
        default_seed: int,
    ) -> None:
        if options.seed is None:
            self.seed = default_seed
        else:
            self.seed = options.seed
        self._state = state
        self._options = options
        self._mesh = state.model.mesh
        self.scaling = scaling
        self._recovery = recovery
        self._faults = faults
        self._judge = Judge(
            faults,
            findings=options.trace != "off",
            parameters=state.parameter_count,
            in_lockstep=True,
        )
        weakref.finalize(self, self._judge.close)
        in_use = [*state.model.settings_in_use(), f"trace={options.trace!r}"]
        faults.ruled_out = [*in_use, *_NO_USE_HERE]
        self.steps_done = 0
        self.stop_requested = False
        self.was_loaded = False  # whether any rank's loader gave a batch for the latest step
        self.measured = Measured(None, {}, {})
        self._prover = prover
        self._proving = Proving(state.model, prover, options.loss_fn, faults)
        self._without_labels = 0  # steps in a row
        self._has_seen_data = False

    def step(self, loaded: Loaded, wants_stop: bool) -> StepResult | None:
        """Run, agree, and then retry, stop, skip or apply. None if no rank has data."""
        state = self._state
        recovery = self._recovery
        batch = self._cut(loaded)
        self._prepare(batch)
        while True:
            attempt = self._attempt(batch, wants_stop)
            record = attempt.run(self._options.trace)  # forward, backward and the allreduce
            status = self._judge.agree(record)  # one read from each device, and one allgather
            if not (
                recovery.shrinks(record)
                or self._is_disproved(attempt, record)
                or self._is_in_doubt(record)
            ):
                break
            del attempt, record  # an exception in them holds on to memory
            state.roll_back()
            batch = self._cut(loaded)
        self.stop_requested = Flag.STOP_REQUESTED in status.flags
        self.was_loaded = Flag.LOADED in status.flags

        if status.failed:  # some rank raised an exception
            state.roll_back()
            recovery.skip_or_raise(record)
            return self._count(
                StepResult(record.step, None, None, attempt.weighting.scale, skipped=True)
            )
        if not status.has_data:
            state.roll_back()
            return None

        result, factor = self._unscale(attempt, record)
        if report := self._judge.diagnose(record):
            state.roll_back()
            recovery.drop_or_raise(report, record)
        elif Flag.NONFINITE_GRADIENT in status.flags:
            state.roll_back()
            self._lower_scale(attempt, record)
        elif not (status.weighted or status.count):  # every target was ignored
            state.roll_back()
            self._note_missing_labels()
        else:
            self._without_labels = 0
            self._note_findings(record)
            self._mesh.progress.at("optimizer")
            state.update.apply(factor, status.was_used)
            self.scaling.scalers[status.loss_id].update(overflow=False)
            result = replace(result, skipped=False)
        return self._count(result)

    def verify(self, *, weights: bool = True) -> None:
        """Compare the buffers, and check the weights, which otherwise waits for the next step."""
        state = self._state
        state.require_optimizer()
        with state.model.race_checked():
            state.refresh()
            step = self.steps_done + 1
            record = Record(
                self._mesh,
                step,
                meeting="the last check of the weights",
                closing=True,
                shared_buffers=state.inventory.shared_buffers(),
                without_masks=state.inventory.without_masks,
                row=Row(step, Flag.CLOSING),
                seconds=take_seconds(self._mesh.progress),
            )
            if weights:
                record.weights = state.inventory.checked
            self._judge.agree(record)
            self._judge.conclude(record)

    def state_dict(self) -> dict[str, Any]:
        own = {"steps_done": self.steps_done, "seed": self.seed, "proof": self._prover.state_dict()}
        return own | self.scaling.state_dict() | self._recovery.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.steps_done = saved["steps_done"]
        if self._options.seed is None:
            self.seed = saved.get("seed", 0)  # the default of versions 1 and 2
        self.scaling.load_state_dict(saved)
        self._has_seen_data = False
        self._recovery.load_state_dict(saved)
        self._prover.load_state_dict(saved.get("proof", {}))

    def _cut(self, loaded: Loaded) -> Batch:
        # Under gpipe, a stage would hold all the batches at once. And a model whose examples
        # interact may keep state from each batch, which its backward pass needs as it was.
        drains = self._state.model.layout.schedule.name == "gpipe" or self._prover.in_one_piece
        return cut_batch(
            loaded,
            self._prover,
            self._recovery.shrink,
            keeps_padding=bool(self._options.whole_batch),
            drains=drains,
        )

    def _prepare(self, batch: Batch) -> None:
        """The first batch gives a guess at the count, and settles an unmodified model's split."""
        model = self._state.model
        scaling = self.scaling
        parts = batch.microbatches
        if not self._has_seen_data:  # which, unlike `is_settled`, is the same on every rank
            profile = None
            if parts and not model.is_settled:
                profile = model.profile(parts[0].inputs)
            rows = self._mesh.world.gather([sum(part.examples for part in parts), profile])
            if examples := sum(count for count, _ in rows) / self._mesh.own_replica.size:
                scaling.first_count = scaling.first_count or examples
                self._has_seen_data = True
                model.settle(next((profile for _, profile in rows if profile), None))
        self._state.refresh()
        self._state.inventory.remember()
        if not any(module.training for module in model.model.modules()):
            self._faults.warn_once(_EVALUATION_MODE)

    def _attempt(self, batch: Batch, wants_stop: bool) -> Attempt:
        options = self._options
        scaler = self.scaling.scalers[batch.loss_id]
        expected = self.scaling.expected_count(batch.loss_id)
        weighting = Weighting(
            options.loss_fn,
            self._groups(batch),
            self._state.model.model,
            scaler.scale,
            expected,
            self._mesh.replicas,
        )
        step = self.steps_done + 1
        flags = Flag(0)
        if wants_stop:
            flags |= Flag.STOP_REQUESTED
        if batch.rounds and scaler.dynamic and scaler.scale > 1:
            flags |= Flag.SCALE_CAN_FALL
        if self._proving.prepare(batch, step, self._recovery.shrink):
            flags |= Flag.PROOF_DUE
        return Attempt(self._state, batch, weighting, self.seed, step, flags)

    def _groups(self, batch: Batch) -> list[Joined] | None:
        """The micro-batches whose outputs are joined for the loss, if any are."""
        if self._options.whole_batch == "all" and self._mesh.replicas > 1:
            return across_replicas(batch, self._mesh.copies)
        if self._options.whole_batch and len(batch.microbatches) > 1:
            return as_one_group(batch)
        can_join = self._prover.joins_outputs and self._options.loss_fn is not None
        if can_join and any(cutting.is_cut for cutting in batch.cuttings):
            return as_loaded(batch)
        return None

    def _is_disproved(self, attempt: Attempt, record: Record) -> bool:
        """Whether to run again, since a proof has changed how the batch is cut or weighed."""
        try:
            return self._proving.changes_the_step(attempt, record)
        except (InputError, TrainingFault):
            self._state.roll_back()
            raise

    def _note_missing_labels(self) -> None:
        self._without_labels += 1
        if self._without_labels >= _MOST_WITHOUT_LABELS:
            batches = f"{self._without_labels} batches in a row"
            raise shared(InputError(_NO_LABELS.format(batches=batches)))
        self._faults.warn_once(_NO_LABELS.format(batches="A batch"))

    def _is_in_doubt(self, record: Record) -> bool:
        """Whether to run again after a spike, or after an overflow that a retry can cure."""
        status = record.status
        if status.flags & Flag.SYMPTOMS:
            return self._count_overflowed(status) or self._retries_at_lower_scale(status)
        return status.has_data and self._judge.doubts(record)

    def _note_findings(self, record: Record) -> None:
        try:
            self._judge.note_findings(record)
        except TrainingFault:  # the user has made one fatal
            self._state.roll_back()
            raise

    def _count_overflowed(self, status: StepStatus) -> bool:
        """Whether float16 overflowed for the guess at the count, and not for the loss scale."""
        only_overflow = status.flags & Flag.SYMPTOMS
        is_low = 2 * self.scaling.expected_count(status.loss_id) < status.count < math.inf
        if only_overflow != Flag.NONFINITE_GRADIENT or not is_low:
            return False
        if retries := self._state.model.precision.uses_float16:
            self.scaling.expect(status.loss_id, status.count)
        return retries

    def _retries_at_lower_scale(self, status: StepStatus) -> bool:
        """A program whose opt level has no loss scale expects no step to be skipped."""
        only_overflow = status.flags & Flag.SYMPTOMS == Flag.NONFINITE_GRADIENT
        can_fall = Flag.SCALE_CAN_FALL in status.flags
        if only_overflow and can_fall and self._state.model.precision.retries_overflow:
            self.scaling.scalers[status.loss_id].update(overflow=True)
            return True
        return False

    def _unscale(self, attempt: Attempt, record: Record) -> tuple[StepResult, float]:
        """The result if the step is skipped, and the factor that unscales and clips otherwise."""
        status = record.status
        scaling = self.scaling
        limit = self._options.grad_norm
        scale = scaling.scalers[status.loss_id].scale
        expected = scaling.expected_count(status.loss_id)
        scaling.expect(status.loss_id, status.count)
        divisor = 1.0
        if not status.weighted:
            divisor = status.count or math.inf
        factor = 1.0 / scale
        if not status.weighted:
            factor = expected / divisor / scale
        loss = status.loss / divisor
        norm = math.sqrt(status.squared_norm) * factor
        norms = {stage: norm * factor for stage, norm in attempt.stage_norms().items()}
        self._faults.history.record(record, loss, scale, norms, attempt.probes.ranges())
        clipping = 1.0
        if limit is not None:
            clipping = min(1.0, limit / (norm + 1e-6))  # as clip_grad_norm_
        self.measured = Measured(record.rate(), norms, record.seconds)
        result = StepResult(record.step, loss, norm, scale, True, self._metrics(attempt, record))
        return result, factor * clipping

    def _metrics(self, attempt: Attempt, record: Record) -> dict[str, float]:
        """A second allgather, but only in a step that has some."""
        if Flag.HAS_METRICS not in record.status.flags:
            return {}
        return average(p for own in self._mesh.world.gather(attempt.losses.metrics()) for p in own)

    def _lower_scale(self, attempt: Attempt, record: Record) -> None:
        scaler = self.scaling.scalers[record.status.loss_id]
        scaler.update(overflow=True)
        ranks, seen = first_sighting(self._mesh.world.gather(attempt.sighting()))
        if self._mesh.rank == 0:
            where = locate(record.step, ranks if len(ranks) == 1 else [], seen.get("stage"))
            log.info("%s: gradient overflow; skipped, loss scale now %g", where, scaler.scale)

    def _count(self, result: StepResult) -> StepResult:
        self.steps_done += 1
        return result

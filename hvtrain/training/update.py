"""One update. Every branch here is taken on the verdict, so all ranks take it together."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NoReturn

from hvtrain.amp.levels import OptLevel
from hvtrain.amp.scaler import LossScaler
from hvtrain.errors import TrainingFault
from hvtrain.pipeline.plan import Failure
from hvtrain.trace.readout import Readout
from hvtrain.trace.report import Report, locate
from hvtrain.trace.weight_checks import PRIME, WeightCheck
from hvtrain.training import diagnosis
from hvtrain.training.attempt import Attempt, Batch, Task, Work, prepare_work
from hvtrain.training.fault_log import FaultLog
from hvtrain.training.losses import LossFunction
from hvtrain.training.model_state import ModelState
from hvtrain.training.verdict import Flag, Verdict

log = logging.getLogger("hvtrain")

OUT_OF_MEMORY_SKIPS = 3  # in a row, after which the next is fatal
OVERFLOWS_BEFORE_REPLAY = 3
_SKIPPABLE = ("bad-input", "nonfinite-forward", "nonfinite-backward")


@dataclass(frozen=True)
class StepResult:
    """The same on every rank. `loss` and `grad_norm` are None if the batch was not run whole:
    while batches accumulate, and when one is skipped for want of memory."""

    step: int  # counts skipped steps too
    loss: float | None
    grad_norm: float | None  # before clipping
    loss_scale: float
    skipped: bool


@dataclass(frozen=True)
class Options:
    loss_fn: LossFunction
    level: OptLevel
    loss_scale: float | str
    grad_norm: float | None
    seed: int
    trace: str
    max_skips: int  # zero unless on_fault="skip"


class Updater:
    def __init__(self, state: ModelState, options: Options, faults: FaultLog) -> None:
        self._state, self._options, self._faults = state, options, faults
        self._job = state.pipe._job
        self.steps_done = 0
        self.stop_requested = False
        self.scalers: dict[int, LossScaler] = defaultdict(lambda: LossScaler(options.loss_scale))
        self._expected_counts: dict[int, float] = {}
        self._first_count: float | None = None
        self._overflows: dict[int, int] = defaultdict(int)  # in a row
        self._shrink = 1  # how many times less is in flight, since running out of memory
        self._out_of_memory_skips = 0
        self._dropped = 0

    def update(
        self, batches: list[Batch], failure: Failure | None, wants_stop: bool
    ) -> StepResult | None:
        """None, and no step, if no rank has data. `failure` is the loader's."""
        state, pieces = self._state, self._state.pipe.microbatches
        shrink = self._shrink
        work = Work([], failure=failure) if failure else prepare_work(batches, pieces, shrink)
        if self._first_count is None or not state.pipe._surveyed:
            self._meet_first_batch(work)
        state.refresh()
        state.buffers.save()
        attempt = self._try(work, wants_stop)
        shortage = None
        while attempt.verdict.flags & (Flag.OUT_OF_MEMORY | Flag.ERROR) == Flag.OUT_OF_MEMORY:
            if shrink >= max(row.max_shrink for row in attempt.verdict.rows):
                break
            shrink *= 2
            shortage = shortage or diagnosis.diagnose_failure(self._job, attempt)
            shortage["evidence"]["shrink"] = shrink
            del attempt  # its exception holds on to memory
            state.buffers.restore()
            attempt = self._try(prepare_work(batches, pieces, shrink), wants_stop)
        self.stop_requested = Flag.STOP_REQUESTED in attempt.verdict.flags
        if attempt.verdict.flags & (Flag.ERROR | Flag.OUT_OF_MEMORY):
            return self._give_up(attempt)
        if shortage is not None:
            self._shrink = shrink
            self._note_retry(shortage, attempt)
        if not attempt.verdict.with_data:
            state.clear_gradients()
            return None
        self._out_of_memory_skips = 0
        return self._decide(attempt)

    def verify(self) -> None:
        """The checks that would otherwise ride the next verdict."""
        self._state.refresh()
        readout = Readout()
        check = WeightCheck(self._state.checked, readout, thorough=True)
        readout.fetch()
        suspects = self._state.without_masks(check.suspects())
        rows = self._job.gather([bool(suspects), check.drift(self._job.rank)])
        report = None
        if any(suspect for suspect, _ in rows):
            report = diagnosis.diagnose_weights(self._job, self.steps_done, suspects)
        if report is None and sum(drift for _, drift in rows) % PRIME:
            report = diagnosis.diagnose_drift(self._job, self.steps_done + 1, check)
        if report is not None:
            raise TrainingFault(self._faults.file(report, []))

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "scalers": {str(key): s.state_dict() for key, s in self.scalers.items() if s.dynamic},
            "expected_counts": {str(key): count for key, count in self._expected_counts.items()},
            "first_count": self._first_count,
            "dropped": self._dropped,
            "shrink": [self._shrink, self._layout()],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.steps_done, self._dropped = saved["steps_done"], saved["dropped"]
        self._first_count = saved["first_count"]
        # The cut decides dropout's masks, so an exact resume needs it. Another layout starts anew.
        shrink, layout = saved.get("shrink", (1, None))
        self._shrink = shrink if layout == self._layout() else 1
        self._expected_counts = {int(key): n for key, n in saved["expected_counts"].items()}
        self.scalers.clear()
        if self._options.loss_scale == "dynamic":  # a fixed scale is the caller's choice
            for key, scaler in saved["scalers"].items():
                self.scalers[int(key)].load_state_dict(scaler)

    def _layout(self) -> list[Any]:
        pipe = self._state.pipe
        return [pipe.num_stages, pipe.microbatches, pipe.schedule, self._job.replicas]

    def _meet_first_batch(self, work: Work) -> None:
        pipe, parts = self._state.pipe, work.microbatches
        survey = pipe._survey(parts[0].inputs) if parts and not pipe._surveyed else None
        rows = self._job.gather([sum(part.examples for part in parts), survey])
        if examples := sum(count for count, _ in rows) / self._job.stages:
            self._first_count = self._first_count or examples
            pipe._settle(next((survey for _, survey in rows if survey), None))

    def _try(self, work: Work, wants_stop: bool) -> Attempt:
        options, scale = self._options, self.scalers[work.loss_id].scale
        task = Task(
            work, options.loss_fn, self.steps_done + 1, options.seed, scale, self._expected(work)
        )
        return Attempt(self._state, task, options.trace, wants_stop)

    def _expected(self, work: Work) -> float:
        return self._expected_counts.get(work.loss_id, self._first_count or 1.0)

    def _decide(self, attempt: Attempt) -> StepResult:
        state, verdict = self._state, attempt.verdict
        if report := diagnosis.diagnose_disagreement(self._job, verdict):
            self._raise(report, attempt)
        # A rank without data learns from the others which loss this was.
        shared = Work([], verdict.with_data[0].loss_id)
        scaler, expected = self.scalers[shared.loss_id], self._expected(shared)
        weighted = verdict.with_data[0].weighted
        if not weighted and 0 < verdict.count < math.inf:
            self._expected_counts[shared.loss_id] = verdict.count
        overflow = verdict.flags & ~Flag.STOP_REQUESTED == Flag.NONFINITE_GRADIENT
        if overflow and self._options.level.uses_float16 and verdict.count > 2 * expected:
            state.buffers.restore()  # the guess at the count overflowed, not the loss scale
            return self._retry(attempt)
        divisor = 1.0 if weighted else verdict.count or math.inf
        factor = (1.0 if weighted else expected / divisor) / scaler.scale
        norm = math.sqrt(verdict.squared_norm) * factor
        result = StepResult(attempt.task.step, verdict.loss / divisor, norm, scaler.scale, True)
        norms = {stage: norm * factor for stage, norm in attempt.stage_norms().items()}
        self._faults.history.record(result.step, result.loss, scaler.scale, norms, attempt.probes)
        if report := self._examine(attempt, shared.loss_id):
            return self._drop_or_raise(report, attempt, result)
        if Flag.NONFINITE_GRADIENT in verdict.flags:
            self._back_off(attempt, scaler)
            return self._skip(result)
        if divisor == math.inf:  # every target was ignored
            return self._skip(result)
        scaler.update(overflow=False)
        self._apply(factor * self._clipping(norm), verdict)
        return StepResult(result.step, result.loss, norm, result.loss_scale, False)

    def _retry(self, attempt: Attempt) -> StepResult:
        again = self._try(attempt.task.work, self.stop_requested)
        failed = again.verdict.flags & (Flag.ERROR | Flag.OUT_OF_MEMORY)
        return self._give_up(again) if failed else self._decide(again)

    def _examine(self, attempt: Attempt, loss_id: int) -> Report | None:
        """Causes before their effects: weights, then links, then the arithmetic."""
        job, flags, step = self._job, attempt.verdict.flags, attempt.task.step
        report = None
        if Flag.SUSPECT_WEIGHT in flags:
            report = diagnosis.diagnose_weights(job, step - 1, attempt.suspect_weights)
        if report is None and attempt.verdict.drifted:
            report = diagnosis.diagnose_drift(job, step, attempt.weights)
        if report is None and Flag.TRANSFER_CHANGED in flags:
            report = diagnosis.diagnose_transfer(self._state, attempt)
        overflow = Flag.NONFINITE_GRADIENT in flags
        self._overflows[loss_id] = self._overflows[loss_id] + 1 if overflow else 0
        scaler = self.scalers[loss_id]
        dynamic = scaler.dynamic and scaler.scale > 1
        persistent = not dynamic or self._overflows[loss_id] % OVERFLOWS_BEFORE_REPLAY == 0
        if report is None and (Flag.NONFINITE_LOSS in flags or (overflow and persistent)):
            self._overflows[loss_id] = 0
            report = diagnosis.diagnose_nonfinite(self._state, attempt, dynamic=dynamic)
        if report is None and Flag.SUSPECT_BUFFER in flags and not overflow:
            report = diagnosis.diagnose_weights(job, step, attempt.suspect_buffers)
        return report

    def _clipping(self, norm: float) -> float:
        limit = self._options.grad_norm
        return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))  # as clip_grad_norm_

    def _apply(self, factor: float, verdict: Verdict) -> None:
        self._job._progress.at("optimizer")
        self._state.set_gradients(factor, verdict)
        self._state.require_optimizer().step()
        self._state.masters.copy_to_model()
        self.steps_done += 1

    def _skip(self, result: StepResult) -> StepResult:
        self._state.buffers.restore()
        self._state.clear_gradients()
        self.steps_done += 1
        return result

    def _back_off(self, attempt: Attempt, scaler: LossScaler) -> None:
        ranks, seen = diagnosis.first_sighting(self._job, attempt)
        scaler.update(overflow=True)
        if self._job.rank == 0:
            where = locate(attempt.task.step, ranks if len(ranks) == 1 else [], seen.get("stage"))
            log.info("%s: gradient overflow; skipped, loss scale now %g", where, scaler.scale)

    def _drop_or_raise(self, report: Report, attempt: Attempt, result: StepResult) -> StepResult:
        limit = self._options.max_skips
        if report["kind"] not in _SKIPPABLE or not limit:
            self._raise(report, attempt)
        if self._dropped >= limit:
            report["message"] += f" {limit} batches have been dropped already, which is the limit."
            report["advice"] = "Fix the cause, or raise max_skips."
            self._raise(report, attempt)
        self._dropped += 1
        report["fatal"] = False
        report["advice"] = f"The batch was dropped ({self._dropped} of at most {limit})."
        self._file(report, attempt)
        return self._skip(result)

    def _give_up(self, attempt: Attempt) -> StepResult:
        self._state.buffers.restore()
        report = diagnosis.diagnose_failure(self._job, attempt)
        if Flag.ERROR in attempt.verdict.flags:
            self._raise(report, attempt)
        self._out_of_memory_skips += 1
        report["message"] += " The smallest micro-batches that are tried did not fit"
        if self._out_of_memory_skips > OUT_OF_MEMORY_SKIPS:
            report["message"] += f", as for the {OUT_OF_MEMORY_SKIPS} batches before."
            self._raise(report, attempt)
        report["message"] += ", so all ranks skipped the batch."
        report["fatal"] = False
        self._file(report, attempt)
        return self._skip(StepResult(attempt.task.step, None, None, attempt.task.scale, True))

    def _note_retry(self, report: Report, attempt: Attempt) -> None:
        shrink = report["evidence"]["shrink"]
        report["fatal"] = False
        report["message"] += f" All ranks tried again with 1/{shrink} as much in flight, which fit."
        pieces = max(row.microbatches for row in attempt.verdict.rows)
        report["advice"] = (
            f"Nothing: later steps keep this size. A run that cuts an update into {pieces} "
            "micro-batches from the start, under schedule='1f1b', is spared the failed try."
        )
        self._faults.file(report, [])

    def _file(self, report: Report, attempt: Attempt) -> Report:
        parts = attempt.task.work.microbatches
        context = {
            "stages": self._state.pipe.num_stages,
            "schedule": self._state.pipe.schedule,
            "microbatches": len(parts),
            "nonfinite_transfers": attempt.probes.nonfinite(),
            "nonfinite_losses": attempt.losses.nonfinite(),
        }
        return self._faults.file(report, parts, context)

    def _raise(self, report: Report, attempt: Attempt) -> NoReturn:
        self._state.buffers.restore()
        self._state.clear_gradients()
        raise TrainingFault(self._file(report, attempt)) from attempt.own_error

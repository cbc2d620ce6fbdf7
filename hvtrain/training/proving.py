"""The proof's place in a training step: after the pass, and before the update.

The step's status tells all ranks whether any has a batch to prove, so no step needs a collective
more for it. If the proof changes how the batch is cut or weighed, the step runs again.
"""

from collections.abc import Hashable
from functools import partial

from hvtrain.control.exceptions import RECOMPUTE_HINT
from hvtrain.errors import TrainingFault
from hvtrain.faults.log import FaultLog
from hvtrain.faults.record import Record
from hvtrain.faults.status import Flag, Row, StepStatus
from hvtrain.pipeline.cutting import Cutting
from hvtrain.pipeline.padding.plans import Plan
from hvtrain.pipeline.proof.objective import Objective
from hvtrain.pipeline.proof.padding import key_of
from hvtrain.pipeline.proof.prover import CannotCut, Prover
from hvtrain.pipeline.proof.trials import save
from hvtrain.pipeline.proof.verdicts import UNKNOWN, Case, Verdict
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.report import advise, make_report
from hvtrain.training.attempt import Attempt
from hvtrain.training.batch import Batch
from hvtrain.training.losses import LossFunction, term_of
from hvtrain.weights.saved import Saved

_NOT_FINITE = Flag.NONFINITE_LOSS | Flag.NONFINITE_GRADIENT
_OTHER_FAULTS = Flag.OUT_OF_MEMORY | Flag.TRANSFER_CHANGED | Flag.CLOSING


class Proving:
    def __init__(
        self, model: SplitModel, prover: Prover, loss_fn: LossFunction | None, faults: FaultLog
    ) -> None:
        self._model = model
        self.prover = prover
        self._faults = faults
        self._objective = Objective(partial(term_of, loss_fn, model.model), loss_fn)
        self._saved: Saved | None = None
        self._shrink = 1
        # A loss that adds up over full rows may not once they are padded.
        self._padded: set[str] = set()

    def prepare(self, batch: Batch, step: int, shrink: int) -> bool:
        """Whether this rank has something to prove in the try that is about to run."""
        self._shrink = shrink
        self._saved = None
        if self.prover.batching.prove:
            self._padded.update(*(cutting.uneven_padding for cutting in batch.cuttings))
        has_untried = any(choice.untried for choice in batch.choices)
        if has_untried or self.prover.due(batch.cuttings, step, self._note()):
            self._saved = save(self._model, batch.microbatches, self._objective)
        return self._saved is not None

    def changes_the_step(self, attempt: Attempt, record: Record) -> bool:
        """All ranks call this, once they have agreed on the status."""
        saved = self._saved
        self._saved = None
        status = record.status
        prover = self.prover
        if not prover.batching.prove or not _calls_for_proof(status):
            return False
        cuttings, case, note = self._to_prove(attempt, record)
        own = prover.examine(cuttings, self._objective, case, note)
        # Replicas must cut and weigh alike, so each acts on the findings of all.
        findings = [
            (kind, Verdict(*verdict))
            for found in self._model.mesh.world.gather(own)
            for kind, verdict in found
        ]
        if case.has_failed:  # the step's own report follows
            findings = [finding for finding in findings if finding[1].answer != UNKNOWN]
        try:
            has_changed = prover.decide(findings, must_cut=self._shrink > 1)
        except CannotCut as error:
            raise self._does_not_fit(record.step, str(error)) from None
        if not has_changed:
            plans = self._plans_to_try(attempt.batch, cuttings, record)
            has_changed = prover.loses_a_plan(plans, self._objective, has_failed=case.has_failed)
        if has_changed and saved is not None:
            saved.restore()
        if not has_changed and not case.has_failed:
            prover.accept(cuttings, record.step, note)
            prover.accept(cuttings, record.step, self._note())
        return has_changed

    def _note(self, *, has_uneven_terms: bool = False) -> Hashable:
        """What makes a batch new to the proof, beside its kind."""
        return self._shrink, len(self._padded), has_uneven_terms

    def _to_prove(self, attempt: Attempt, record: Record) -> tuple[list[Cutting], Case, Hashable]:
        """Judged by the status alone, so that the ranks of a replica agree."""
        mesh = self._model.mesh
        batch = attempt.batch
        status = record.status
        rows = [status.rows[rank] for rank in mesh.own_replica.ranks]
        if _have_read_different_batches(rows):
            return [], Case(), self._note()
        case = Case(
            loss_gets_all=attempt.weighting.groups is not None,
            has_failed=bool(status.flags & Flag.SYMPTOMS),
        )
        note = self._note()
        if case.has_failed:
            has_failed_here = any(row.flags & Flag.SYMPTOMS for row in rows)
            return [c for c in batch.cuttings if c.is_cut and has_failed_here], case, note
        due = self.prover.due(batch.cuttings, record.step, note)
        if any(row.flags & Flag.UNEVEN_TERMS for row in rows):
            # Only the last stage has seen the losses.
            found = mesh.own_replica.gather(attempt.losses.least_alike(batch.cuttings))
            number, *suspects = next(filter(None, found))
            uneven = batch.cuttings[number : number + 1]
            if due in ([], uneven):
                note = self._note(has_uneven_terms=True)
                due = self.prover.due(uneven, record.step, note)
                case = case._replace(suspects=(suspects[0], suspects[1]))
        return due, case, note

    def _plans_to_try(self, batch: Batch, due: list[Cutting], record: Record) -> list[Plan]:
        """Those for leaving padding out that are new, and those in use that are due again."""
        rows = [record.status.rows[rank] for rank in self._model.mesh.own_replica.ranks]
        has_failed_here = any(row.flags & Flag.SYMPTOMS for row in rows)
        if _have_read_different_batches(rows):
            return []
        plans: dict[str, Plan] = {}
        for cutting, used, untried in batch.choices:
            wanted = []
            if used is not None and (has_failed_here or cutting in due):
                wanted.append(used)
            if not record.status.flags & Flag.SYMPTOMS:
                wanted += untried
            for plan in wanted:
                plans.setdefault(key_of(plan), plan)
        return list(plans.values())

    def _does_not_fit(self, step: int, problem: str) -> TrainingFault:
        report = make_report(
            "out-of-memory",
            f"the batch fits only in smaller micro-batches. {problem}",
            advise(
                "Use a smaller batch or more stages.",
                RECOMPUTE_HINT,
                "To have batch norm or a router's balance loss taken for each micro-batch, choose "
                "a number with microbatches=.",
                ruled_out=self._faults.ruled_out,
            ),
            step=step,
            ranks=range(self._model.mesh.size),
        )
        return TrainingFault(self._faults.file(report, []))


def _have_read_different_batches(rows: list[Row]) -> bool:
    return len({(row.microbatches, row.targets) for row in rows}) > 1


def _calls_for_proof(status: StepStatus) -> bool:
    """A step that has a fault of its own is left to its diagnosis, and the proof stays due.

    But the cut itself may be why a model raises, or why a mean of nothing is NaN.
    """
    flags = status.flags
    if flags & _OTHER_FAULTS or len({row.step for row in status.rows}) > 1:
        return False
    if flags & Flag.ERROR:
        return True
    if flags & _NOT_FINITE:
        return Flag.NONFINITE_LOSS in flags and Flag.UNEVEN_TERMS in flags
    return bool(flags & (Flag.PROOF_DUE | Flag.UNEVEN_TERMS))

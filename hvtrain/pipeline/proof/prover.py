"""When to prove, what the proofs have decided so far, and how a batch is therefore cut."""

import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from hvtrain.errors import InputError, shared
from hvtrain.internals import NormWithStatistics
from hvtrain.pipeline.cutting import Cutting
from hvtrain.pipeline.defaults import count_microbatches
from hvtrain.pipeline.packed import markers_of
from hvtrain.pipeline.padding.plans import Plan
from hvtrain.pipeline.proof import padding, verdicts
from hvtrain.pipeline.proof.lending import modules_of
from hvtrain.pipeline.proof.marks import state_of
from hvtrain.pipeline.proof.objective import Objective
from hvtrain.pipeline.proof.trials import Trials
from hvtrain.pipeline.proof.verdicts import Case, Verdict, judge
from hvtrain.pipeline.split_model import SplitModel

log = logging.getLogger("hvtrain")

NOT_A_COUNT = (
    "loss_fn returned a pair, which means (sum, count), but the second is no count: the loss "
    "would be divided by it. To log it, return {'loss': loss, 'accuracy': accuracy}. If it is a "
    "sum of weights, return {'loss': total, 'count': weights}."
)
_WRONG_MODEL = (
    "The split model does not compute what the whole one does: {reason}. Split it elsewhere, or "
    "keep all its stages in one rank under schedule='1f1b'."
)
_WRONG_LAYERS = (
    "The split model does not compute what the whole one does: {reason}. Each layer must depend "
    "only on the output of the one before, and pipeline_layers() must list all that forward() does."
)
_WRONG_SLICES = (
    "The model, divided among tensor ranks, does not compute what the whole one does: {reason}. "
    "Ask it for nothing that is made of single heads, as output_attentions=True does, or use more "
    "stages in place of tensor_parallel."
)
_NO_CUT = "The micro-batches do not add up to the batch: {reason}."
_WAYS_ROUND = (
    " Pass microbatches=1, or leave it out. If the micro-batches are meant to be taken each on its "
    "own, cut them yourself with hvtrain.Microbatches."
)
_UNPROVED_CUT = "hvtrain could not prove that the micro-batches add up to the batch: {reason}."
_ONE_MICROBATCH = (
    " So each batch now runs as one micro-batch: the stages take turns, which is up to {workers} "
    "times slower, and they hold the whole batch's activations."
)
_EACH_ON_ITS_OWN = (
    " To have batch norm or a router's balance loss taken for each micro-batch, choose a number "
    "with microbatches=."
)
_IF_YOU_KNOW = " If you know that they add up, pass prove=False to the Pipeline."
_OTHER_BATCHES = (
    "The ranks of one replica must be given the same batch, but {batches}. Divide the data by "
    "job.replica, not by rank."
)
_JOINED_LOSS = (
    "loss_fn does not add up over micro-batches: {reason}. So it now gets each batch's joined "
    "outputs, which is exact and costs a second forward pass. If it is a sum, or a mean over some "
    "of the tokens, return (sum, count) to save that pass."
)

_SECOND_ROUND = 4  # by then a few updates have moved the weights that start at zero

Finding = tuple[str, Verdict]  # with the kind of batch


@dataclass
class Batching:
    """The Pipeline's arguments that bear on the proof."""

    microbatches: int
    is_chosen: bool  # whether that number is the user's
    prove: bool
    most_tokens: float  # in a micro-batch, if that number is not the user's


class CannotCut(InputError):
    """A batch that has to be cut gives another result in pieces."""


class Prover:
    """One serves a training run, the evaluations of a Trainer, or the calls of a Pipeline."""

    def __init__(self, model: SplitModel, batching: Batching) -> None:
        self._model = model
        self.batching = batching
        self._markers = markers_of(model.model)
        self._norms = [m for m in model.model.modules() if isinstance(m, NormWithStatistics)]
        self._exceptions: dict[str, list[str]] = {}
        self.in_one_piece = False
        self.joins_outputs = False
        self._padding = padding.PaddingAnswers(model.model)
        self._proved: set[Any] = set()
        self._next_round = 0
        self._said: set[str] = set()
        self._first_states = {}
        if model.mesh.own_replica.size > 1 and batching.prove:
            self._first_states = {module: state_of(module) for module in modules_of(model)}

    def cut(self, inputs: Any, target: Any, shrink: int = 1) -> Cutting:
        pieces = self._pieces(inputs) * shrink
        return Cutting(inputs, target, pieces, self._markers, self._exceptions)

    def without_padding(self, cutting: Cutting, shrink: int) -> padding.Choice:
        """For a loss that is taken of each micro-batch on its own."""
        if not self.batching.prove or self.joins_outputs:
            return padding.Choice(cutting)
        return self._padding.choose(cutting, self._pieces(cutting.inputs) * shrink)

    def due(self, cuttings: Sequence[Cutting], count: int, note: Any = None) -> list[Cutting]:
        """The first of each new kind; failing that, the very first once `count` has doubled.

        A `note` is whatever else makes a batch of a known kind new.
        """
        if not self.batching.prove:
            return []
        is_split = self._model.is_split
        provable = [c for c in cuttings if c.is_cut or c.way or (is_split and c.parts)]
        kinds = {self._key(cutting, note): cutting for cutting in reversed(provable)}
        new = [cutting for key, cutting in kinds.items() if key not in self._proved]
        if not new and count >= self._next_round:
            return provable[:1]
        return new

    def examine(
        self, cuttings: Sequence[Cutting], objective: Objective | None, case: Case, note: Any = None
    ) -> list[Finding]:
        """All ranks of a replica call this. It decides nothing yet."""
        mesh = self._model.mesh
        findings = []
        row = mesh.own_replica
        position = mesh.progress.position
        # Every rank takes part in every trial, so all must have the same ones in mind.
        sizes = row.gather([[cutting.kind, len(cutting.parts)] for cutting in cuttings])
        if any(own != sizes[0] for own in sizes):
            answer = verdicts.UNKNOWN
            if any(cutting.is_cut for cutting in cuttings) and not case.has_failed:
                answer = verdicts.UNPROVED_CUT
            return [("", Verdict(answer, "the ranks of a replica have different kinds of batch"))]
        batching = self.batching
        for cutting in cuttings:
            mesh.progress.at("proof")
            case = case._replace(
                is_new=self._key(cutting, note) not in self._proved,
                is_chosen=batching.is_chosen and batching.microbatches > 1,
            )
            verdict = self._on_prover(
                cutting, objective, partial(judge, cutting=cutting, case=case)
            )
            findings.append((cutting.kind, Verdict(*verdict)))
        mesh.progress.at(*position)
        return findings

    def loses_a_plan(
        self, plans: Sequence[Plan], objective: Objective, *, has_failed: bool
    ) -> bool:
        """All ranks call this, to try their plans. Returns whether a trusted one is wrong."""
        mesh = self._model.mesh
        position = mesh.progress.position
        findings = []
        wanted = mesh.own_replica.gather([[padding.key_of(plan), plan.groups] for plan in plans])
        if any(own != wanted[0] for own in wanted):  # each rank has masked the batch its own way
            findings = padding.no_to_every_plan()
            plans = []
        for plan in plans:
            mesh.progress.at("proof")
            question = partial(padding.ask, plan=plan, has_failed=has_failed)
            if answer := self._on_prover(plan.cutting, objective, question):
                findings.append((padding.key_of(plan), answer))
        mesh.progress.at(*position)
        # A checkpoint keeps one set of answers, so every replica takes those of all.
        found = [pair for own in mesh.world.gather(findings) for pair in own]
        return self._padding.note([(key, padding.Answer(*answer)) for key, answer in found])

    def decide(self, findings: Sequence[Finding], *, must_cut: bool = False) -> bool:
        """Whether the batch is to be cut or weighed anew. Raises if nothing makes it right."""
        before = self.state_dict()
        for kind, verdict in findings:
            if verdict.answer == verdicts.UNKNOWN:
                self._say(f"hvtrain could not prove that the split is right: {verdict.reason}.")
            elif verdict.answer == verdicts.WRONG_MODEL:
                is_sequence = self._model.placement.partition.layers is not None
                text = _WRONG_LAYERS if is_sequence else _WRONG_MODEL
                if self._model.slices.cuts:
                    text = _WRONG_SLICES
                raise shared(InputError(text.format(reason=verdict.reason)))
            elif verdict.answer == verdicts.NO_COUNT:
                raise shared(InputError(NOT_A_COUNT))
            elif verdict.answer == verdicts.OTHER_CUT:
                self._exceptions.setdefault(kind, list(verdict.entries))
            elif verdict.answer == verdicts.JOINED_LOSS:
                self.joins_outputs = True
                self._say(_JOINED_LOSS.format(reason=verdict.reason), once_for=verdict.answer)
            elif verdict.answer == verdicts.NO_CUT:
                problem = _NO_CUT.format(reason=verdict.reason)
                self._stop_cutting(problem, must_cut, advice=_EACH_ON_ITS_OWN)
            elif verdict.answer == verdicts.UNPROVED_CUT:
                problem = _UNPROVED_CUT.format(reason=verdict.reason) + _IF_YOU_KNOW
                self._stop_cutting(problem, must_cut)
        return self.state_dict() != before

    def accept(self, cuttings: Sequence[Cutting], count: int, note: Any = None) -> None:
        """Note that these are proved."""
        self._proved |= {self._key(cutting, note) for cutting in cuttings}
        if count >= self._next_round:
            self._next_round = max(_SECOND_ROUND, 1 << count.bit_length())

    def proved_cut(self, inputs: Any, target: Any, count: int) -> Cutting:
        """For a pass without a loss. The ranks of a replica call this with the same batch."""
        while True:
            cutting, is_due = self._cut_alike(inputs, target, count)
            if not is_due:
                return cutting
            if not self.decide(self.examine([cutting], None, Case())):
                self.accept([cutting], count)
                return cutting

    def state_dict(self) -> dict[str, Any]:
        return {
            "exceptions": dict(self._exceptions),
            "in_one_piece": self.in_one_piece,
            "joins_outputs": self.joins_outputs,
            "padding": self._padding.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Nothing counts as proved afterwards, since the layout or the program may be another."""
        self._exceptions = dict(saved.get("exceptions", {}))
        self.in_one_piece = saved.get("in_one_piece", False)
        self.joins_outputs = saved.get("joins_outputs", False)
        self._padding.load_state_dict(saved.get("padding", {}))
        self._proved = set()
        self._next_round = 0

    def _pieces(self, inputs: Any) -> int:
        batching = self.batching
        if batching.is_chosen:
            return batching.microbatches
        if self.in_one_piece:
            return 1
        ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
        tokens = 0
        if batching.prove and isinstance(ids, Tensor):  # only a proof makes a finer cut safe
            tokens = ids.numel()
        return count_microbatches(tokens, batching.microbatches, batching.most_tokens)

    def _on_prover(
        self, cutting: Cutting, objective: Objective | None, question: Callable[[Trials], Any]
    ) -> Any:
        """The answer, as JSON, on every rank of the replica. The others serve meanwhile."""
        trials = Trials(self._model, cutting, objective, self._first_states)
        answer = None
        if trials.lending.is_prover:
            answer = question(trials)
            trials.lending.ask_all(None)
        else:
            trials.serve()
        # Only the prover has an answer, and all must act on it alike.
        return next(filter(None, self._model.mesh.own_replica.gather(answer)), None)

    def _cut_alike(self, inputs: Any, target: Any, count: int) -> tuple[Cutting, bool]:
        """With whether any rank of the replica finds a proof due. It raises on all or on none."""
        refusal = None
        is_due = False
        try:
            cutting = self.cut(inputs, target)
            batch = f"{len(cutting.parts)} micro-batches of {cutting.kind or 'no tensor'}"
            is_due = bool(self.due([cutting], count))
        except InputError as error:
            refusal = error
            batch = f"one that is refused ({error})"
        # A rank that began a proof alone would wait for ever for those that went on to the pass.
        row = self._model.mesh.own_replica
        own = bytes([is_due]) + zlib.crc32(batch.encode()).to_bytes(4)
        rows = row.gather_bytes(own, "the cut of a batch", agreed=True)
        if len({found[1:] for found in rows}) > 1:
            batches = zip(row.ranks, row.gather(batch), strict=True)
            listed = "; ".join(f"rank {rank} has {text}" for rank, text in batches)
            raise shared(InputError(_OTHER_BATCHES.format(batches=listed)))
        if refusal is not None:
            raise refusal
        return cutting, any(found[0] for found in rows)

    def _stop_cutting(self, problem: str, must_cut: bool, advice: str = "") -> None:
        if must_cut:
            raise shared(CannotCut(problem))
        if self.batching.is_chosen:
            raise shared(InputError(problem + _WAYS_ROUND))
        self.in_one_piece = True
        cost = _ONE_MICROBATCH.format(workers=self._model.layout.worker_count)
        self._say(problem + cost + advice, once_for=verdicts.NO_CUT)

    def _key(self, cutting: Cutting, note: Any) -> Any:
        modes = self._model.model.training, *(norm.training for norm in self._norms)
        way = (
            self.batching.microbatches,
            self.batching.is_chosen,
            self.in_one_piece,
            self.joins_outputs,
        )
        # The model takes another path for documents in one row. Trimmed rows are only shorter.
        is_flat = cutting.way not in (None, "trimmed")
        return cutting.kind, cutting.has_exceptions, is_flat, modes, way, note

    def _say(self, message: str, once_for: str = verdicts.UNKNOWN) -> None:
        if once_for not in self._said and self._model.mesh.rank == 0:
            log.warning("%s", message)
        self._said.add(once_for)

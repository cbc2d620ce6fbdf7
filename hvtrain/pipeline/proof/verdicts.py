"""Asks the questions about one batch, and finds what makes its result right."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

from hvtrain.pipeline.cutting import Cutting, Span
from hvtrain.pipeline.proof.questions import BatchQuestions, ModelQuestion, PipedQuestions
from hvtrain.pipeline.proof.results import Failed, Run
from hvtrain.pipeline.proof.steady import CannotRun, Conditions, NeedsOtherRanks, NoMemory
from hvtrain.pipeline.proof.trials import Trials

# While a whole batch's largest activation is under this many bytes, all of it is compared.
_SMALL_BYTES = 2**22
_MOST_CUTS_TRIED = 10


class Case(NamedTuple):
    """What the caller knows of a batch."""

    is_new: bool = True  # whether it is the first of its kind
    is_chosen: bool = False  # whether the user has asked for several micro-batches
    loss_gets_all: bool = False  # whether the loss function is given the joined outputs
    has_failed: bool = False  # whether its step has met an exception or a NaN
    suspects: tuple[int, int] | None = None  # two micro-batches that the loss weighs out of step


class Verdict(NamedTuple):
    """`answer` is "right", "unknown", or what is wrong, as the names below have it."""

    answer: str
    reason: str = ""
    entries: tuple[str, ...] = ()  # for `OTHER_CUT`


RIGHT = "right"
UNKNOWN = "unknown"
WRONG_MODEL = "the model is cut wrongly"
OTHER_CUT = "some entries of the batch are to be treated the other way"
JOINED_LOSS = "the loss needs the joined outputs"
NO_CUT = "the batch cannot be cut"
UNPROVED_CUT = "the batch could not be shown to add up"
NO_COUNT = "the loss function's count is none"


def judge(trials: Trials, cutting: Cutting, case: Case) -> Verdict:
    """On the prover, while the other ranks of its replica serve."""
    try:
        return _Judge(trials, cutting, case).verdict()
    except (CannotRun, Failed) as problem:
        return Verdict(UNKNOWN, str(problem))
    except Exception as error:  # outputs can be anything, and the other ranks wait for a verdict
        if trials.is_fatal(error):
            raise
        return Verdict(UNKNOWN, f"its outputs could not be compared ({error})")


class _Judge:
    def __init__(self, trials: Trials, cutting: Cutting, case: Case) -> None:
        self._trials = trials
        self._cutting = cutting
        self._case = case
        ends = 0, len(cutting.parts) - 1
        if shares := next(iter(cutting.uneven_padding.values()), None):
            ends = shares.index(min(shares)), shares.index(max(shares))
        self._ends = sorted(set(case.suspects or ends))
        # A second micro-batch shows state that leaks from the first. Repeats save its cost.
        self._indices = self._ends if case.is_new else self._ends[-1:]
        self._parts = [cutting.parts[index] for index in self._indices]
        self._conditions = Conditions()
        self._suspicion: Verdict | None = None  # from a trial that cannot convict

    def verdict(self) -> Verdict:
        trials = self._trials
        reference = None
        obstacle = None
        verdict = Verdict(RIGHT)
        try:
            reference = self._reference()
        except CannotRun as error:
            obstacle = error
        if self._cutting.is_cut and obstacle is not None:
            verdict = self._by_the_pipeline(obstacle)
        elif self._cutting.is_cut:
            verdict = self._about_the_batch(reference)
        if verdict.answer not in (RIGHT, UNKNOWN) or self._case.has_failed:
            return verdict
        if not trials.model.is_split:
            return verdict
        if obstacle is not None:
            raise obstacle
        if reference and reference.changed_batch and trials.model.mesh.own_replica.size > 1:
            raise CannotRun("each rank has only its own part of an object in the inputs")
        reason = ModelQuestion(trials, self._indices, self._parts, self._conditions).ask(reference)
        if reason:
            return Verdict(WRONG_MODEL, reason)
        return verdict

    def _reference(self) -> Run | None:
        """The model's own `forward` on a micro-batch or two. It settles how to avoid randomness."""
        for as_in_evaluation in (False, True):
            self._conditions = Conditions(as_in_evaluation=as_in_evaluation)
            try:
                run = self._trials.whole(self._parts, self._conditions, by_layers=False)
                if not run.model_drew:
                    return run
            except Failed:
                if not self._layers_draw():
                    return None
        raise CannotRun("the model draws random numbers that cannot be held still")

    def _layers_draw(self) -> bool:
        """A sequence of layers need have no `forward`."""
        try:
            return self._trials.whole(self._parts, self._conditions).model_drew
        except Failed:
            return False

    def _about_the_batch(self, reference: Run | None) -> Verdict:
        try:
            return self._by_the_whole_model(reference)
        except Exception as obstacle:
            if self._trials.is_fatal(obstacle):
                raise
            return self._by_the_pipeline(obstacle)

    def _by_the_whole_model(self, reference: Run | None) -> Verdict:
        """A sample that is cheaper than the real micro-batches may acquit, but not convict."""
        failure = Failed()
        for spans, is_real in self._samples(reference):
            try:
                questions = self._questions(self._cutting, spans)
                verdict = self._answer(questions)
            except Failed as error:
                failure = error
                continue
            if verdict.answer == NO_CUT and is_real:
                return self._other_cut(spans) or self._explained(verdict, questions)
            if verdict.answer == RIGHT or is_real:
                return verdict
            self._suspicion = verdict
        raise failure

    def _by_the_pipeline(self, obstacle: Exception) -> Verdict:
        """Where the uncut forward has given no answer about the batch."""
        if self._case.has_failed:
            return Verdict(UNKNOWN, str(obstacle))
        if self._suspicion is not None and self._suspicion.answer == JOINED_LOSS:
            return self._suspicion  # which is exact even if it is needless
        if isinstance(obstacle, NeedsOtherRanks):
            return Verdict(UNPROVED_CUT, str(obstacle))
        for spans, _ in self._small_samples():
            try:
                verdict = self._answer(
                    PipedQuestions(
                        self._trials, self._cutting, spans, is_chosen=self._case.is_chosen
                    )
                )
            except Exception as error:
                if self._trials.is_fatal(error):
                    raise
                # If two examples do not fit at once, the batch cannot be left whole either.
                if isinstance(error, NoMemory) and self._suspicion is None:
                    return Verdict(UNKNOWN, str(error))
                continue
            if verdict.answer in (RIGHT, NO_COUNT):
                return verdict
            self._suspicion = verdict
        if self._suspicion is not None and self._suspicion.reason:
            return Verdict(UNPROVED_CUT, f"{obstacle}, and in a trial {self._suspicion.reason}")
        return Verdict(UNPROVED_CUT, str(obstacle))

    def _samples(self, reference: Run | None) -> Iterator[tuple[list[Span], bool]]:
        spans = self._cutting.spans
        case = self._case
        is_small = reference is not None and reference.largest * len(spans) <= _SMALL_BYTES
        if not (case.has_failed or (is_small and case.is_new)):
            yield from self._small_samples()
        yield spans, True

    def _small_samples(self) -> Iterator[tuple[list[Span], bool]]:
        """Each with whether its pieces are real micro-batches."""
        ends = [self._cutting.spans[index] for index in self._ends]
        (start, first_end), (last_start, end) = ends
        half = min(first_end - start, end - last_start) // 2
        if half and not self._case.suspects:  # together, they need the memory of one micro-batch
            yield [(start, start + half), (end - half, end)], False
        yield ends, True

    def _questions(self, cutting: Cutting, spans: list[Span]) -> BatchQuestions:
        """In float32, unless the model insists on a type of its own."""
        case = self._case
        pieces = [cutting.take([span]) for span in spans]

        def asked(conditions: Conditions) -> BatchQuestions:
            # One who has chosen micro-batches has chosen that state moves on with each.
            afresh = case.is_chosen or case.has_failed
            joined = cutting.take(spans)
            questions = BatchQuestions(
                self._trials, joined, pieces, conditions, from_the_start=afresh
            )
            if questions.whole.model_drew:
                raise CannotRun("the model draws random numbers that cannot be held still")
            return questions

        conditions = replace(self._conditions, batch_statistics=not case.is_chosen)
        try:
            return asked(replace(conditions, in_float32=True))
        except Failed:
            return asked(conditions)

    def _answer(self, questions: BatchQuestions) -> Verdict:
        case = self._case
        objective = self._trials.objective
        if reason := questions.is_batch_cut_rightly():
            return Verdict(NO_CUT, reason)
        if objective is None:
            return Verdict(RIGHT)
        if case.loss_gets_all:
            reason = questions.can_loss_take_joined_outputs()
        elif questions.count_is_a_mean():
            return Verdict(NO_COUNT)
        else:
            reason = questions.does_loss_add_up()
            can_join = objective.loss_fn is not None
            if reason and can_join and not questions.can_loss_take_joined_outputs():
                return Verdict(JOINED_LOSS, reason)
            if reason and questions.whole.loss_drew:
                raise CannotRun("the loss draws random numbers that cannot be held still")
        # A router's balance loss may be taken for each micro-batch, if the user has chosen them.
        if not reason or (case.is_chosen and questions.has_router()):
            return Verdict(RIGHT)
        return Verdict(NO_CUT, reason)

    def _other_cut(self, spans: list[Span]) -> Verdict | None:
        """Perhaps an entry that all examples share is as long as the batch by chance."""
        cutting = self._cutting
        if cutting.has_exceptions:
            return None
        doubtful = cutting.in_doubt[::-1]  # the first is the likeliest to hold the examples
        sets = (names for size in (1, 2, 3) for names in combinations(doubtful, size))
        for names in islice(sets, _MOST_CUTS_TRIED):
            other = cutting.excepting(names)
            if any(name.startswith("inputs") for name in other.bounds):
                try:
                    if self._answer(self._questions(other, spans)).answer in (RIGHT, JOINED_LOSS):
                        return Verdict(OTHER_CUT, entries=names)
                except Failed:
                    continue
        return None

    def _explained(self, verdict: Verdict, questions: BatchQuestions) -> Verdict:
        if questions.whole.changed_batch:
            return verdict
        if not questions.is_batch_cut_rightly():
            cause = "as when it compares examples, or its terms are means over different things"
            return verdict._replace(reason=f"{verdict.reason}, {cause}")
        names = ", ".join(self._cutting.bounds)
        reason = f"{verdict.reason}. Cut along dimension 0 were {names}"
        if module := questions.first_module_apart():
            reason += f". The first module whose output differs is '{module}'"
        return verdict._replace(reason=reason)

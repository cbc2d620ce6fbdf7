"""A fourth question: does the loss stay as it is without the padding?

Until the answer is yes, a batch keeps its padding. So a no costs only time, and needs no message.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvtrain.pipeline.cutting import Cutting
from hvtrain.pipeline.padding.plans import OutputAxes, Plan, plans_for, sizes_of
from hvtrain.pipeline.proof.compare import distance
from hvtrain.pipeline.proof.results import Failed, Result, Run
from hvtrain.pipeline.proof.steady import Conditions
from hvtrain.pipeline.proof.trials import Trials

_EVERY_PLAN = "all"


class Answer(NamedTuple):
    """For one description of a plan. It is JSON, so that ranks and checkpoints can hold it."""

    reach: int  # the longest row that it is proved for; 0 if it is wrong
    outputs: OutputAxes


NO = Answer(0, {})


class Choice(NamedTuple):
    """What was chosen for one batch."""

    cutting: Cutting
    used: Plan | None = None
    untried: Sequence[Plan] = ()


class PaddingAnswers:
    """What the proofs of one training run have found."""

    def __init__(self, model: nn.Module) -> None:
        self._sizes = sizes_of(model)
        self._answers: dict[str, Answer] = {}

    def choose(self, cutting: Cutting, pieces: int) -> Choice:
        """The cheapest plan that is proved."""
        if _EVERY_PLAN in self._answers:
            return Choice(cutting)
        untried: list[Plan] = []
        for plan in plans_for(cutting, pieces, self._sizes):
            answer = self._answers.get(key_of(plan))
            if answer is not None and plan.reach <= answer.reach:
                return Choice(plan.apply(answer.outputs), plan, untried)
            if answer is None or answer.reach:
                untried.append(plan)
        return Choice(cutting, None, untried)

    def note(self, findings: Sequence[tuple[str, Answer]]) -> bool:
        """Those of all replicas. Returns whether a plan that was trusted no longer is."""
        has_lost = False
        for key, answer in findings:
            earlier = self._answers.get(key)
            if not answer.reach:
                has_lost |= key == _EVERY_PLAN or (earlier is not None and earlier.reach > 0)
                self._answers[key] = NO
            elif earlier is None or 0 < earlier.reach < answer.reach:
                self._answers[key] = answer
        return has_lost

    def state_dict(self) -> dict[str, Any]:
        return {key: list(answer) for key, answer in self._answers.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._answers = {key: Answer(*answer) for key, answer in saved.items()}


def key_of(plan: Plan) -> str:
    return f"{plan.description}; {plan.cutting.kind}"


def no_to_every_plan() -> list[tuple[str, Answer]]:
    return [(_EVERY_PLAN, NO)]


def ask(trials: Trials, plan: Plan, *, has_failed: bool) -> Answer | None:
    """On the prover. None if the step has failed, and the padded examples fail too."""
    padded = None
    try:
        trial = plan.trial()
        padded, conditions = _steady_run(trials, trial.padded)
        outputs = _output_axes(plan, padded.results[0])
        shortened = trials.whole(trial.shortened(outputs), conditions, with_loss=True)
        if _agree(padded.results, shortened.results, padded.tolerance):
            # Limits of a model's own, such as where it rescales positions, are powers of two.
            return Answer(1 << (plan.reach - 1).bit_length(), outputs)
    except Exception as error:  # a model may do anything with inputs that it was not made for
        if trials.is_fatal(error):
            raise
    if has_failed and padded is None:
        return None
    return NO


def _steady_run(trials: Trials, parts: list[Any]) -> tuple[Run, Conditions]:
    """In float32 and in training mode, unless the model insists otherwise."""
    for in_float32, as_in_evaluation in product((True, False), (False, True)):
        conditions = Conditions(in_float32=in_float32, as_in_evaluation=as_in_evaluation)
        try:
            run = trials.whole(parts, conditions, with_loss=True)
        except Failed:
            continue
        has_loss = all(result.total is not None for result in run.results)
        if has_loss and not (run.model_drew or run.loss_drew or run.changed_batch):
            return run, conditions
    raise Failed("the padded examples give no steady loss")


def _output_axes(plan: Plan, padded: Result) -> OutputAxes:
    return {
        name: number
        for name, sample in padded.outputs.items()
        for number, axis in enumerate(plan.axes)
        if sample.shape[:2] == (padded.examples, axis.width)
    }


def _agree(padded: list[Result], shortened: list[Result], tolerance: float) -> bool:
    """A loss alone would not do: a new model's is much the same whatever it computes."""
    for field in ("total", "count"):
        ours, theirs = (sum(getattr(r, field) for r in results) for results in (padded, shortened))
        if not math.isclose(ours, theirs, rel_tol=tolerance):
            return False
    expected = _what_counts(padded)
    found = _what_counts(shortened)
    if expected.keys() != found.keys() or not expected:
        return False
    return all(distance(expected[name], found[name]) <= tolerance for name in expected)


def _what_counts(results: list[Result]) -> dict[str, Tensor]:
    """The rows of the last layers' results on which the loss depends, and their gradients.

    Padding has no such rows, so these line up however the tokens are laid out.
    """
    rows: dict[str, list[Tensor]] = {}
    for result in results:
        for name, (values, gradient) in result.gradients.items():
            if name in result.outputs:
                continue
            slopes = torch.atleast_2d(gradient.values).flatten(0, -2)
            counts = (slopes != 0).any(1)
            if counts.any():
                own = torch.atleast_2d(values.values).flatten(0, -2)
                rows.setdefault(name, []).append(own[counts])
                rows.setdefault(f"the gradient for {name}", []).append(slopes[counts])
    return {name: torch.cat(parts) for name, parts in rows.items()}

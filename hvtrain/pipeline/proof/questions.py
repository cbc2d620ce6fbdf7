"""The three questions. Each compares runs of `trials.py`, and answers None for a yes.

- Is the model cut rightly? The pipeline against the whole forward, on the same micro-batches.
- Is the batch cut rightly? The whole forward on some examples, against it on their pieces.
- Does the loss add up? Its value and its gradient for the outputs, joined and in pieces.

A difference above the tolerance is no answer yet. It must remain when no router's tie can flip,
and must be well above what noise of the size of a rounding error does to the same result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hvtrain.errors import InputError
from hvtrain.pipeline.batches import Microbatch
from hvtrain.pipeline.cutting import Cutting, Span
from hvtrain.pipeline.outputs import concatenate
from hvtrain.pipeline.proof.choices import joined_picks
from hvtrain.pipeline.proof.compare import Sample, distance, side_by_side
from hvtrain.pipeline.proof.marks import first_apart, first_apart_in_pieces, state_of
from hvtrain.pipeline.proof.results import Failed, Result, Run, Split
from hvtrain.pipeline.proof.steady import CannotRun, Conditions
from hvtrain.pipeline.proof.trials import Trials
from hvtrain.tree import Structure, flatten, plain_values, tensor_names, unflatten

Distances = dict[str, float]  # by the name of what is compared

_JITTER = 0.1  # of the tolerance
_ABOVE_NOISE = 4
_LOSS = "the loss"
_NUMBERS = "a plain number in the output"


class Difference(NamedTuple):
    what: str
    size: float  # relative

    def __str__(self) -> str:
        if self.size == math.inf:
            return f"{self.what} has another shape, or is not finite in the same places"
        if self.size >= 0.1:
            return f"{self.what} differs by {self.size:.0%}"
        return f"{self.what} differs by {100 * self.size:.2g}%"


class ModelQuestion:
    """`parts` are the micro-batches with these `indices`, and `whole` the uncut run on them."""

    def __init__(
        self, trials: Trials, indices: list[int], parts: list[Microbatch], conditions: Conditions
    ) -> None:
        self._trials = trials
        self._indices = indices
        self._parts = parts
        self._conditions = conditions
        self._by_layers = False

    def ask(self, whole: Run | None) -> str | None:
        """What differs. `whole` is the run of the model's `forward`, if it has one that works."""
        split = self._trials.split(self._indices, self._conditions).run.results
        is_sequence = self._trials.model.placement.partition.layers is not None
        if whole is None or (is_sequence and _shapes(whole.results) != _shapes(split)):
            # Its `pipeline_layers()` are not meant to be the whole of its `forward`.
            self._by_layers = True
            whole = self._whole(self._conditions)
        difference = self._difference(whole, split)
        if difference is None:
            return None
        try:
            marked = self._trials.split(self._indices, self._conditions, marked=True)
            if self._borrow_what_differs(marked):
                whole = self._whole(self._conditions)
                difference = self._difference(whole, split)
            return difference and f"{difference}{self._where(marked, whole.tolerance)}"
        except (CannotRun, Failed, LookupError):  # a difference stands until it is explained
            return str(difference)

    def _difference(self, whole: Run, split: list[Result]) -> Difference | None:
        def untied() -> Distances:
            pinned = replace(self._conditions, pinned=True)
            other = self._trials.split(self._indices, pinned).run.results
            return _between(self._whole(pinned).results, other)

        def noise() -> Distances:
            jittered = replace(self._conditions, jitter=_JITTER * whole.tolerance)
            return _between(whole.results, self._whole(jittered).results)

        return _confirmed(_between(whole.results, split), whole, untied, noise)

    def _whole(self, conditions: Conditions, *, marked: bool = False) -> Run:
        return self._trials.whole(self._parts, conditions, by_layers=self._by_layers, marked=marked)

    def _borrow_what_differs(self, split: Split) -> bool:
        """Other ranks may have augmented their inputs otherwise, and only a module's own rank sees
        it count its calls. The uncut forward must begin from the same. Returns whether any did."""
        trials = self._trials
        differs = not split.has_same_inputs
        if differs:
            self._parts = trials.borrow_inputs(self._indices)
        for rank, states in zip(trials.lending.row.ranks, split.states, strict=True):
            for name, theirs in states.items():
                ours = state_of(trials.named[name])
                for key in theirs:
                    if ours.get(key) != theirs[key]:
                        trials.borrow_attribute(rank, name, key)
                        differs = True
        return differs

    def _where(self, split: Split, tolerance: float) -> str:
        whole = self._whole(self._conditions, marked=True)
        found = first_apart(whole.marks, split.marks, tolerance)
        if found is None or not found[0]:
            return ", though no module's does before the end of forward()"
        return f". The first module whose output differs is '{found[0]}', on stage {found[1]}"


class BatchQuestions:
    """Those about `joined`, some examples of a batch, and the `pieces` that they are cut into.

    With `from_the_start`, each piece finds the model's state as the joined examples do.
    Making one raises `Failed` if the model cannot take the joined examples.
    """

    def __init__(
        self,
        trials: Trials,
        joined: Microbatch,
        pieces: list[Microbatch],
        conditions: Conditions,
        *,
        from_the_start: bool,
    ) -> None:
        self._trials = trials
        self._joined = joined
        self._pieces = pieces
        self._conditions = conditions
        self._from_the_start = from_the_start
        self._with_loss = trials.objective is not None
        self.whole = self._run([joined], conditions)

    @cached_property
    def in_pieces(self) -> Run:
        if not self._from_the_start:
            return self._run(self._pieces, self._conditions)
        runs = [self._run([piece], self._conditions) for piece in self._pieces]
        return replace(runs[0], results=[result for run in runs for result in run.results])

    def is_batch_cut_rightly(self) -> str | None:
        if self.whole.changed_batch:
            return "the model changes an object in its inputs, which all micro-batches would share"
        try:
            _ = self.in_pieces
        except Failed as failure:
            return f"the model takes the examples together, but fails on a piece with {failure}"
        try:
            # In training, the loss is the judge of outputs that have no row for each example.
            difference = self._ask(_rows if self._with_loss else _joined_outputs)
        except InputError:
            return "the micro-batches' outputs cannot be joined"
        return difference and str(difference)

    def does_loss_add_up(self) -> str | None:
        if error := self.whole.results[0].loss_error:
            raise Failed(error)
        for result in self.in_pieces.results:
            if result.loss_error:
                return f"the loss takes the examples together, but on a piece: {result.loss_error}"
        difference = self._ask(_losses)
        return difference and str(difference)

    def can_loss_take_joined_outputs(self) -> str | None:
        """Whether the loss of the pieces' joined outputs is that of the batch."""
        [whole] = self.whole.results
        if whole.bypasses_outputs:
            return "the loss reads more of the model than its output"

        def used_outputs(whole: Result, pieces: Sequence[Result]) -> Distances:
            found = _joined_outputs(whole, pieces)
            return {name: size for name, size in found.items() if name in whole.gradients}

        try:
            difference = self._ask(used_outputs)
        except InputError:
            return "the micro-batches' outputs cannot be joined"
        return difference and str(difference)

    def has_router(self) -> bool:
        """Whether the model picks among something other than the batch's own examples."""
        return bool(self.whole.picked_among & self.in_pieces.picked_among)

    def count_is_a_mean(self) -> bool:
        """Whether the second of a pair from the loss function is no count, but an accuracy."""
        [whole] = self.whole.results
        pieces = self.in_pieces.results
        if not whole.is_pair or not whole.count:
            return False
        mean = sum((piece.count or 0) * piece.examples for piece in pieces) / whole.examples
        total = sum(piece.count or 0 for piece in pieces)
        return math.isclose(whole.count, mean, rel_tol=1e-3) and total > 1.5 * whole.count

    def first_module_apart(self) -> str | None:
        try:
            whole = self._trials.whole([self._joined], self._conditions, marked=True)
            pieces = self._trials.whole(self._pieces, self._conditions, marked=True)
        except Failed:
            return None
        last = len(self._pieces) - 1
        return first_apart_in_pieces(whole.marks, pieces.marks, last, 10 * whole.tolerance)

    def _ask(self, compare: Callable[[Result, Sequence[Result]], Distances]) -> Difference | None:
        pieces = self.in_pieces.results
        return _confirmed(
            compare(self.whole.results[0], pieces),
            self.whole,
            untied=lambda: compare(self._guided.results[0], pieces),
            noise=lambda: _between(self.whole.results, self._jittered.results),
        )

    @cached_property
    def _guided(self) -> Run:
        guide = joined_picks([piece.picks for piece in self.in_pieces.results])
        return self._run([self._joined], self._conditions, guide)

    @cached_property
    def _jittered(self) -> Run:
        conditions = replace(self._conditions, jitter=_JITTER * self.whole.tolerance)
        return self._run([self._joined], conditions, self.whole.results[0].picks)

    def _run(
        self, parts: list[Microbatch], conditions: Conditions, guide: Sequence[Tensor | None] = ()
    ) -> Run:
        return self._trials.whole(parts, conditions, with_loss=self._with_loss, guide=guide)


class PipedQuestions(BatchQuestions):
    """The same, put to the pipeline, for a model whose `forward` the prover cannot run uncut.

    It cannot compute in float32 or break ties alike, so only a yes counts.
    """

    def __init__(
        self, trials: Trials, cutting: Cutting, spans: list[Span], *, is_chosen: bool
    ) -> None:
        joined = cutting.take(spans)
        pieces = [cutting.take([span]) for span in spans]
        self._spans = {id(piece): [span] for piece, span in zip(pieces, spans, strict=True)}
        self._spans[id(joined)] = spans
        conditions = Conditions(batch_statistics=not is_chosen, in_pipeline=True)
        super().__init__(trials, joined, pieces, conditions, from_the_start=is_chosen)

    def _run(
        self, parts: list[Microbatch], conditions: Conditions, guide: Sequence[Tensor | None] = ()
    ) -> Run:
        return self._trials.piped([self._spans[id(part)] for part in parts], conditions)


def _confirmed(
    distances: Distances,
    reference: Run,
    untied: Callable[[], Distances],
    noise: Callable[[], Distances],
) -> Difference | None:
    """`untied` measures again, with ties broken alike. `noise` measures what rounding can do."""
    tolerance = reference.tolerance
    found = {name: size for name, size in distances.items() if size > tolerance}
    if found and reference.has_tied:
        again = untied()
        found = {name: size for name, size in found.items() if again.get(name, 0) > tolerance}
    if any(size < math.inf for size in found.values()):
        floor = noise()
        found = {n: size for n, size in found.items() if size > _ABOVE_NOISE * floor.get(n, 0)}
    return next((Difference(name, size) for name, size in found.items()), None)


def _shapes(results: Sequence[Result]) -> list[dict[str, tuple[int, ...]]]:
    return [{name: sample.shape for name, sample in result.outputs.items()} for result in results]


def _between(first: Sequence[Result], second: Sequence[Result]) -> Distances:
    """Of two runs on the same micro-batches."""
    found: Distances = {}
    for one, other in zip(first, second, strict=True):
        ours = _values(one)
        theirs = _values(other)
        for name in ours | theirs:
            size = math.inf
            if name in ours and name in theirs:
                size = distance(ours[name], theirs[name])
            found[name] = max(size, found.get(name, 0.0))
    return found


def _values(result: Result) -> dict[str, Tensor]:
    values = {name: sample.values for name, sample in result.outputs.items()}
    values[_NUMBERS] = _numbers(result.structure)
    for name, (_, gradient) in result.gradients.items():
        values[_gradient_for(name)] = gradient.values
    if result.total is not None:
        values[_LOSS] = _mean([result])
    return values


def _joined_outputs(whole: Result, pieces: Sequence[Result]) -> Distances:
    """The whole's outputs against those that the caller would be given."""
    trees = [unflatten([s.values for s in p.outputs.values()], p.structure) for p in pieces]
    counts = [piece.labels for piece in pieces]
    tensors, structure = flatten(concatenate(trees, [p.examples for p in pieces], counts))
    joined = dict(zip(tensor_names(structure, "output"), tensors, strict=True))
    found = {
        name: distance(sample.values, joined[name]) if name in joined else math.inf
        for name, sample in whole.outputs.items()
    }
    return found | {_NUMBERS: distance(_numbers(whole.structure), _numbers(structure))}


def _numbers(structure: Structure) -> Tensor:
    numbers = [value for _, value in plain_values(structure) if isinstance(value, int | float)]
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def _rows(whole: Result, pieces: Sequence[Result]) -> Distances:
    """Of the outputs that grow with the batch. Their order is the loss's affair."""
    found = {}
    for name, sample in whole.outputs.items():
        joined = _stacked([piece.outputs.get(name) for piece in pieces], sample)
        if joined is not None:
            found[name] = distance(sample.values, joined)
            if found[name] and _is_reordered(sample.values, joined, found[name]):
                del found[name]
    return found


def _is_reordered(whole: Tensor, joined: Tensor, apart: float) -> bool:
    if not whole.is_floating_point() or apart < 1e-3:
        return False
    return distance(whole.flatten().sort().values, joined.flatten().sort().values) < 1e-5 * apart


def _losses(whole: Result, pieces: Sequence[Result]) -> Distances:
    """The value, and the gradient for everything that is laid out alike in both."""
    found = {_LOSS: distance(_mean([whole]), _mean(pieces))}
    count = sum(piece.count or 0 for piece in pieces)
    for name, (values, gradient) in whole.gradients.items():
        if not (count and whole.count and all(name in piece.gradients for piece in pieces)):
            continue
        joined = _stacked([piece.gradients[name][0] for piece in pieces], values)
        if joined is not None and distance(values.values, joined) < 1e-2:
            summed = _stacked([piece.gradients[name][1] for piece in pieces], gradient)
            assert summed is not None
            found[_gradient_for(name)] = distance(gradient.values / whole.count, summed / count)
    return found


def _stacked(pieces: Sequence[Sample | None], whole: Sample) -> Tensor | None:
    present = [piece for piece in pieces if piece is not None]
    if len(present) < len(pieces):
        return None
    return side_by_side(present, whole)


def _mean(results: Sequence[Result]) -> Tensor:
    total = sum(result.total or 0.0 for result in results)
    count = sum(result.count or 0.0 for result in results)
    return torch.tensor(total / count if count else 0.0, dtype=torch.float64, device="cpu")


def _gradient_for(name: str) -> str:
    return f"the loss's gradient for {name}"

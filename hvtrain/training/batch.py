"""This replica's share of a step, cut into micro-batches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from hvtrain.comm.progress import Position
from hvtrain.control.exceptions import Failure
from hvtrain.errors import InputError
from hvtrain.pipeline.batches import Microbatch, Recuttable
from hvtrain.pipeline.cutting import Cutting
from hvtrain.pipeline.label_counts import labels_of
from hvtrain.pipeline.proof.padding import Choice
from hvtrain.pipeline.proof.prover import Prover
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.trace.checksum import deferred_checksum, plain_checksum
from hvtrain.trace.readout import Readout

Loaded = list[tuple[Any, Any]] | Failure  # a step's (inputs, target) pairs, or why there are none


class Batch(NamedTuple):
    rounds: list[list[Microbatch]]
    loss_id: int = 0
    failure: Failure | None = None  # from loading or cutting it; the peers must still be told
    given: Sequence[Recuttable] = ()  # the parts that know their examples
    choices: Sequence[Choice] = ()  # one for each pair that was loaded

    @property
    def cuttings(self) -> list[Cutting]:
        return [choice.cutting for choice in self.choices]

    @property
    def microbatches(self) -> list[Microbatch]:
        return [microbatch for part in self.rounds for microbatch in part]


def cut_batch(
    loaded: Loaded, prover: Prover, shrink: int, *, keeps_padding: bool, drains: bool
) -> Batch:
    """With `shrink`, that many times less is in flight at once.

    With `drains`, each loaded batch leaves the pipeline before the next one enters it.
    """
    if isinstance(loaded, Failure):
        return Batch([], failure=loaded)
    try:
        rounds = []
        choices = []
        for inputs, target in loaded:
            if isinstance(inputs, Recuttable):
                finer = inputs.finer(shrink)
            else:
                finer = inputs
            choice = Choice(prover.cut(finer, target, shrink))
            if not keeps_padding and choice.cutting.parts:
                choice = prover.without_padding(choice.cutting, shrink)
            choices.append(choice)
            parts = choice.cutting.parts
            size = max(1, len(parts) // shrink)
            rounds += [parts[start : start + size] for start in range(0, len(parts), size)]
        if rounds and shrink == 1 and not drains:
            rounds = [[part for parts in rounds for part in parts]]
        loss_ids = {getattr(inputs, "loss_id", 0) for inputs, _ in loaded} or {0}
        if len(loss_ids) > 1 or len({p.weight is None for parts in rounds for p in parts}) > 1:
            raise InputError(
                "The batches of one update must share a loss_id, and all or none have weights."
            )
        given = [inputs for inputs, _ in loaded if isinstance(inputs, Recuttable)]
        return Batch(rounds, loss_ids.pop(), given=given, choices=choices)
    except InputError as error:
        return Batch([], failure=Failure(error, Position("input")))


def checksum_across_stages(
    cuttings: Iterable[Cutting], model: SplitModel, readout: Readout
) -> Callable[[], int]:
    """Of what later stages take from their own rank's batch, and join to the first stage's.

    The tensors among the inputs are left out, as each rank may augment them in its own way.
    """
    pairs = []
    for cutting in cuttings:
        if cutting.is_given:
            pairs += cutting.inputs.pairs
        else:
            pairs.append((cutting.inputs, cutting.target))
    parts: list[Any] = []
    for inputs, target in pairs:
        parts.append(labels_of(inputs) if target is None else target)
        if model.placement.partition.layers is None:  # every stage calls `forward`
            parts.append(plain_checksum(inputs))
    return deferred_checksum(parts, model.layout.distinct_workers()[0].device, readout)

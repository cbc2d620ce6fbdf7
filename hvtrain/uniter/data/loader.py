"""The updates of a training run, as an endless stream that can be resumed exactly."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice, tee
from typing import Any, NamedTuple, TypeVar

from hvtrain.errors import InputError
from hvtrain.pipeline.batches import MAX_SHRINK, Microbatches, Recuttable
from hvtrain.uniter.data.batch import Example, Microbatch
from hvtrain.uniter.data.prefetch import Assembler, Order, as_tensors
from hvtrain.uniter.data.sampler import Cut
from hvtrain.uniter.data.source import Draw, Objective, Source

_STATE_VERSION = 1

Batches = list[list[Example]]
T = TypeVar("T")


class UpdateShape(NamedTuple):
    batches: int
    weight: float  # of each batch's loss
    joined: bool  # whether micro-batches may span batches
    cut: Cut  # of all the batches if so, and otherwise of each

    @property
    def microbatches(self) -> int:
        """Unless memory calls for more."""
        if self.joined:
            return self.cut.pieces
        return self.cut.pieces * self.batches

    def groups(self, batches: Sequence[T]) -> list[Sequence[T]]:
        if self.joined:
            return [batches]
        return [[batch] for batch in batches]

    def pack(self, objective: Objective, batches: Batches) -> list[Microbatch]:
        packed = (objective.pack(group, self.cut) for group in self.groups(batches))
        return [as_tensors(microbatch) for group in packed for microbatch in group]


class UpdateLoader:
    """Each item is one update, from one of the assembler's first `sources` sources.

    The stream is a function of the seed and the replica, so its whole state is a count. That
    keeps a resume exact under prefetching, and valid on another number of replicas.
    """

    resumes_under_any_layout = True

    def __init__(
        self, assembler: Assembler, sources: int, seed: int, replica: int, shape: UpdateShape
    ) -> None:
        self.assembler = assembler
        self.shape = shape
        self.sources: Sequence[Source] = assembler.sources[:sources]
        # For a task that trains on a choice among candidates, which come an example a micro-batch.
        self.select: Callable[[list[Microbatch]], Batches] | None = None
        self._seed = seed
        self._replica = replica
        self._updates = 0
        self._draws = random.Random(seed)  # the same on every replica, so they train one source
        self._drawn: list[int] = []
        self.examples_served = 0

    def state_dict(self) -> dict[str, int]:
        return {"version": _STATE_VERSION, "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise InputError("This checkpoint's data position is from another version of hvtrain.")
        self._updates = state["updates"]

    def source_of(self, update: int) -> int:
        """The source of update number `update`, counted from 0."""
        shares = [source.share for source in self.sources]
        if (lacking := update + 1 - len(self._drawn)) > 0:
            self._drawn += self._draws.choices(range(len(shares)), shares, k=lacking)
        return self._drawn[update]

    def epoch(self, source: int, epoch: int) -> list[Draw]:
        own = self.sources[source]
        if draws := own.epoch([self._seed, self._replica, source, epoch]):
            return draws
        examples = sum(len(part.corpus.ids) for part in own.examples.parts)
        raise InputError(
            f"An epoch of {own.examples} is empty: replica {self._replica} has {examples} "
            "examples within max_txt_len, and the last batch is always dropped. Lower "
            "train_batch_size, raise max_txt_len, or use fewer replicas."
        )

    def __iter__(self) -> Iterator["Update"]:
        updates, ahead = tee(self._orders(self._updates))
        most = 1  # the orders of one update
        if self.select or not self.shape.joined:
            most = self.shape.batches
        ready = self.assembler.stream((order for orders in ahead for order in orders), most)
        for orders in updates:
            microbatches = [part for parts in islice(ready, len(orders)) for part in parts]
            self.examples_served += sum(len(part.target["ids"]) for part in microbatches)
            update = self._update(orders, microbatches)
            self._updates += 1
            yield update

    def _update(self, orders: list[Order], microbatches: list[Microbatch]) -> "Update":
        source, _, cut = orders[0]
        if self.select:
            return Update(self, source, self.select(microbatches).copy)
        draws = [draw for order in orders for draw in order.draws]
        examples = partial(_load, self.sources[source], draws)
        if cut != self.shape.cut:  # they were assembled before the cut became finer
            return Update(self, source, examples)
        return Update(self, source, examples, microbatches)

    def _orders(self, first_update: int) -> Iterator[list[Order]]:
        streams = [self._endless(source) for source in range(len(self.sources))]
        for update in count():
            source = self.source_of(update)
            shape = self.shape
            draws = list(islice(streams[source], shape.batches))
            if update < first_update:  # drawn all the same, so that the streams get to their places
                continue
            if self.select:
                yield [Order(source, [draw], Cut(len(draw.keys))) for draw in draws]
            else:
                yield [Order(source, group, shape.cut) for group in shape.groups(draws)]

    def _endless(self, source: int) -> Iterator[Draw]:
        for epoch in count():
            yield from self.epoch(source, epoch)


class Update(Recuttable):
    """Micro-batches that can go back to their examples, to cut them finer or to name a bad one."""

    def __init__(
        self,
        loader: UpdateLoader,
        source: int,
        examples: Callable[[], Batches],
        microbatches: list[Microbatch] | None = None,
    ) -> None:
        shape = loader.shape
        microbatches = microbatches or shape.pack(loader.sources[source].objective, examples())
        for microbatch in microbatches:
            del microbatch.target["ids"]  # every walk over the target would visit each
            microbatch.target["source"] = source
        super().__init__(microbatches, [shape.weight] * len(microbatches), source)
        self._loader = loader
        self._examples = examples
        self._cut = shape.cut
        self.max_shrink = MAX_SHRINK
        if shape.joined:
            self.max_shrink *= shape.batches

    def finer(self, shrink: int) -> Microbatches:
        # From now on the workers cut so, which spares this process doing it again.
        self._loader.shape = self._loader.shape._replace(cut=self._cut._replace(shrink=shrink))
        if shrink == self._cut.shrink:
            return self
        return Update(self._loader, self.loss_id, self._examples)

    def describe_nonfinite(self) -> list[str]:
        found = (example.describe_nonfinite() for batch in self._examples() for example in batch)
        return list(dict.fromkeys(filter(None, found)))


def _load(source: Source, draws: Sequence[Draw]) -> Batches:
    return [source.load(draw) for draw in draws]

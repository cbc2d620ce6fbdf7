"""The updates of a training run, as an endless stream that can be resumed exactly."""

import random
from collections.abc import Callable, Iterator, Mapping
from itertools import count, islice
from typing import Any

import numpy as np

import hvtrain
from hvtrain.errors import InputError
from hvtrain.uniter.data.batch import Microbatch
from hvtrain.uniter.data.prefetch import Assembler, Batch, Order

_STATE_VERSION = 1


class UpdateLoader:
    """Each item is one update: `batches` batches of one source, their losses times `weight`.

    The stream is a function of the seed and the replica, so its whole state is a count. That
    keeps a resume exact under prefetching, and valid on another number of replicas.
    """

    def __init__(
        self, assembler: Assembler, seed: int, replica: int, batches: int, weight: float = 1.0
    ) -> None:
        self.assembler = assembler
        self.batches = batches
        self.weight = weight
        # Lets a task swap an update's micro-batches for others, one for one.
        self.select: Callable[[list[Microbatch]], list[Microbatch]] = lambda given: given
        self._seed, self._replica = seed, replica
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
        shares = [source.share for source in self.assembler.sources]
        if (lacking := update + 1 - len(self._drawn)) > 0:
            self._drawn += self._draws.choices(range(len(shares)), shares, k=lacking)
        return self._drawn[update]

    def epoch(self, source: int, epoch: int) -> list[Order]:
        seed = [self._seed, self._replica, source, epoch]
        own = self.assembler.sources[source]
        batches = own.epoch(np.random.default_rng(seed))
        if not batches:
            examples = sum(len(part.corpus.ids) for part in own.examples.parts)
            raise InputError(
                f"An epoch of {own.examples} is empty: replica {self._replica} has {examples} "
                "examples within max_txt_len, and the last batch is always dropped. Lower "
                "train_batch_size, raise max_txt_len, or use fewer replicas."
            )
        return [Order(source, keys, [*seed, n]) for n, keys in enumerate(batches, start=1)]

    def __iter__(self) -> Iterator["hvtrain.Microbatches"]:
        ready = self.assembler.batches(self._orders(self._updates), ahead=self.batches)
        while True:
            update = self._join(list(islice(ready, self.batches)))
            self._updates += 1
            yield update

    def _orders(self, first_update: int) -> Iterator[Order]:
        streams = [self._endless(source) for source in range(len(self.assembler.sources))]
        for update in count():
            orders = list(islice(streams[self.source_of(update)], self.batches))
            if update >= first_update:
                yield from orders

    def _endless(self, source: int) -> Iterator[Order]:
        for epoch in count():
            yield from self.epoch(source, epoch)

    def _join(self, batches: list[Batch]) -> "hvtrain.Microbatches":
        source = batches[0].source
        is_sum = self.assembler.sources[source].objective.loss_is_a_sum
        microbatches, weights = [], []
        for batch in batches:
            units = sum(microbatch.units for microbatch in batch.microbatches)
            for microbatch in batch.microbatches:
                self.examples_served += len(microbatch.target.pop("ids"))
                microbatches.append(microbatch)
                weights.append(self.weight * (1 if is_sum else microbatch.units / units))
        pairs = [(m.inputs, m.target | {"source": source}) for m in self.select(microbatches)]
        return hvtrain.Microbatches(pairs, weights, loss_id=source)

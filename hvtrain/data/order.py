"""The order of an epoch's examples. Every rank works out the same one, with no communication."""

import random
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from hvtrain.randomness import Seeds, with_own_randomness

SHUFFLE_BUFFER = 1000  # examples of a stream


def is_stream(dataset: Any) -> bool:
    can_index = hasattr(dataset, "__getitem__") and isinstance(dataset, Sized)
    return isinstance(dataset, IterableDataset) or not can_index


def tell_epoch(source: Any, epoch: int) -> None:
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)


class Order:
    """Its keys are indices, or the examples themselves if the data set is a stream."""

    def __init__(self, dataset: Any, sampler: Iterable[Any] | None, shuffle: bool) -> None:
        self._dataset = dataset
        self._sampler = sampler
        self._shuffle = shuffle

    def length(self) -> int | None:
        source = self._dataset if self._sampler is None else self._sampler
        return len(source) if isinstance(source, Sized) else None

    def groups(self, seed: int, epoch: int, sizes: Iterable[int]) -> Iterator[list[Any]]:
        """The epoch's keys, so many at a time, until there are none."""
        return with_own_randomness(self._groups(seed, epoch, sizes), Seeds.derived(seed, epoch, 0))

    def _groups(self, seed: int, epoch: int, sizes: Iterable[int]) -> Iterator[list[Any]]:
        tell_epoch(self._dataset, epoch)
        tell_epoch(self._sampler, epoch)
        keys = self._keys(seed, epoch)
        for size in sizes:
            group = list(islice(keys, size))
            if not group:
                return
            yield group

    def _keys(self, seed: int, epoch: int) -> Iterator[Any]:
        if self._sampler is not None:
            return iter(self._sampler)
        if is_stream(self._dataset):
            if self._shuffle:
                return _shuffled(self._dataset, random.Random(f"{seed} {epoch}"))
            return iter(self._dataset)
        if self._shuffle:
            return map(int, np.random.default_rng([seed, epoch]).permutation(len(self._dataset)))
        return iter(range(len(self._dataset)))


def _shuffled(stream: Iterable[Any], draws: random.Random) -> Iterator[Any]:
    examples = iter(stream)
    buffer = list(islice(examples, SHUFFLE_BUFFER))
    for example in examples:
        slot = draws.randrange(len(buffer))
        yield buffer[slot]
        buffer[slot] = example
    draws.shuffle(buffer)
    yield from buffer

"""Rules that cut an epoch into batches, and batches into micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from hvtrain.errors import InputError

BUCKET_SIZE = 8192
GROUP_SIZE = 8


class Batching(Protocol):
    """Returns each batch as positions into `lengths`."""

    def __call__(self, lengths: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]: ...


@dataclass(frozen=True)
class TokenBuckets:
    """The original's sampler: the longest example of a bucket sets the size of all its batches."""

    budget: int
    key: str  # the setting that `budget` came from
    drop_last: bool = False

    def __call__(self, lengths: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        shuffled = rng.permutation(len(lengths))
        batches = []
        for bucket in _cut(shuffled, BUCKET_SIZE):
            longest_first = bucket[np.argsort(-lengths[bucket], kind="stable")]
            needed = GROUP_SIZE * max(int(lengths[longest_first[0]]), 1)
            if needed > self.budget:
                raise InputError(
                    f"{self.key}={self.budget} counts tokens and regions, and cannot hold "
                    f"{GROUP_SIZE} of the longest examples. Make it at least "
                    f"{GROUP_SIZE * lengths.max()}."
                )
            cut = _cut(longest_first, GROUP_SIZE * (self.budget // needed))
            if self.drop_last:
                cut.pop()
            batches += cut
        return [batches[number] for number in rng.permutation(len(batches))]


@dataclass(frozen=True)
class FixedSize:
    size: int
    shuffle: bool = False
    drop_last: bool = False

    def __call__(self, lengths: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        order = np.arange(len(lengths))
        if self.shuffle:
            order = rng.permutation(len(lengths))
        if self.drop_last:
            order = order[: len(order) - len(order) % self.size]
        return _cut(order, self.size)


class Cut(NamedTuple):
    """How many micro-batches to make of some batches."""

    pieces: int = 1  # at least
    room: float = math.inf  # the positions that are likely to fit in memory at once
    shrink: int = 1  # times as many, after that proved too hopeful

    def slices(self, sizes: Sequence[int], batches: int) -> list[slice]:
        """Runs of examples, none empty, with about equal sums of `sizes`."""
        ends = np.cumsum(sizes)
        # A guess at the room is no reason to cut finer than the batches that were asked for.
        pieces = max(self.pieces, min(batches, math.ceil(ends[-1] / self.room)))
        pieces = min(pieces * self.shrink, len(sizes))
        numbers = np.arange(pieces + 1)
        starts = np.searchsorted(ends - np.divide(sizes, 2), numbers * ends[-1] / pieces)
        spare = np.maximum.accumulate(np.clip(starts - numbers, 0, len(sizes) - pieces))
        return [slice(start, end) for start, end in pairwise((numbers + spare).tolist())]


WHOLE = Cut()


def _cut(positions: np.ndarray, size: int) -> list[np.ndarray]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]

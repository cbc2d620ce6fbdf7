"""Rules that cut an epoch into batches. Each returns positions into the lengths it was given."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from hvtrain.errors import InputError

BUCKET_SIZE = 8192
GROUP_SIZE = 8


class Batching(Protocol):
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
            batches += cut[:-1] if self.drop_last else cut
        return [batches[number] for number in rng.permutation(len(batches))]


@dataclass(frozen=True)
class FixedSize:
    size: int
    shuffle: bool = False
    drop_last: bool = False

    def __call__(self, lengths: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        order = rng.permutation(len(lengths)) if self.shuffle else np.arange(len(lengths))
        if self.drop_last:
            order = order[: len(order) - len(order) % self.size]
        return _cut(order, self.size)


def _cut(positions: np.ndarray, size: int) -> list[np.ndarray]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]

"""The global generators of Python, NumPy and PyTorch, on which data sets draw."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")


class Seeds(NamedTuple):
    """One for each library, since from equal seeds they would draw related numbers."""

    python: int
    numpy: int
    torch: int

    @classmethod
    def derived(cls, *coordinates: int) -> "Seeds":
        return cls(*np.random.SeedSequence(coordinates).generate_state(3).tolist())

    def apply(self, offset: int = 0) -> None:
        random.seed(self.python + offset)
        np.random.seed((self.numpy + offset) % 2**32)
        # Not torch.manual_seed, which would reseed every GPU too.
        torch.default_generator.manual_seed(self.torch + offset)


def capture_randomness(generators: Iterable[torch.Generator] = ()) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "generators": [generator.get_state() for generator in generators],
    }


def restore_randomness(saved: dict[str, Any], generators: Iterable[torch.Generator] = ()) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    for generator, state in zip(generators, saved["generators"], strict=False):
        if state.shape == generator.get_state().shape:  # else it was another kind of device
            generator.set_state(state)


@contextmanager
def randomness_kept() -> Iterator[None]:
    before = capture_randomness()
    try:
        yield
    finally:
        restore_randomness(before)


def with_own_randomness(items: Iterator[T], seeds: Seeds) -> Iterator[T]:
    """What `items` draws does not depend on what the program draws between them, nor disturb it."""
    with randomness_kept():
        seeds.apply()
        own = capture_randomness()
    while True:
        with randomness_kept():
            restore_randomness(own)
            try:
                item = next(items)
            except StopIteration:
                return
            own = capture_randomness()
        yield item

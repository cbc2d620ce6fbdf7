"""The random streams of Python, NumPy and PyTorch: seeding them, and putting them back."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from hvtrain.devices.base import Device

T = TypeVar("T")

STREAM_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
PYTHON_STREAMS = (random, np.random)  # each module stands for its global generator
HOST_STREAMS = (*PYTHON_STREAMS, torch.default_generator)


class Randomness:
    """The states that these streams have now."""

    def __init__(self, streams: Iterable[Any]) -> None:
        self._states = [(stream, state_of(stream)) for stream in streams]

    def restore(self) -> None:
        for stream, state in self._states:
            set_state(stream, state)

    @contextmanager
    def repeated(self) -> Iterator[None]:
        """The block draws the same numbers again, and what follows it is not disturbed."""
        with randomness_kept(stream for stream, _ in self._states):
            self.restore()
            yield

    def drawn_from(self) -> list[Any]:
        """The noted states of the streams that have moved since."""
        return [state for stream, state in self._states if not _is_same(state, state_of(stream))]


@contextmanager
def randomness_kept(streams: Iterable[Any] = HOST_STREAMS) -> Iterator[None]:
    before = Randomness(streams)
    try:
        yield
    finally:
        before.restore()


def streams_of(devices: Iterable[Device]) -> list[torch.Generator]:
    """Each once, although all devices share the host's."""
    return list({id(stream): stream for d in devices for stream in d.generators()}.values())


def derive_seed(*coordinates: int) -> int:
    """So that what is drawn depends on where work belongs, and not on when it runs."""
    digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_device(device: Device, *coordinates: int) -> None:
    # Not torch.manual_seed, which would reseed every other GPU too.
    seed = derive_seed(*coordinates)
    for generator in device.generators():
        generator.manual_seed(seed)


@contextmanager
def python_seeded(seed: int) -> Iterator[None]:
    """Python's and NumPy's streams start from this, and are put back afterwards."""
    with randomness_kept(PYTHON_STREAMS):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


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


def with_own_randomness(items: Iterator[T], seeds: Seeds) -> Iterator[T]:
    """What `items` draws does not depend on what the program draws between them, nor disturb it."""
    with randomness_kept():
        seeds.apply()
        own = Randomness(HOST_STREAMS)
    while True:
        with own.repeated():
            try:
                item = next(items)
            except StopIteration:
                return
            own = Randomness(HOST_STREAMS)
        yield item


def capture_randomness(generators: Iterable[torch.Generator] = ()) -> dict[str, Any]:
    """In the form that a checkpoint stores."""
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


def state_of(stream: Any) -> Any:
    if isinstance(stream, np.random.Generator):
        return stream.bit_generator.state
    if hasattr(stream, "getstate"):
        return stream.getstate()
    return stream.get_state()


def set_state(stream: Any, state: Any) -> None:
    if isinstance(stream, np.random.Generator):
        stream.bit_generator.state = state
    elif hasattr(stream, "setstate"):
        stream.setstate(state)
    else:
        stream.set_state(state)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, dict):
        return all(_is_same(first[key], second[key]) for key in first)
    if isinstance(first, tuple) and not isinstance(first[0], int):
        return all(map(_is_same, first, second))
    return first == second

"""Randomness that depends on where work belongs, not on when it runs."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hvtrain.devices.base import Device


def derive_seed(*coordinates: int) -> int:
    digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_device(device: Device, *coordinates: int) -> None:
    # Not torch.manual_seed, which would reseed every other GPU too.
    seed = derive_seed(*coordinates)
    for generator in device.generators():
        generator.manual_seed(seed)


@contextmanager
def preserved_randomness(devices: Iterable[Device]) -> Iterator[None]:
    generators = {  # each once, since all devices share the host's
        id(generator): generator for device in devices for generator in device.generators()
    }
    states = [(generator, generator.get_state()) for generator in generators.values()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def python_randomness() -> Any:
    """The state of Python's and NumPy's global generators."""
    return random.getstate(), np.random.get_state()


def set_python_randomness(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


@contextmanager
def drawing_from(state_or_seed: Any) -> Iterator[None]:
    """Python's and NumPy's global generators start from this, and are put back afterwards."""
    before = python_randomness()
    if isinstance(state_or_seed, int):
        random.seed(state_or_seed)
        np.random.seed(state_or_seed % 2**32)
    else:
        set_python_randomness(state_or_seed)
    try:
        yield
    finally:
        set_python_randomness(before)

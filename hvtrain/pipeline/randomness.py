"""Randomness that depends on where work belongs, not on when it runs."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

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
    generators = {id(g): g for device in devices for g in device.generators()}.values()
    states = [(generator, generator.get_state()) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)

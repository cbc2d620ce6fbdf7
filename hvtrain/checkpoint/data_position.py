"""Where this replica is in its data, so that a resumed run goes on from there."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from hvtrain.pipeline.batches import as_pair


class DataPosition:
    def __init__(self) -> None:
        self.epoch = 0
        self.batches = 0  # taken in this epoch
        self._loader: Any = None
        self._iterator: Iterator[Any] | None = None
        self._exhausted = False
        self._epoch_randomness: Any = None
        self._resumed: dict[str, Any] | None = None  # until the loader is known

    def take(self, loader: Iterable[Any], count: int) -> list[tuple[Any, Any]]:
        """Fewer than `count` at the end of this replica's share of the epoch."""
        if self._iterator is None or loader is not self._loader:
            self._iterator = self._open(loader)
        items = [] if self._exhausted else list(islice(self._iterator, count))
        self.batches += len(items)
        self._exhausted = len(items) < count
        return [as_pair(item) for item in items]

    def belongs_to(self, loader: Iterable[Any]) -> None:
        """A resumed position is this loader's, and says nothing of the next one."""
        if self._resumed is not None:
            self._loader = loader

    def next_epoch(self) -> None:
        self.epoch, self._iterator = self.epoch + 1, None

    def state_dict(self) -> dict[str, Any]:
        if self._resumed is not None:
            return self._resumed
        under_way = self._iterator is not None
        stateful = under_way and _is_stateful(self._loader)
        return {
            "epoch": self.epoch,
            "batches": self.batches if under_way else 0,
            "exhausted": under_way and self._exhausted,
            "loader": self._loader.state_dict() if stateful else None,
            "epoch_randomness": self._epoch_randomness if under_way and not stateful else None,
            "generators": [generator.get_state() for generator in _generators(self._loader)],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.epoch, self._resumed, self._iterator = saved["epoch"], saved, None
        self._loader = None

    def _open(self, loader: Any) -> Iterator[Any]:
        saved = self._resumed if self._loader is None or self._loader is loader else None
        self._resumed, self._loader = None, loader
        self.batches, self._exhausted = (
            (saved["batches"], saved["exhausted"]) if saved else (0, False)
        )
        for owner in _samplers(loader):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(self.epoch)
        if saved is not None and saved["loader"] is not None and _is_stateful(loader):
            loader.load_state_dict(saved["loader"])
            return iter(()) if self._exhausted else iter(loader)
        if saved is None or saved["epoch_randomness"] is None:
            self._epoch_randomness = capture_randomness(_generators(loader))
            return islice(loader, self.batches, None)
        # The epoch is begun again as it was, so that it is shuffled alike, and skipped through.
        now = capture_randomness([]) | {"generators": saved["generators"]}
        self._epoch_randomness = saved["epoch_randomness"]
        if self.epoch and getattr(loader, "persistent_workers", False):
            iter(loader)  # starting the workers draws a seed, which only the first epoch did
        restore_randomness(self._epoch_randomness, _generators(loader))
        iterator = iter(loader)
        for _ in islice(iterator, self.batches):
            pass
        restore_randomness(now, _generators(loader))
        return iterator


def capture_randomness(generators: list[torch.Generator]) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "generators": [generator.get_state() for generator in generators],
    }


def restore_randomness(saved: dict[str, Any], generators: list[torch.Generator]) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    for generator, state in zip(generators, saved["generators"], strict=False):
        if state.shape == generator.get_state().shape:  # else it was another kind of device
            generator.set_state(state)


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _samplers(loader: Any) -> list[Any]:
    """The loader, and whatever orders its data."""
    batcher = getattr(loader, "batch_sampler", None)
    parts = loader, getattr(loader, "sampler", None), batcher, getattr(batcher, "sampler", None)
    return list({id(part): part for part in (*parts, getattr(loader, "dataset", None))}.values())


def _generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in _samplers(loader))
    return [generator for generator in found if isinstance(generator, torch.Generator)]

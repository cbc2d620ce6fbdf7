"""Where this replica is in its data, so that a resumed run goes on from there."""

import logging
import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from hvtrain.bits import as_flat, as_words
from hvtrain.checkpoint.encoding import encode
from hvtrain.checkpoint.loader_memory import LoaderMemory
from hvtrain.comm.progress import Progress
from hvtrain.pipeline.batches import as_pair
from hvtrain.tree import flatten

log = logging.getLogger("hvtrain")

_CHECKED_BATCHES, _SAMPLED_ELEMENTS = 4, 1024
_INEXACT = "This resume may not be exact, for %s. See the manual's page on checkpoints."
_WORKERS = "the random state of the loader's workers is not saved, if the data set draws on it"


class DataPosition:
    def __init__(self, progress: Progress) -> None:
        self.epoch = 0
        self.batches = 0  # taken in this epoch
        self._progress = progress
        self._loader: Any = None
        self._iterator: Iterator[Any] | None = None
        self._exhausted = False
        self._memory = LoaderMemory(None)
        self._start: dict[str, Any] = {}  # how the epoch began, if the loader cannot say
        self._resumed: dict[str, Any] | None = None  # until the loader is known

    def take(self, loader: Iterable[Any], count: int) -> list[tuple[Any, Any]]:
        """Fewer than `count` at the end of this replica's share of the epoch."""
        if self._iterator is None or loader is not self._loader:
            self._iterator = self._open(loader)
        items = [] if self._exhausted else list(islice(self._iterator, count))
        for item in items[: max(0, _CHECKED_BATCHES - self.batches)] if self._start else ():
            self._start["checksums"] = [*self._start.get("checksums", ()), _checksum(item)]
        self.batches += len(items)
        self._exhausted = len(items) < count
        return [as_pair(item) for item in items]

    def belongs_to(self, loader: Iterable[Any]) -> None:
        """A resumed position is this loader's, and says nothing of the next one."""
        if self._resumed is not None:
            self._use(loader)

    def has_just_ended(self, epochs: int | None) -> bool:
        return self.epoch == epochs and self._resumed is not None and not self._resumed["batches"]

    def next_epoch(self) -> None:
        self.epoch, self._iterator = self.epoch + 1, None

    def state_dict(self) -> dict[str, Any]:
        if self._resumed is not None:
            return self._resumed
        under_way, stateful = self._iterator is not None, _is_stateful(self._loader)
        return {
            "epoch": self.epoch,
            "batches": self.batches if under_way else 0,
            "exhausted": under_way and self._exhausted,
            "loader": self._loader.state_dict() if stateful else None,
            "memory": None if stateful else self._memory.capture(orders=not under_way),
            "epoch_randomness": None,
            "was_open": self._loader is not None,
        } | (self._start if under_way else {})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.epoch, self._resumed, self._iterator = saved["epoch"], saved, None
        self._loader = None

    def _use(self, loader: Any) -> None:
        if loader is not self._memory.loader:
            self._memory = LoaderMemory(None if _is_stateful(loader) else loader)
        self._loader = loader

    def _open(self, loader: Any) -> Iterator[Any]:
        saved = self._resumed if self._loader is None or self._loader is loader else None
        was_open = saved.get("was_open", self.epoch > 0) if saved else self._loader is loader
        self._use(loader)
        self._resumed, self._start = None, {}
        self.batches, self._exhausted = (
            (saved["batches"], saved["exhausted"]) if saved else (0, False)
        )
        if saved is not None:
            under_way = saved["epoch_randomness"] is not None
            self._memory.restore(saved.get("epoch_memory" if under_way else "memory") or {})
        for owner in _samplers(loader):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(self.epoch)
        if saved is not None and saved["loader"] is not None and _is_stateful(loader):
            return self._let_resume(loader, saved["loader"])
        if saved is not None and was_open and getattr(loader, "persistent_workers", False):
            log.warning(_INEXACT, f"with persistent_workers {_WORKERS}")
            memory = self._memory.capture()
            with _randomness_kept():
                iter(loader)  # starting the workers draws a seed, which only the first epoch did
            self._memory.restore(memory)
        if saved is not None and saved["epoch_randomness"] is not None:
            return self._replay(loader, saved)
        if not _is_stateful(loader):
            self._start = {"epoch_randomness": capture_randomness([]), "was_open": was_open}
            self._start["epoch_memory"] = self._memory.capture()
        return islice(loader, self.batches, None)

    def _let_resume(self, loader: Any, state: Any) -> Iterator[Any]:
        if getattr(loader, "num_workers", 0):
            log.warning(_INEXACT, _WORKERS)
        with _randomness_kept():
            loader.load_state_dict(state)
            loader.state_dict()  # only now does torchdata's take the state up, and draw a seed
            if self.batches:
                return iter(()) if self._exhausted else iter(loader)
        return iter(loader)

    def _replay(self, loader: Any, saved: dict[str, Any]) -> Iterator[Any]:
        """The epoch is begun again as it was, so that it is shuffled alike, and skipped through."""
        keys = "epoch_randomness", "was_open"
        self._start, cause = {key: saved[key] for key in keys if key in saved}, None
        checksums = saved.get("checksums", [])
        # Those that were never taken, under an older version or layout, keep their places.
        lacking = min(self.batches, _CHECKED_BATCHES) - len(checksums)
        self._start["checksums"] = checksums + [None] * lacking
        with _randomness_kept():
            restore_randomness(saved["epoch_randomness"], _generators(loader))
            self._start["epoch_memory"] = self._memory.capture()
            iterator = iter(loader)
            for index, item in enumerate(islice(iterator, self.batches)):
                self._progress.at("loading")  # each is progress, to the watchdog
                if index < len(checksums) and checksums[index] not in (None, _checksum(item)):
                    cause = "the loader did not begin the epoch with the same batches"
            if self._exhausted:
                next(iterator, None)  # a loader may prepare its next epoch as it ends
        if cause is None and saved.get("memory") is not None:
            then, now = saved["memory"], self._memory.capture(orders=False)
            odd = (key for key in then if encode(then[key], {}, "") != encode(now.get(key), {}, ""))
            cause = next((f"{key} is not as it was" for key in odd), None)
            # The program may draw on a generator of PyTorch's too, between the batches.
            self._memory.restore({k: v for k, v in then.items() if torch.is_tensor(v[1])})
        if cause is not None:
            log.warning(_INEXACT, f"{cause}. Give it state_dict and load_state_dict")
        return iterator


@contextmanager
def _randomness_kept() -> Iterator[None]:
    before = capture_randomness([])
    yield
    restore_randomness(before, [])


def _checksum(item: Any) -> int:
    """Of a sample of each tensor on the host, since reading a device would hold the step up."""
    checksum, (inputs, target) = 0, as_pair(item)
    for tensor in flatten((getattr(inputs, "pairs", inputs), target))[0]:
        if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
            sample = as_flat(tensor)[:: 1 + tensor.numel() // _SAMPLED_ELEMENTS]
            checksum = zlib.crc32(as_words(as_flat(sample), 1).numpy().data, checksum)
    return checksum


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
    """Those whose states a checkpoint of the first version lists."""
    found = (getattr(owner, "generator", None) for owner in _samplers(loader))
    return [generator for generator in found if isinstance(generator, torch.Generator)]

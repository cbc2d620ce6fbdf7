"""From a share of a batch to its tensors, in this process or in a `DataLoader`'s workers."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Subset, default_collate, get_worker_info

from hvtrain.data.order import tell_epoch
from hvtrain.randomness import Seeds, randomness_kept


class Request(NamedTuple):
    keys: list[Any]  # indices, or the examples themselves if the data set is a stream
    epoch: int
    seeds: Seeds  # the epoch's
    position: int  # of its first example, in the epoch
    note: Any  # it comes back with the batch


class Fetcher:
    """`dataset` is None for a stream. `options` are `DataLoader`'s."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self._options = dict(options)
        self._collator = _Collator(dataset, self._options.pop("collate_fn", None))
        if prepare := options.get("worker_init_fn"):
            self._options["worker_init_fn"] = partial(_prepare_worker, prepare, dataset)
        self._idle = [self._new_loader()]  # which checks the options

    def fetch(self, shares: Iterable[Request]) -> Iterator[tuple[Any, Any]]:
        """Each share's batch and note."""
        # Persistent workers serve one reader at a time, and an evaluation may interrupt an epoch.
        loader = self._idle.pop() if self._idle else self._new_loader()
        loader.sampler.shares = shares
        try:
            yield from loader
        finally:
            self._idle.append(loader)

    def _new_loader(self) -> Any:
        return DataLoader(
            self._collator,
            batch_size=None,
            sampler=_Feed(),
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or it would draw from the program's
            **self._options,
        )


class _Feed:
    shares: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.shares)


class _Collator(Dataset[tuple[Any, Any]]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self._dataset = dataset
        self._collate = collate or default_collate
        self._epoch: int | None = None

    def __getitem__(self, share: Request) -> tuple[Any, Any]:
        with randomness_kept():
            # A worker has a copy of the data set, which `Order` cannot tell.
            if get_worker_info() and share.epoch != self._epoch:
                self._epoch = share.epoch
                tell_epoch(self._dataset, share.epoch)
            return self._collate(self._examples(share)), share.note

    def _examples(self, share: Request) -> list[Any]:
        """Each is seeded by its position, so that no number of replicas or workers changes it."""
        share.seeds.apply(share.position)
        if self._dataset is None:
            return share.keys
        if _reads_whole_batches(self._dataset):
            return self._dataset.__getitems__(share.keys)
        examples = []
        for position, index in enumerate(share.keys, share.position):
            share.seeds.apply(position)
            examples.append(self._dataset[index])
        return examples


def _reads_whole_batches(dataset: Any) -> bool:
    while isinstance(dataset, Subset):  # it has the method, whatever it wraps
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def _prepare_worker(prepare: Callable[[int], None], dataset: Any, worker: int) -> None:
    """Such functions look for the user's own data set in the worker's information."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
    prepare(worker)


def _unchanged(value: Any) -> Any:
    return value

"""What hvtrain knows of PyTorch's `DataLoader` and its samplers."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from hvtrain.comm.mesh import Mesh
from hvtrain.data.order import is_stream, tell_epoch
from hvtrain.data.samples import sample_checksum, spread_indices
from hvtrain.errors import InputError, shared
from hvtrain.trace.checksum import batch_checksum

_LIBRARIES = ("torch.utils.data.", "torchdata.")
_SAMPLER_SETTINGS = ("indices", "weights", "replacement", "num_samples", "rank", "seed", "shuffle")
_samples: WeakKeyDictionary[DataLoader[Any], int | None] = WeakKeyDictionary()


class KnownOrder(NamedTuple):
    """Loaders with the same description, begun from the same random state, have the same order."""

    description: str
    step: int  # how far a batch moves on in that order
    is_divided: bool  # whether it is one order for all replicas, which take turns


def known_order(loader: Any, mesh: Mesh) -> KnownOrder | None:
    sampler = _standard_sampler(loader)
    if sampler is None:
        return None
    step = loader.batch_size or 1
    examples = f"{len(loader.dataset)} examples"
    if _is_divided_by(sampler, mesh):
        how = f"seed={sampler.seed}, shuffle={sampler.shuffle}"
        description = f"{examples}, DistributedSampler({how})"
        return KnownOrder(description, step * mesh.replicas, is_divided=True)
    how = f"{_describe(sampler)}, persistent_workers={loader.persistent_workers}"
    description = f"{examples} on each of {mesh.replicas} replica(s), {how}"
    return KnownOrder(description, step, is_divided=False)


def parts_of(loader: Any) -> list[Any]:
    """The loader, and whatever orders its data."""
    batcher = getattr(loader, "batch_sampler", None)
    parts = [loader, getattr(loader, "sampler", None), batcher, getattr(batcher, "sampler", None)]
    parts.append(getattr(loader, "dataset", None))
    return list({id(part): part for part in parts}.values())


def set_epoch(loader: Any, epoch: int) -> None:
    for part in parts_of(loader):
        tell_epoch(part, epoch)


def checksum_of_data(loader: DataLoader[Any]) -> int | None:
    """Of a few examples of a map-style data set. None if they differ at each reading."""
    dataset: Any = loader.dataset
    if loader not in _samples:
        names = "num_workers", "worker_init_fn", "multiprocessing_context"
        options = {name: getattr(loader, name) for name in names}
        _samples[loader] = sample_checksum(dataset, spread_indices(len(dataset)), options)
    return _samples[loader]


def begin_epoch(loader: Iterable[Any]) -> Iterator[Any]:
    """Like `iter`, but a `DistributedSampler` repeats no example to make the shares equal."""
    with without_padding(loader):
        batches = iter(loader)
        first = list(islice(batches, 1))  # only now does the sampler make its list
    return chain(first, batches)


def length_of(loader: Any) -> int | None:
    """In batches, if it is certain."""
    if not isinstance(loader, Sized):
        return None
    if isinstance(loader, DataLoader) and is_stream(loader.dataset):
        return None
    try:
        with without_padding(loader):
            return len(loader)
    except (TypeError, NotImplementedError):  # what it wraps has no length
        return None


def require_divided(loader: Any, mesh: Mesh) -> None:
    """Refuse a `DataLoader` that gives every replica the whole data set. All ranks call this."""
    if mesh.replicas == 1:
        return
    sampler = _standard_sampler(loader)
    coverage = _coverage(sampler)
    coverages = mesh.world.gather(coverage)
    if coverage is None or len(set(coverages)) > 1:
        return
    checksums = mesh.world.gather(checksum_of_data(loader))
    if None not in checksums and len(set(checksums)) == 1:
        shuffle = "" if isinstance(sampler, SequentialSampler) else ", shuffle=True"
        size = (loader.batch_size or 1) * mesh.replicas
        raise shared(
            InputError(
                f"This DataLoader gives all {len(sampler)} examples to each of the {mesh.replicas} "
                f"replicas, so each would count {mesh.replicas} times. Write "
                f"job.loader(dataset, {size}{shuffle}), with the DataLoader's other options."
            )
        )


def _coverage(sampler: Any) -> int | None:
    """A checksum of the indices, if the sampler gives each of them once in any order."""
    if sampler is None or len(sampler) == 0 or getattr(sampler, "replacement", False):
        return None
    if isinstance(sampler, SubsetRandomSampler):
        return batch_checksum(np.sort(sampler.indices))
    is_whole = hasattr(sampler, "data_source") and len(sampler) == len(sampler.data_source)
    return len(sampler) if is_whole else None


def _describe(sampler: Any) -> str:
    settings = [getattr(sampler, name, None) for name in _SAMPLER_SETTINGS]
    return f"{type(sampler).__name__} {batch_checksum(settings):x}"


def _standard_sampler(loader: Any) -> Any:
    """That of a map-style `DataLoader`, if only PyTorch's own classes decide its order."""
    if not isinstance(loader, DataLoader) or is_stream(loader.dataset):
        return None
    makes_own_batches = loader.batch_size is None and loader.batch_sampler is not None
    if makes_own_batches or isinstance(loader.sampler, BatchSampler):
        return None
    if all(type(part).__module__.startswith(_LIBRARIES) for part in (loader, loader.sampler)):
        return loader.sampler
    return None


def _is_divided_by(sampler: Any, mesh: Mesh) -> bool:
    if not isinstance(sampler, DistributedSampler):
        return False
    return (sampler.rank, sampler.num_replicas) == (mesh.here.replica, mesh.replicas)


@contextmanager
def without_padding(loader: Any) -> Iterator[None]:
    """The sampler is the user's, who may also use it where the shares must be equal."""
    sampler = _padding_sampler(loader)
    if sampler is None:
        yield
        return
    padded = sampler.total_size, sampler.num_samples
    sampler.total_size = len(sampler.dataset)
    sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
    try:
        yield
    finally:
        sampler.total_size, sampler.num_samples = padded


def _padding_sampler(loader: Any) -> Any:
    if not isinstance(loader, DataLoader):
        return None
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while isinstance(sampler, BatchSampler):
        sampler = sampler.sampler
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return None
    # A subclass with an order of its own may mean something else by those two sizes.
    return sampler if type(sampler).__iter__.__module__.startswith(_LIBRARIES) else None

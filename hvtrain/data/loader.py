"""`job.loader`: batches of a global size, of which each replica takes its share."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from hvtrain.comm.mesh import Mesh
from hvtrain.data.fetching import Fetcher, Request
from hvtrain.data.order import Order, is_stream
from hvtrain.data.plain import begin_epoch
from hvtrain.data.samples import first_change, sample_checksum, spread_indices
from hvtrain.errors import InputError, require_count, shared
from hvtrain.randomness import Seeds
from hvtrain.trace.checksum import batch_checksum
from hvtrain.tree import ATOMS, KEEP, replace_nodes

_PROBED_KEYS = 16
_SKIPPED_AT_ONCE = 256  # examples, when a resume passes over those that were used


class Bookmark(NamedTuple):
    """A position in the data. It means the same under any batch size and number of replicas."""

    seed: int
    epoch: int
    examples: int = 0  # that all replicas together have taken in this epoch
    last: int | None = None  # a checksum of the last one's key


class Portion(NamedTuple):
    """This replica's part of a batch."""

    batch: Any
    is_empty: bool  # if so, `batch` holds another replica's example, to show the shape
    after: Bookmark


class OtherOrderError(InputError):
    def __init__(self) -> None:
        super().__init__("the examples do not come in the order that they had")


class Loader:
    """Made by `job.loader`. Iterating over it gives this replica's share of each batch.

    Attributes:
        dataset, batch_size: As given.
        epoch: The one that is being read, or that comes next.
    """

    def __init__(
        self, mesh: Mesh, dataset: Any, batch_size: int, shuffle: bool, options: dict[str, Any]
    ) -> None:
        self._mesh = mesh
        self.dataset = dataset
        self.batch_size = batch_size
        options = dict(options)
        sampler = options.pop("sampler", None)
        generator = options.pop("generator", None) or torch.default_generator
        self._drops_last = options.pop("drop_last", False)
        with mesh.world.together():
            require_count("batch_size", batch_size)
            _check_dataset(dataset)
            _check_order(dataset, sampler, shuffle, options)
            self._order = Order(dataset, sampler, shuffle)
            self._fetcher = _make_fetcher(dataset, options)
            self.identity = _identify(dataset, sampler, options) | {"shuffle": bool(shuffle)}
        settings = self.identity | {"batch_size": batch_size, "drop_last": self._drops_last}
        # Rank 0's seed holds, because ranks often seed themselves differently.
        answers = mesh.world.gather([settings, generator.initial_seed()])
        _require_agreement([settings for settings, _ in answers])
        self.place = Bookmark(seed=answers[0][1], epoch=0)

    @property
    def epoch(self) -> int:
        return self.place.epoch

    @property
    def examples(self) -> int | None:
        """In an epoch, if that is known."""
        return self._order.length()

    def __len__(self) -> int:
        length = self.examples
        if length is None:
            raise TypeError("This loader's data set has no length.")
        if self._drops_last:
            return length // self.batch_size
        return math.ceil(length / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch."""
        for portion in self.read(self.place):
            self.place = portion.after
            if portion.is_empty:
                yield replace_nodes(_without_rows, portion.batch, "")
            else:
                yield portion.batch
        self.set_epoch(self.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. If it is the current one, the position stays."""
        if epoch != self.epoch:
            self.place = Bookmark(self.place.seed, epoch)

    def state_dict(self) -> dict[str, Any]:
        """For a loop of your own. `fit` keeps the position itself."""
        return {"place": list(self.place), "identity": self.identity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        place = Bookmark(*state["place"])
        difference = self.difference_from(state["identity"])
        if place.examples and difference:
            raise InputError(f"The saved position is in other data: {difference}.")
        self.place = place

    def difference_from(self, identity: Mapping[str, Any]) -> str | None:
        """From the loader that had this `identity`."""
        return first_change(identity, self.identity)

    def read(self, place: Bookmark) -> Iterator[Portion]:
        """The rest of an epoch. This changes nothing in the loader."""
        rest = self._groups_after(place)  # not lazily, so that another order is refused at once
        fetched = self._fetcher.fetch(self._shares(rest, place))
        return (Portion(batch, is_empty, after) for batch, (is_empty, after) in fetched)

    def _groups_after(self, place: Bookmark) -> Iterator[list[Any]]:
        whole, remainder = divmod(place.examples, _SKIPPED_AT_ONCE)
        used = [_SKIPPED_AT_ONCE] * whole
        if remainder:
            used.append(remainder)
        groups = self._order.groups(place.seed, place.epoch, chain(used, repeat(self.batch_size)))
        group: list[Any] = []
        for size in used:
            self._mesh.progress.at("loading")  # each is progress, to the watchdog
            group = next(groups, [])
            if len(group) < size:
                raise OtherOrderError
        if group and batch_checksum(group[-1]) != place.last:
            raise OtherOrderError
        return groups

    def _shares(self, groups: Iterable[list[Any]], place: Bookmark) -> Iterator[Request]:
        seeds = Seeds.derived(place.seed, place.epoch, 1)
        replica = self._mesh.here.replica
        replicas = self._mesh.replicas
        for group in groups:
            if self._drops_last and len(group) < self.batch_size:
                return
            first = place.examples
            place = place._replace(examples=first + len(group), last=batch_checksum(group[-1]))
            start = math.ceil(len(group) * replica / replicas)
            end = math.ceil(len(group) * (replica + 1) / replicas)
            own = group[start:end]
            yield Request(
                own or group[:1], place.epoch, seeds, first + start, note=(not own, place)
            )


def one_pass(loader: Iterable[Any]) -> Iterator[Any]:
    """Each of this replica's examples once. A `Loader` that is in mid-epoch stays there."""
    if not isinstance(loader, Loader):
        return begin_epoch(loader)
    portions = loader.read(Bookmark(loader.place.seed, loader.epoch))
    return (portion.batch for portion in portions if not portion.is_empty)


def _without_rows(_: str, node: Any) -> Any:
    """For the parts of a batch of one example."""
    if isinstance(node, Tensor | np.ndarray) and node.ndim:
        return node[:0]
    if isinstance(node, list | tuple) and len(node) == 1 and type(node[0]) in ATOMS:
        return node[:0]
    return KEEP


def _check_dataset(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, Iterator):
        raise InputError(
            f"job.loader cannot read a {kind} again, for the next epoch or after a resume. Pass an "
            "object whose __iter__ starts anew, such as an IterableDataset."
        )
    is_wrong = isinstance(dataset, str | bytes | PathLike | Mapping | set | DataLoader | Loader)
    if is_wrong or (is_stream(dataset) and not isinstance(dataset, Iterable)):
        raise InputError(
            f"job.loader needs a data set, not a {kind}. Pass a list of examples, a map-style or "
            "iterable Dataset, or one split of a `datasets` data set."
        )


def _check_order(dataset: Any, sampler: Any, shuffle: bool, options: dict[str, Any]) -> None:
    if isinstance(sampler, DistributedSampler):
        raise InputError("job.loader divides each batch itself. Drop the DistributedSampler.")
    if options.pop("batch_sampler", None) is not None or not options.get("in_order", True):
        raise InputError(
            "job.loader keeps its position in examples, so it takes neither batch_sampler nor "
            "in_order=False. Drop that option, or use a DataLoader."
        )
    if sampler is not None and (shuffle or is_stream(dataset)):
        raise InputError("job.loader takes a sampler only for a map-style data set, unshuffled.")


def _make_fetcher(dataset: Any, options: dict[str, Any]) -> Fetcher:
    try:
        return Fetcher(None if is_stream(dataset) else dataset, options)
    except (TypeError, ValueError) as error:
        raise InputError(f"job.loader's options are DataLoader's, which says: {error}") from None


def _identify(dataset: Any, sampler: Any, options: dict[str, Any]) -> dict[str, Any]:
    order = Order(dataset, sampler, shuffle=False)
    first, second = (batch_checksum(list(order.groups(0, 0, [_PROBED_KEYS]))) for _ in range(2))
    if first != second:
        source = "data set" if sampler is None else "sampler"
        raise InputError(
            f"This {source} gives other examples each time that it is read, so job.loader can "
            "neither divide nor resume it. Have it draw from the global generators, which the "
            "loader seeds, or seed its own in set_epoch(epoch)."
        )
    examples = None
    if not is_stream(dataset):
        examples = sample_checksum(dataset, spread_indices(len(dataset)), options)
    return {
        "the number of examples": order.length(),
        "the checksum of the order": first,
        "the checksum of some examples": examples,
    }


def _require_agreement(settings: list[dict[str, Any]]) -> None:
    for key, first in settings[0].items():
        for rank, other in enumerate(settings):
            if None not in (first, other[key]) and other[key] != first:
                raise shared(
                    InputError(
                        f"job.loader needs the same data on every rank, but {key} is {first} on "
                        f"rank 0 and {other[key]} on rank {rank}. Pass the whole data set, and "
                        "seed whatever makes or splits it alike on all ranks."
                    )
                )

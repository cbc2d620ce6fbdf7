"""A loader's place in its epoch. Each kind of loader has its own way of returning there."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from hvtrain.comm.mesh import Mesh
from hvtrain.data.loader import Bookmark, Loader, OtherOrderError, Portion
from hvtrain.data.plain import (
    begin_epoch,
    checksum_of_data,
    known_order,
    length_of,
    set_epoch,
    without_padding,
)
from hvtrain.data.samples import first_change
from hvtrain.pipeline.batches import as_pair
from hvtrain.randomness import randomness_kept

Pair = tuple[Any, Any]
State = dict[str, Any]

OTHER_KIND = "it was read by another kind of loader"


class MisfitError(Exception):
    """The loader cannot go on from a saved position. The text says why."""


class Cursor(ABC):
    def __init__(self, loader: Any, mesh: Mesh) -> None:
        self.loader = loader
        self.batches = 0  # taken in this epoch
        self._mesh = mesh
        self._iterator: Iterator[Any] | None = None
        self._is_exhausted = False

    def adopt(self, loader: Any) -> bool:
        """Whether this position holds for `loader`, which is then the one to be read."""
        return loader is self.loader

    def take(self, epoch: int, count: int) -> list[Pair]:
        """Fewer than `count` at the end of this replica's share of the epoch."""
        if self._is_exhausted:
            return []
        if self._iterator is None:
            self._iterator = self._begin(epoch)
        items = list(islice(self._iterator, count))
        self.batches += len(items)
        self._is_exhausted = len(items) < count
        return self._pairs(items)

    def rewind(self) -> None:
        """The next batch is an epoch's first."""
        self._iterator = None
        self.batches = 0
        self._is_exhausted = False

    def skip_rest(self) -> None:
        self._iterator = iter(())
        self.batches = max(1, self.batches)
        self._is_exhausted = True

    def state_dict(self) -> State:
        is_complete = self._is_exhausted or (self.batches > 0 and self._is_at_last_batch())
        return {"batches": self.batches, "exhausted": self._is_exhausted, "complete": is_complete}

    @abstractmethod
    def resume(self, saved: State) -> int | None:
        """Go to a saved position, or raise MisfitError.

        If only all replicas together can tell whether the position is right, the result is the sum
        of the checksums of the batches that this one has passed over.
        """

    @abstractmethod
    def beginning(self) -> State:
        """After a run's first batch: what tells this data from other data."""

    @abstractmethod
    def difference_from(self, beginning: State, *, may_read: bool = False) -> str | None:
        """None if the data is the same, or if there is no telling."""

    @abstractmethod
    def _begin(self, epoch: int) -> Iterator[Any]: ...

    def _pairs(self, items: list[Any]) -> list[Pair]:
        return [as_pair(item) for item in items]

    def _is_at_last_batch(self) -> bool:
        return self.batches == length_of(self.loader)


class JobCursor(Cursor):
    """For `job.loader`, whose position is a number of examples."""

    def __init__(self, loader: Loader, mesh: Mesh) -> None:
        super().__init__(loader, mesh)
        self._place = loader.place

    def adopt(self, loader: Any) -> bool:
        if not isinstance(loader, Loader) or loader.identity != self.loader.identity:
            return False
        if loader is not self.loader and self._iterator is not None:
            self._iterator = loader.read(self._place)
        self.loader = loader
        return True

    def state_dict(self) -> State:
        own = {"place": list(self._place), "identity": self.loader.identity}
        return super().state_dict() | own

    def resume(self, saved: State) -> None:
        difference = self.difference_from(saved)
        if difference is None:
            self._place = Bookmark(*saved["place"])  # with its seed, for all later epochs
        if not saved["batches"]:
            return
        if difference is not None:
            raise MisfitError(difference)
        self.loader.set_epoch(self._place.epoch)
        try:
            self._iterator = self.loader.read(self._place)
        except OtherOrderError as error:
            raise MisfitError(str(error)) from None
        self.batches = saved["batches"]

    def beginning(self) -> State:
        return {"identity": self.loader.identity}

    def difference_from(self, beginning: State, *, may_read: bool = False) -> str | None:
        if "identity" not in beginning:
            return OTHER_KIND
        return self.loader.difference_from(beginning["identity"])

    def _begin(self, epoch: int) -> Iterator[Portion]:
        self.loader.set_epoch(epoch)
        self._place = Bookmark(self._place.seed, epoch)
        return self.loader.read(self._place)

    def _pairs(self, items: list[Portion]) -> list[Pair]:
        if items:
            self._place = items[-1].after
        return [as_pair(portion.batch) for portion in items if not portion.is_empty]

    def _is_at_last_batch(self) -> bool:
        return self._place.examples == self.loader.examples


class StatefulCursor(Cursor):
    """For a loader that saves and restores its own position."""

    def __init__(self, loader: Any, mesh: Mesh) -> None:
        super().__init__(loader, mesh)
        self._traits = _traits_of(loader, mesh)

    def state_dict(self) -> State:
        return super().state_dict() | {"loader": self.loader.state_dict(), "traits": self._traits}

    def resume(self, saved: State) -> None:
        if saved["batches"]:
            self._require_fit(saved)
        if saved.get("loader") is None:
            return
        set_epoch(self.loader, saved["epoch"])
        with randomness_kept(), without_padding(self.loader):
            self.loader.load_state_dict(saved["loader"])
            self.loader.state_dict()  # only now does torchdata's take the state up, and draw a seed
            if saved["batches"]:
                self.batches = saved["batches"]
                self._is_exhausted = saved["exhausted"]
                self._iterator = iter(() if self._is_exhausted else self.loader)

    def beginning(self) -> State:
        return {"traits": self._traits, "replicas": self._mesh.replicas}

    def difference_from(self, beginning: State, *, may_read: bool = False) -> str | None:
        if "traits" not in beginning:
            return OTHER_KIND
        if beginning["replicas"] != self._mesh.replicas:
            return None
        return first_change(beginning["traits"], self._traits)

    def _require_fit(self, saved: State) -> None:
        if saved.get("loader") is None:
            raise MisfitError(OTHER_KIND)
        if getattr(self.loader, "resumes_under_any_layout", False):
            return
        if saved["replicas"] != self._mesh.replicas:
            raise MisfitError(f"it was divided among {saved['replicas']} replica(s)")
        if difference := first_change(saved.get("traits", {}), self._traits):
            raise MisfitError(difference)

    def _begin(self, epoch: int) -> Iterator[Any]:
        set_epoch(self.loader, epoch)
        return begin_epoch(self.loader)


def has_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def knows_its_position(loader: Any, mesh: Mesh) -> bool:
    """torchdata's has the methods even where it can only count what it has yielded."""
    if not has_state(loader):
        return False
    if not isinstance(loader, DataLoader) or not type(loader).__module__.startswith("torchdata."):
        return True
    if type(loader.dataset).__module__.startswith("datasets.") and has_state(loader.dataset):
        return False  # the state of such a stream leaves out its shuffle buffer
    own_batcher = loader.batch_sampler if loader.batch_size is None else None
    parts = loader.dataset, loader.sampler, own_batcher
    return known_order(loader, mesh) is not None or any(map(has_state, parts))


def _traits_of(loader: Any, mesh: Mesh) -> State:
    """What must not change under a saved position."""
    order = known_order(loader, mesh)
    if order is None:
        size = getattr(loader, "batch_size", None)
        return {
            "the number of batches": length_of(loader),
            "the batch size": size if isinstance(size, int) else None,
        }
    # torchdata keeps the position of PyTorch's samplers in examples, so the batch size is free.
    return {
        "the data": order.description,
        "the checksum of some examples": checksum_of_data(loader),
    }

"""Resuming a loader that keeps no position: its epoch is begun as it was, and read again."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from hvtrain.checkpoint.cursors import OTHER_KIND, Cursor, MisfitError, Pair, State
from hvtrain.checkpoint.loader_memory import LoaderMemory
from hvtrain.comm.mesh import Mesh
from hvtrain.data.plain import (
    KnownOrder,
    begin_epoch,
    checksum_of_data,
    known_order,
    parts_of,
    set_epoch,
)
from hvtrain.data.randomness import capture_randomness, randomness_kept, restore_randomness
from hvtrain.pipeline.batches import Microbatches, as_pair
from hvtrain.trace.checksum import batch_checksum

log = logging.getLogger("hvtrain")


@dataclass
class Trail:
    """Checksums of the batches that have been taken in an epoch."""

    first: int | None = None
    total: int = 0  # it is the same however the batches are dealt out to replicas
    targets: int = 0  # of all of them, in their order
    last_target: int | None = None
    targets_vary: bool = False

    def add(self, pair: Pair) -> None:
        inputs, target = pair
        if isinstance(inputs, Microbatches):
            target = [part[1] for part in inputs.pairs]
            inputs = [part[0] for part in inputs.pairs]
        of_target = batch_checksum(target)
        whole = batch_checksum([inputs, of_target])
        if self.first is None:
            self.first = whole
        self.total += whole
        self.targets = batch_checksum([self.targets, of_target])
        self.targets_vary |= self.last_target not in (None, of_target)
        self.last_target = of_target


class RereadingCursor(Cursor):
    def __init__(self, loader: Any, mesh: Mesh) -> None:
        super().__init__(loader, mesh)
        self._memory = LoaderMemory(loader)
        self._was_open = False  # whether it has been read in an earlier epoch
        self._start: State = {}  # how this epoch began
        self._trail = Trail()

    def state_dict(self) -> State:
        state = super().state_dict()
        if self._iterator is None:
            return state | {"memory": self._memory.capture(), "was_open": self._was_open}
        state |= {"memory": self._memory.capture(orders=False), "trail": asdict(self._trail)}
        return state | self._start

    def resume(self, saved: State) -> int | None:
        is_under_way = saved.get("epoch_randomness") is not None
        if saved["batches"] and not is_under_way:
            raise MisfitError(OTHER_KIND)
        self._was_open = saved.get("was_open", saved["epoch"] > 0)
        self._memory.restore(saved.get("epoch_memory" if is_under_way else "memory") or {})
        set_epoch(self.loader, saved["epoch"])
        if self._was_open:
            self._start_persistent_workers()
        if not is_under_way:
            return None
        then = self._order_of(saved)
        now = known_order(self.loader, self._mesh)
        if then and now and then.description == now.description and then.step != now.step:
            self._reread(saved, _whole_batches(saved["batches"] * then.step, now.step))
            return None
        if saved["replicas"] != self._mesh.replicas and not (then and then == now):
            return self._reread_as_dealt_anew(saved)
        self._reread(saved, saved["batches"])
        if saved.get("trail") and saved["replicas"] == self._mesh.replicas:
            self._require_same_examples(saved, has_same_order=now is not None and then == now)
        return None

    def beginning(self) -> State:
        return self._start | {"first": self._trail.first, "replicas": self._mesh.replicas}

    def difference_from(self, beginning: State) -> str | None:
        if "first" not in beginning:
            return OTHER_KIND
        if isinstance(self.loader, Iterator) or beginning["replicas"] != self._mesh.replicas:
            return None
        then = self._order_of(beginning)
        now = known_order(self.loader, self._mesh)
        if then and now and then.description == now.description and then.step != now.step:
            return None  # only the batch size has changed
        first = self._first_batch(beginning)
        if first == beginning["first"] or first != self._first_batch(beginning):
            return None
        return "its first batch was another"

    def _begin(self, epoch: int) -> Iterator[Any]:
        set_epoch(self.loader, epoch)
        order = known_order(self.loader, self._mesh)
        self._start = {
            "epoch_randomness": capture_randomness(),
            "epoch_memory": self._memory.capture(),
            "was_open": self._was_open,
            "order": order and list(order),
        }
        self._was_open = True
        self._trail = Trail()
        return begin_epoch(self.loader)

    def _pairs(self, items: list[Any]) -> list[Pair]:
        pairs = super()._pairs(items)
        for pair in pairs:
            self._trail.add(pair)
        return pairs

    def _order_of(self, saved: State) -> KnownOrder | None:
        if "order" in saved:
            return saved["order"] and KnownOrder(*saved["order"])
        # Versions 1 and 2 do not record it. With a DistributedSampler, they counted on this.
        now = known_order(self.loader, self._mesh)
        if now is None or not now.is_divided:
            return None
        return now._replace(step=now.step // self._mesh.replicas * saved["replicas"])

    def _start_persistent_workers(self) -> None:
        """Starting them draws a seed, which only the first epoch did."""
        if getattr(self.loader, "persistent_workers", False):
            memory = self._memory.capture()
            with randomness_kept():
                iter(self.loader)
            self._memory.restore(memory)

    def _reread(self, saved: State, batches: int) -> None:
        self.rewind()
        with randomness_kept():
            restore_randomness(saved["epoch_randomness"], _generators(self.loader))
            self._iterator = self._begin(saved["epoch"])
            while self.batches < batches and self.take(saved["epoch"], 1):
                self._mesh.progress.at("loading")  # each is progress, to the watchdog
            if saved["exhausted"]:
                self.take(saved["epoch"], 1)  # a loader may prepare its next epoch as it ends
        # The program may draw on a generator of PyTorch's too, between the batches.
        memory = saved.get("memory") or {}
        self._memory.restore(
            {key: kept for key, kept in memory.items() if torch.is_tensor(kept[1])}
        )

    def _reread_as_dealt_anew(self, saved: State) -> int:
        """Right only if the same batches are now dealt out in turn, as by `batches[r::n]`."""
        if not saved.get("trail"):
            raise MisfitError(f"it was divided among {saved['replicas']} replica(s)")
        taken = saved["batches"] * saved["replicas"]
        self._reread(saved, _whole_batches(taken, self._mesh.replicas))
        return self._trail.total

    def _require_same_examples(self, saved: State, *, has_same_order: bool) -> None:
        then = Trail(**saved["trail"])
        now = self._trail
        if then.total == now.total:
            return
        # The batches may differ only by noise whose generator could not be restored.
        is_noise = then.targets == now.targets and then.targets_vary
        if has_same_order and not is_noise:
            is_noise = then.first == now.first or self._is_noisy()
        if not is_noise or isinstance(self.loader, list | tuple):
            raise MisfitError("it does not give the batches that it gave then")
        log.info("The examples resume in their order, but with other random augmentation.")

    def _is_noisy(self) -> bool:
        """Whether a `DataLoader`'s examples draw on a generator that no checkpoint holds."""
        if self.loader.persistent_workers and self._start["was_open"]:
            return True
        return checksum_of_data(self.loader) is None

    def _first_batch(self, beginning: State) -> int | None:
        loader = self.loader
        if isinstance(loader, DataLoader):
            loader = copy.copy(loader)  # so that it keeps no persistent workers from this
        self._memory.restore(beginning["epoch_memory"])
        set_epoch(loader, 0)
        trail = Trail()
        with randomness_kept():
            restore_randomness(beginning["epoch_randomness"])
            for item in islice(begin_epoch(loader), 1):
                trail.add(as_pair(item))
        return trail.first


def _whole_batches(taken: int, each: int) -> int:
    if taken % each:
        raise MisfitError("the position now falls within a batch")
    return taken // each


def _generators(loader: Any) -> list[torch.Generator]:
    """Those whose states a checkpoint of the first version lists."""
    found = (getattr(part, "generator", None) for part in parts_of(loader))
    return [generator for generator in found if isinstance(generator, torch.Generator)]

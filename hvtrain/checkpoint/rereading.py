"""Resuming a loader that keeps no position: its epoch is begun as it was, and read again."""

import copy
from collections.abc import Iterator, Sequence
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
from hvtrain.data.samples import first_change
from hvtrain.pipeline.batches import Microbatches, as_pair
from hvtrain.randomness import capture_randomness, randomness_kept, restore_randomness
from hvtrain.trace.checksum import batch_checksum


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
        self._traits = self._find_traits()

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
        if then and now and then.description == now.description:
            self._reread_in_known_order(
                saved, _whole_batches(saved["batches"] * then.step, now.step)
            )
        elif saved["replicas"] != self._mesh.replicas:
            return self._reread_as_dealt_anew(saved)
        else:
            self._reread(saved, saved["batches"])
            self._require_same_examples(saved)
        return None

    def beginning(self) -> State:
        return self._start | {"first": self._trail.first, "replicas": self._mesh.replicas}

    def difference_from(self, beginning: State, *, may_read: bool = False) -> str | None:
        if "first" not in beginning:
            return OTHER_KIND
        order = known_order(self.loader, self._mesh)
        if beginning["replicas"] != self._mesh.replicas and not (order and order.is_divided):
            return None  # each replica's share is another now
        if difference := first_change(beginning["traits"], self._traits):
            return difference
        if order or isinstance(self.loader, Iterator):
            return None
        if not (may_read or isinstance(self.loader, Sequence)):
            return None
        first = self._first_batch(beginning)
        if first == beginning["first"] or first != self._first_batch(beginning):
            return None
        return "its first batch was another"

    def _find_traits(self) -> State:
        """What tells this data from other data, with no batch read."""
        if isinstance(self.loader, Sequence):
            return {"the number of batches": len(self.loader)}
        if known_order(self.loader, self._mesh) is None:
            return {}
        memory = self._memory.capture()
        checksum = checksum_of_data(self.loader)
        self._memory.restore(memory)  # the data set may have drawn on a generator of its own
        examples = len(self.loader.dataset)
        return {"the number of examples": examples, "the checksum of some examples": checksum}

    def _begin(self, epoch: int) -> Iterator[Any]:
        set_epoch(self.loader, epoch)
        order = known_order(self.loader, self._mesh)
        self._start = {
            "epoch_randomness": capture_randomness(),
            "epoch_memory": self._memory.capture(),
            "was_open": self._was_open,
            "order": order and list(order),
            "traits": self._traits,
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

    def _reread_in_known_order(self, saved: State, batches: int) -> None:
        """The examples are then the same ones, whatever noise is added to them."""
        if difference := first_change(saved.get("traits", {}), self._traits):
            raise MisfitError(difference)
        self._reread(saved, batches)

    def _require_same_examples(self, saved: State) -> None:
        if not saved.get("trail"):  # versions 1 and 2 have none
            return
        then = Trail(**saved["trail"])
        if then.total == self._trail.total:
            return
        # The inputs may differ only by noise, whose generator could not be restored.
        has_same_targets = then.targets == self._trail.targets and then.targets_vary
        if not has_same_targets or isinstance(self.loader, Sequence):
            raise MisfitError("it does not give the batches that it gave then")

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

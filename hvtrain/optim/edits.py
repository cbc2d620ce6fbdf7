"""Notices that the program has written to weights that have masters, without waiting for a card."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from hvtrain.bits import as_dense, in_memory_order
from hvtrain.devices.base import Device
from hvtrain.trace.readout import Readings, Readout
from hvtrain.trace.weights import sums_of_bits
from hvtrain.weights.weight import Weight


class Edits:
    """It compares sums of their bits, since a write through `.data` leaves no other sign."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self._tensors: dict[Device, list[Tensor]] = defaultdict(list)
        for weight in weights:
            self._tensors[weight.device].append(weight.tensor)
        self._sums: dict[Device, Tensor] = {}
        self._changes: list[Readings] | None = None

    def note_update(self) -> None:
        self._sums = {device: self._sum_on(device) for device in self._tensors}
        self._changes = None

    def probe(self, readout: Readout) -> None:
        if self._sums:
            self._changes = [
                readout.add(device, [self._sum_on(device) - before])
                for device, before in self._sums.items()
            ]

    def are_possible(self) -> bool:
        """Since the latest update. The probe's readout has been fetched."""
        if self._changes is None:
            return bool(self._tensors)
        return any(change for [change] in self._changes)

    def _sum_on(self, device: Device) -> Tensor:
        flats = [in_memory_order(as_dense(tensor)) for tensor in self._tensors[device]]
        return torch.stack(list(sums_of_bits(flats, device))).sum()

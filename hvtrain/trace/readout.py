"""Scalars that stay on their devices during a step, and reach the host in one read each."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvtrain.devices.base import Device


class Readings:
    """A run of scalars. `values` is filled in by `Readout.fetch`."""

    __slots__ = ("values",)

    def __init__(self, values: Any = None) -> None:
        self.values = values


class Readout:
    def __init__(self) -> None:
        self._pending: dict[Device, list[tuple[Readings, list[Tensor]]]] = defaultdict(list)

    def add(self, device: Device, scalars: list[Tensor]) -> Readings:
        readings = Readings([0] * len(scalars))
        if scalars:
            self._pending[device].append((readings, scalars))
        return readings

    def fetch(self) -> None:
        """The current streams must already wait for those that computed the scalars."""
        for device, entries in self._pending.items():
            by_dtype: dict[torch.dtype, list[Any]] = defaultdict(list)
            for readings, scalars in entries:
                for index, scalar in enumerate(scalars):
                    by_dtype[scalar.dtype].append((readings, index, scalar))
            packed = torch.cat([_as_int64([s for _, _, s in g]) for g in by_dtype.values()])
            words = device.read(packed).numpy()
            for dtype, group in by_dtype.items():
                part, words = words[: len(group)], words[len(group) :]
                values = part.view(np.float64) if dtype.is_floating_point else part
                for (readings, index, _), value in zip(group, values.tolist(), strict=True):
                    readings.values[index] = value
        self._pending.clear()


def _as_int64(scalars: list[Tensor]) -> Tensor:
    stacked = torch.stack(scalars)
    return stacked.double().view(torch.int64) if stacked.is_floating_point() else stacked.long()

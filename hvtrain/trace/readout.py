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
            # A loss or a module's output may be on the host, though its stage is not.
            alike: dict[tuple[torch.dtype, bool], list[Any]] = defaultdict(list)
            for readings, scalars in entries:
                for index, scalar in enumerate(scalars):
                    alike[scalar.dtype, scalar.is_cpu].append((readings, index, scalar))
            stacks = (_as_int64([scalar for _, _, scalar in group]) for group in alike.values())
            packed = torch.cat([stack.to(device.torch_device) for stack in stacks])
            words = device.read(packed).numpy()
            for (dtype, _), group in alike.items():
                part, words = words[: len(group)], words[len(group) :]
                values = part.view(np.float64) if dtype.is_floating_point else part
                for (readings, index, _), value in zip(group, values.tolist(), strict=True):
                    readings.values[index] = value
        self._pending.clear()


def _as_int64(scalars: list[Tensor]) -> Tensor:
    stacked = torch.stack(scalars)
    return stacked.double().view(torch.int64) if stacked.is_floating_point() else stacked.long()

"""Numbers that stay on their devices during a step, and reach the host in one read each."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvtrain.devices.base import Device

Readings = list[Any]  # `Readout.fetch` puts a number, or a list of them, in each tensor's place
_Place = tuple[Readings, int]


class Readout:
    def __init__(self) -> None:
        self._pending: dict[Device, dict[Any, list[_Place]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def add(self, device: Device, values: Sequence[Tensor | float]) -> Readings:
        """Numbers, and tensors that are not on `device`, are taken at once."""
        readings: Readings = list(values)
        for index, value in enumerate(readings):
            if isinstance(value, Tensor) and value.device == device.torch_device:
                self._pending[device][value.dtype, value.shape].append((readings, index))
            elif isinstance(value, Tensor):
                readings[index] = value.tolist()
        return readings

    def fetch(self) -> None:
        """The current streams must already wait for those that computed the tensors."""
        for device, alike in self._pending.items():
            words = device.read(torch.cat([_as_int64(places) for places in alike.values()])).numpy()
            for (dtype, shape), places in alike.items():
                part, words = np.split(words, [len(places) * shape.numel()])
                if dtype.is_floating_point:
                    values = part.view(np.float64)
                else:
                    values = part
                rows = values.reshape(len(places), *shape).tolist()
                for (readings, index), value in zip(places, rows, strict=True):
                    readings[index] = value
        self._pending.clear()


def _as_int64(places: list[_Place]) -> Tensor:
    stacked = torch.stack([readings[index] for readings, index in places]).flatten()
    if stacked.is_floating_point():
        return stacked.double().view(torch.int64)
    return stacked.long()

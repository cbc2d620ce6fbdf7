"""Remembers the buffers before a step, so that a retry, a replay or a skip leaves no mark."""

import torch
from torch import Tensor

from hvtrain.devices.foreach import copy_all
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.trace.weights import Checked, confirm_nonfinite


class Buffers:
    def __init__(self, placement: Placement, first_number: int) -> None:
        names = {module: name for name, module in placement.model.named_modules()}
        # By name, since ranks may have registered their buffers in different orders.
        homes = sorted(
            placement.buffer_homes, key=lambda home: (names[home[0].module], home[0].key)
        )
        self._slots = [slot for slot, _ in homes]
        self._items = []
        for number, (slot, stage) in enumerate(homes, first_number):
            name = f"{names[slot.module]}.{slot.key}"
            worker = placement.layout.workers[stage]
            item = Checked(
                number, name.lstrip("."), "buffer", slot.tensor, stage, worker.device, ()
            )
            self._items.append(item)
        self._masks: set[int] = set()
        self._tensors: list[Tensor] = []
        self._values: dict[int, Tensor] = {}

    @torch.no_grad()
    def save(self) -> None:
        self._tensors = [slot.tensor for slot in self._slots]
        reused = []
        for index, tensor in enumerate(self._tensors):
            if index in self._values and _kind(self._values[index]) == _kind(tensor):
                reused.append(index)
            else:
                self._values[index] = tensor.clone()
        copy_all([self._values[i] for i in reused], [self._tensors[i] for i in reused])

    def restore(self) -> None:
        for tensor, value in zip(self._tensors, self._values.values(), strict=True):
            if tensor.shape != value.shape:  # it was resized in place, as an observer's is
                tensor.data = torch.empty_like(value)
        copy_all(self._tensors, list(self._values.values()))
        for slot, tensor in zip(self._slots, self._tensors, strict=True):
            slot.table[slot.key] = tensor

    def now(self) -> list[Checked]:
        pairs = zip(self._items, self._slots, strict=True)
        return [i._replace(tensor=slot.tensor) for i, slot in pairs if i.number not in self._masks]

    def without_masks(self, suspects: list[Checked]) -> list[Checked]:
        """Leaves out, for good, those that were not finite before the step."""
        first = self._items[0].number
        before = [item._replace(tensor=self._values[item.number - first]) for item in suspects]
        self._masks |= {found["number"] for found in confirm_nonfinite(before)}
        return [item for item in suspects if item.number not in self._masks]


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout

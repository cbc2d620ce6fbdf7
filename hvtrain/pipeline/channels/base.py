"""A channel is one direction of one edge. Whatever its kind, it is probed at both ends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.bits import as_dense
from hvtrain.devices.worker import Worker
from hvtrain.errors import InputError
from hvtrain.trace.observer import Crossing, Observer
from hvtrain.tree import Structure, tensor_names


class Label(NamedTuple):
    """Says what the tensors of a transfer are."""

    root: str
    structure: Structure
    chosen: Sequence[int] | None = None  # which of the structure's tensors are present
    requires_grad: Sequence[bool] = ()
    note: Any = None  # whatever else the next stage needs

    def names(self) -> list[str]:
        names = tensor_names(self.structure, self.root)
        if self.chosen is None:
            return names
        return [names[index] for index in self.chosen]


class Parcel(NamedTuple):
    tensors: list[Tensor]
    label: Label
    fingerprints: Sequence[Tensor] | None  # None where the sender's observer is the receiver's


class Channel(ABC):
    """Call `send` with the source's worker active, and `receive` with the target's."""

    def __init__(self, source: Worker, target: Worker) -> None:
        self.source = source
        self.target = target

    def send(
        self, crossing: Crossing, tensors: Sequence[Tensor], label: Label, observer: Observer
    ) -> None:
        dense = [self._dense(tensor, label, index) for index, tensor in enumerate(tensors)]
        fingerprints = observer.sending(crossing, self.source, dense, label.names)
        self.put(crossing, Parcel(dense, label, fingerprints), wait=observer.serialise)

    def receive(self, crossing: Crossing, observer: Observer) -> tuple[list[Tensor], Label]:
        tensors, label, fingerprints = self.get(crossing)
        observer.received(crossing, self.target, tensors, label.names, fingerprints)
        return tensors, label

    @abstractmethod
    def put(self, crossing: Crossing, parcel: Parcel, *, wait: bool) -> None:
        """Start the transfer. With `wait`, see it done before anything else is computed."""

    @abstractmethod
    def get(self, crossing: Crossing) -> Parcel:
        """Tensors with the strides that they were sent with, ready for the target's stream."""

    def _dense(self, tensor: Tensor, label: Label, index: int) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise InputError(
                f"{label.names()[index]} is sparse or nested, and cannot pass between stages. "
                "Make it dense, or split the model elsewhere."
            )
        if tensor.is_cpu and self.source.device.torch_device.type != "cpu":
            raise InputError(
                f"{label.names()[index]} is on the CPU, and cannot pass between stages on GPUs. "
                "Make it on the stage's device, or pass a plain number or list."
            )
        return as_dense(tensor)

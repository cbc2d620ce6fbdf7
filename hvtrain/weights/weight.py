"""The one record of a tensor that the model keeps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvtrain.comm.group import Group
from hvtrain.devices.base import Device


class Weight(NamedTuple):
    """A parameter, a master weight or a buffer, as this rank holds it."""

    number: int  # its place among the model's parameters, the same on every rank, or its buffers
    name: str
    role: str  # "parameter", "master weight" or "buffer"
    tensor: Tensor  # under FSDP, this rank's slice
    stage: Any  # a number; but None under `watch`, for a model on one device
    device: Device
    copies: Group  # the ranks whose bits must be equal: summed, compared and broadcast
    is_tied: bool = False  # whether it has copies within its replica
    slice: int = 0  # which tensor rank's it is, if the weight is divided among them
    repeats: int = 1  # how many of a replica's copies compute one and the same gradient

    # The `Inventory` fills these in for a parameter.
    master: Tensor | None = None  # the wider copy, or the replica's share, that stands for it
    group: dict[str, Any] | None = None  # of the optimizer that holds it
    path: tuple[nn.Module, ...] = ()  # if it is trained: from the whole model down to its layer

    @property
    def updated(self) -> Tensor:
        """The tensor that the optimizer changes."""
        if self.master is None:
            return self.tensor
        return self.master

    @property
    def module(self) -> nn.Module:
        return self.path[-1]

    def describe(self) -> dict[str, Any]:
        """For other ranks. A master's number comes first, since its parameter is made from it."""
        number = 2 * self.number
        if self.role != "master weight":
            number += 1
        described = {"number": number, "name": self.name, "role": self.role, "stage": self.stage}
        return described | {"slice": self.slice}


def is_sharded(tensor: Tensor) -> bool:
    """By FSDP2, which leaves each rank a slice of every weight."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's slice, or the tensor itself."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()

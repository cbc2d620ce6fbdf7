"""This rank's end of a channel to another rank.

A parcel travels as one buffer, whose description goes by a mailbox, so shapes may change at any
time. Only the job's own ranks are on the other end, and a description is unpickled only after its
header has been checked.
"""

import pickle
from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from hvtrain.comm.mailbox import Mailbox, aligned
from hvtrain.devices.worker import Worker
from hvtrain.pipeline.channels.base import Channel, Label, Parcel
from hvtrain.tree import SINGLE_TENSOR

_DTYPE_NAMES = {dtype: name for name, dtype in vars(torch).items() if type(dtype) is torch.dtype}


class Description(NamedTuple):
    label: Label
    fingerprinted: bool  # if so, the last tensor holds the fingerprints of the others
    layouts: list[tuple[str, tuple[int, ...], tuple[int, ...], int]]  # type, shape, strides, offset
    size: int

    def encode(self) -> bytes:
        # Pickling is several times quicker for plain tuples, and one tensor is the usual case.
        root, structure, *rest = self.label
        plain = None if type(structure) is type(SINGLE_TENSOR) else structure
        return pickle.dumps((root, plain, rest, self[1:]))

    @classmethod
    def decode(cls, data: memoryview) -> "Description":
        root, structure, rest, others = pickle.loads(data)
        return cls(Label(root, structure or SINGLE_TENSOR, *rest), *others)

    def views(self, buffer: Tensor, start: int) -> list[Tensor]:
        views = []
        for name, shape, strides, offset in self.layouts:
            dtype = getattr(torch, name)
            views.append(
                buffer.view(dtype).as_strided(shape, strides, (start + offset) // dtype.itemsize)
            )
        return views


class RemoteChannel(Channel):
    def __init__(self, worker: Worker, mailbox: Mailbox) -> None:
        super().__init__(worker, worker)
        self.mailbox, self.worker, self.device = mailbox, worker, worker.device
        self.stream = worker.device.new_stream(for_copies=True)

    @abstractmethod
    def expect(self) -> None:
        """The peer's next send is due: post its receive."""

    @abstractmethod
    def discard(self) -> None:
        """Receive the next parcel of an abandoned pass, if there is one, and drop it."""

    @abstractmethod
    def poll(self, *, block: bool) -> None:
        """Hand the library the sends that are ready; with `block`, all of them."""

    def finish_sends(self) -> None:
        with self.mailbox.waiting("send"):
            self.mailbox.line.flush()

    def confirm(self) -> None:
        """Once the device has finished: raise if a transfer only seemed to succeed."""

    def describe(self, parcel: Parcel) -> tuple[list[Tensor], Description]:
        tensors = parcel.tensors
        if parcel.fingerprints:
            tensors = [*tensors, torch.stack(list(parcel.fingerprints))]
        layouts, size = [], 0
        for tensor in tensors:
            layouts.append((_DTYPE_NAMES[tensor.dtype], (*tensor.shape,), tensor.stride(), size))
            size += aligned(tensor.nbytes)
        return tensors, Description(parcel.label, bool(parcel.fingerprints), layouts, size)

    def new_buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device.torch_device)

    def pack(
        self, tensors: list[Tensor], description: Description, buffer: Tensor, start: int = 0
    ) -> Tensor:
        """On the worker's stream, so that the stage is free to overwrite what it returned."""
        for view, tensor in zip(description.views(buffer, start), tensors, strict=True):
            view.copy_(tensor)
        return buffer

    def unpack(self, description: Description, buffer: Tensor, start: int = 0) -> Parcel:
        # A copy each, so that editing one in place leaves the others' versions alone.
        tensors = [self.device.upload(view) for view in description.views(buffer, start)]
        fingerprints = tensors.pop().unbind() if description.fingerprinted else ()
        return Parcel(tensors, description.label, fingerprints)

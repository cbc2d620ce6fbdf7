"""This rank's end of a channel to another rank.

A parcel travels as one buffer, whose description goes by a mailbox, so shapes may change at any
time. A description is plain data (`plain.py`).
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.bits import DTYPE_NAMES, DTYPES
from hvtrain.comm.mailbox import Mailbox, aligned
from hvtrain.devices.worker import Worker
from hvtrain.pipeline.channels.base import Channel, Label, Parcel
from hvtrain.pipeline.channels.plain import Reader, Writer, dump, load


class Description(NamedTuple):
    # The label stays plain until the tensors have been received, because reading it may fail.
    label: list[Any]
    fingerprinted: bool  # if so, the last tensor holds the fingerprints of the others
    layouts: list[tuple[str, tuple[int, ...], tuple[int, ...], int]]  # type, shape, strides, offset
    size: int
    blobs: bytes  # what the label holds of arrays

    def encode(self) -> bytes:
        return dump(self[:-1], self.blobs)

    @classmethod
    def decode(cls, data: memoryview) -> "Description":
        (label, fingerprinted, layouts, size), blobs = load(data)
        return cls(label, fingerprinted, layouts, size, blobs)

    def read_label(self) -> Label:
        root, structure, chosen, requires_grad, note = self.label
        reader = Reader(self.blobs)
        return Label(
            root, reader.read_structure(structure), chosen, requires_grad, reader.read(note)
        )

    def views(self, buffer: Tensor, start: int) -> list[Tensor]:
        views = []
        for name, shape, strides, offset in self.layouts:
            dtype = DTYPES[name]
            views.append(
                buffer.view(dtype).as_strided(shape, strides, (start + offset) // dtype.itemsize)
            )
        return views


class RemoteChannel(Channel):
    def __init__(self, worker: Worker, mailbox: Mailbox) -> None:
        super().__init__(worker, worker)
        self.mailbox = mailbox
        self.worker = worker
        self.device = worker.device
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
            self.mailbox.wire.flush()

    def confirm(self) -> None:
        """Once the device has finished: raise if a transfer only seemed to succeed."""

    def describe(self, parcel: Parcel) -> tuple[list[Tensor], Description]:
        tensors = parcel.tensors
        if parcel.fingerprints:
            tensors = [*tensors, torch.stack(list(parcel.fingerprints))]
        layouts = []
        size = 0
        for tensor in tensors:
            layouts.append((DTYPE_NAMES[tensor.dtype], (*tensor.shape,), tensor.stride(), size))
            size += aligned(tensor.nbytes)
        label, blobs = _write_label(parcel.label)
        return tensors, Description(label, bool(parcel.fingerprints), layouts, size, blobs)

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
        fingerprints: tuple[Tensor, ...] = ()
        if description.fingerprinted:
            fingerprints = tensors.pop().unbind()
        return Parcel(tensors, description.read_label(), fingerprints)


def _write_label(label: Label) -> tuple[list[Any], bytes]:
    root, structure, chosen, requires_grad, note = label
    # Of a gradient's structure, only the names are needed.
    writer = Writer(with_constants=chosen is None)
    plain = [root, writer.write_structure(structure), chosen, requires_grad, writer.write(note)]
    return plain, b"".join(writer.blobs)

"""The simulated back end: logical devices on the CPU, on which a missing wait fails."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hvtrain.devices.base import Device
from hvtrain.devices.checker import RaceChecker, checking
from hvtrain.devices.memory import allocate, allocation_of
from hvtrain.devices.streams import LateCopy, SimulatedStream, barrier
from hvtrain.internals import no_dispatch


class SimulatedDevice(Device):
    launch_bytes = 2**16

    def __init__(self, index: int) -> None:
        self.name = f"cpu:{index}"
        self.torch_device = torch.device("cpu")
        self.current = SimulatedStream(f"{self.name} default")
        self._streams_made = 0

    def new_stream(self, *, for_copies: bool = False) -> SimulatedStream:
        self._streams_made += 1
        name = f"{self.name} {'copy' if for_copies else 'compute'} {self._streams_made}"
        return SimulatedStream(name, lazy=for_copies)

    def current_stream(self) -> SimulatedStream:
        return self.current

    def use(self, stream: SimulatedStream) -> AbstractContextManager[None]:
        return _Use(self, stream)

    def record_stream(self, tensor: Tensor, stream: SimulatedStream) -> None:
        stream.retain(tensor)
        if allocation := allocation_of(tensor):
            allocation.recorded.add(stream)

    def place(self, tensor: Tensor) -> Tensor:
        allocation = allocation_of(tensor)
        if allocation is None or allocation.device is not self:
            allocate(tensor, self, self.current, "place")
        return tensor

    def upload(self, tensor: Tensor) -> Tensor:
        if RaceChecker.active is None:
            if tensor.is_cpu:
                return tensor.clone()
            return tensor.cpu()
        copy = torch.empty_like(tensor, device="cpu")
        if tensor.layout is torch.strided:
            self.place(copy)
        return copy.copy_(tensor)

    def copy_from(self, tensor: Tensor, source: Device) -> Tensor:
        # As in PyTorch's CUDA copy: it runs on the source's stream, between two barriers.
        stream: Any = source.current_stream()
        target = _poisoned_like(tensor)
        barrier(stream, self.current)
        if RaceChecker.active:
            allocate(target, self, self.current, "copy").access(stream, "copy", write=True)
        self._start_copy(tensor, target, stream)
        barrier(self.current, stream)
        return target

    def copy_to_host(self, tensor: Tensor, into: Tensor) -> None:
        self._start_copy(tensor, into, self.current)

    def host_buffer(self, size: int) -> Tensor:
        with no_dispatch():
            return torch.empty(size, dtype=torch.uint8, device="cpu")

    def read(self, tensor: Tensor) -> Tensor:
        value = _poisoned_like(tensor)
        self.copy_to_host(tensor, value)
        self.current.synchronize()  # until then, the value may still be the poison
        if RaceChecker.active:
            RaceChecker.active.host_reads.append(self.name)
        return value

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator]

    def hand_over(self, tensor: Tensor, *, write: bool = True, knows_streams: bool = True) -> None:
        if RaceChecker.active and (allocation := allocation_of(tensor)):
            stream = self.current if knows_streams else SimulatedStream("host")
            allocation.access(stream, "a communication library", write=write)
            if not knows_streams:
                stream.synchronize()  # the library has finished when it returns to the host

    def is_the_host(self) -> bool:
        return RaceChecker.active is None

    def checked(self) -> AbstractContextManager[Any]:
        if os.environ.get("HVTRAIN_CHECK_STREAMS") == "1":
            return checking()
        return nullcontext()

    @staticmethod
    def _start_copy(tensor: Tensor, target: Tensor, stream: SimulatedStream) -> None:
        if RaceChecker.active and (allocation := allocation_of(tensor)):
            allocation.access(stream, "copy", write=False)
        stream.enqueue(LateCopy(tensor, target))


class _Use:
    """A class, because it is entered for every action, and a generator is slower."""

    def __init__(self, device: SimulatedDevice, stream: SimulatedStream) -> None:
        self._device = device
        self._stream = stream

    def __enter__(self) -> None:
        self._previous = self._device.current
        self._device.current = self._stream
        RaceChecker.current_devices.append(self._device)

    def __exit__(self, *_: object) -> None:
        RaceChecker.current_devices.pop()
        self._device.current = self._previous


def _poisoned_like(tensor: Tensor) -> Tensor:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    with no_dispatch():
        return torch.full_like(tensor, torch.nan if inexact else 1)

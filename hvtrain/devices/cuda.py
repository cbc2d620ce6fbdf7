"""The CUDA back end: an adapter with no logic of its own."""

import ctypes
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hvtrain.devices.base import Device, Event, Stream

_LARGEST_PINNED = 2**28  # bytes; PyTorch keeps pinned blocks for good
_NOT_READY = 600  # cudaErrorNotReady


def is_pending(event: Event) -> bool:
    """For any thread to ask. Only a real card falls behind by itself."""
    if not isinstance(event, torch.cuda.Event):
        return False
    # Not event.query(), which keeps the GIL: if the call hung, so would the watchdog.
    runtime = ctypes.CDLL(None)  # PyTorch has loaded its CUDA runtime for all to see
    runtime.cudaSetDevice(event.device.index)  # or this thread would open a context on GPU 0
    return runtime.cudaEventQuery(ctypes.c_void_p(event.cuda_event)) == _NOT_READY


class CudaDevice(Device):
    launch_bytes = 2**25

    def __init__(self, index: int) -> None:
        torch.cuda.init()  # fills torch.cuda.default_generators
        self.torch_device = torch.device("cuda", index)
        self.name = str(self.torch_device)

    def new_stream(self, *, for_copies: bool = False) -> Stream:
        # PyTorch deals streams round-robin from one pool of 32 per priority, so the higher
        # priority also keeps a copy stream from being some compute stream in disguise.
        return torch.cuda.Stream(self.torch_device, priority=-1 if for_copies else 0)

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.torch_device)

    def use(self, stream: Any) -> AbstractContextManager[Any]:
        return torch.cuda.stream(stream)

    def record_stream(self, tensor: Tensor, stream: Any) -> None:
        tensor.record_stream(stream)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.torch_device)

    def upload(self, tensor: Tensor) -> Tensor:
        pageable = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_pinned()
        if pageable and tensor.nbytes <= _LARGEST_PINNED:
            # From pageable memory, a copy blocks the host until the stream has caught up.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(self.torch_device, non_blocking=True, copy=True)

    def copy_from(self, tensor: Tensor, source: Device) -> Tensor:
        return self.upload(tensor)

    def copy_to_host(self, tensor: Tensor, into: Tensor) -> None:
        into.copy_(tensor, non_blocking=True)

    def host_buffer(self, size: int) -> Tensor:
        # The pinned allocator reuses a block only after the copies that read it have finished.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def read(self, tensor: Tensor) -> Tensor:
        return tensor.detach().cpu()

    def generators(self) -> list[torch.Generator]:
        # Layer drop and the like draw on the host even when the model is on a GPU.
        return [torch.cuda.default_generators[self.torch_device.index], torch.default_generator]

    def timestamp(self, stream: Any) -> Any:
        # Nothing waits for this event: it is read only once it has passed.
        return stream.record_event(torch.cuda.Event(enable_timing=True))

    def seconds_between(self, earlier: Any, later: Any) -> float:
        if not later.query():
            return 0.0
        return earlier.elapsed_time(later) / 1000

    def memory_in_use(self) -> int:
        return torch.cuda.memory_allocated(self.torch_device)

    def total_memory(self) -> int:
        return torch.cuda.get_device_properties(self.torch_device).total_memory

    def hand_over(self, tensor: Tensor, *, write: bool = True, knows_streams: bool = True) -> None:
        """Only the simulated back end can check this."""

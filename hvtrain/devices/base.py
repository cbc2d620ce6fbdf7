"""What the runtime needs of a device. Streams and events are the subset of CUDA's that it uses."""

import mmap
import time
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

_MEMORY_USE = Path("/proc/self/statm")


def resident_bytes() -> int:
    try:
        _, resident, of_files, *_ = _MEMORY_USE.read_bytes().split()
        return (int(resident) - int(of_files)) * mmap.PAGESIZE
    except OSError:  # not Linux
        return 0


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Stream(Protocol):
    def record_event(self) -> Any: ...

    def wait_event(self, event: Any) -> None: ...

    def synchronize(self) -> None: ...


class Device(ABC):
    """Unless it says otherwise, a method works on this device's current stream."""

    name: str
    torch_device: torch.device
    launch_bytes: int  # the most that is quicker to copy than to give an operation of its own

    @abstractmethod
    def new_stream(self, *, for_copies: bool = False) -> Stream: ...

    @abstractmethod
    def current_stream(self) -> Stream: ...

    @abstractmethod
    def use(self, stream: Any) -> AbstractContextManager[Any]:
        """Make `stream` current, and this the current device."""

    @abstractmethod
    def record_stream(self, tensor: Tensor, stream: Any) -> None:
        """Keep the tensor's memory from the allocator until `stream` has done with it."""

    @abstractmethod
    def place(self, tensor: Tensor) -> Tensor:
        """A long-lived tensor, moved here unless it is here already."""

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """A copy here of one of the caller's tensors."""

    @abstractmethod
    def copy_from(self, tensor: Tensor, source: "Device") -> Tensor:
        """Start a copy to this device. It holds up the current streams of both devices."""

    @abstractmethod
    def copy_to_host(self, tensor: Tensor, into: Tensor) -> None:
        """Start a copy into a `host_buffer`. It may be read once a later event has completed."""

    @abstractmethod
    def host_buffer(self, size: int) -> Tensor:
        """Bytes on the host from which `upload` need not block."""

    @abstractmethod
    def read(self, tensor: Tensor) -> Tensor:
        """The tensor's value on the host. This blocks, so a step does it once per device."""

    @abstractmethod
    def generators(self) -> list[torch.Generator]:
        """The generators that code running on this device draws from."""

    @abstractmethod
    def hand_over(self, tensor: Tensor, *, write: bool = True, knows_streams: bool = True) -> None:
        """Declare, for the race checker, that a library outside PyTorch is about to use it.

        Horovod and NCCL wait for the current stream; MPI waits for nothing.
        """

    def host_buffer_like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """One with the tensor's shape and strides, so that a copy between them is one transfer."""
        layout = torch.empty_like(tensor, dtype=dtype, device="meta")
        flat = self.host_buffer(layout.nbytes).view(layout.dtype)
        return flat.as_strided(layout.shape, layout.stride())

    def timestamp(self, stream: Any) -> Any:
        """The moment at which `stream` gets this far."""
        return time.perf_counter()

    def seconds_between(self, earlier: Any, later: Any) -> float:
        """Two timestamps that have passed."""
        return later - earlier

    def memory_in_use(self) -> int:
        """Bytes. On a CPU, those of the whole process, without the files that it has mapped."""
        return resident_bytes()

    def total_memory(self) -> int | None:
        """Bytes. None for a CPU, whose memory is not any one stage's."""
        return None

    def is_the_host(self) -> bool:
        """Whether its tensors can be read on the host as they are, with no copy and no wait."""
        return False

    def checked(self) -> AbstractContextManager[Any]:
        """The race checker, where the back end has one and it is switched on."""
        return nullcontext()

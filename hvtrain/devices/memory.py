"""Which simulated device each storage is on, and which streams have touched it."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.devices.streams import SimulatedStream, StreamRaceError


class Access(NamedTuple):
    stream: SimulatedStream
    tick: int
    verb: str
    operation: str

    def __str__(self) -> str:
        return f"{self.operation} {self.verb} it on stream '{self.stream.name}'"


class UnorderedAccessError(StreamRaceError):
    def __init__(self, earlier: Access, later: Access, remedy: str) -> None:
        super().__init__(f"race on one tensor: {earlier}, then {later}, in no order; {remedy}")
        self.earlier = earlier
        self.later = later
        self.remedy = remedy


class Allocation:
    """A block as CUDA's caching allocator sees it: it returns to the stream that allocated it."""

    def __init__(self, device: Any, stream: SimulatedStream) -> None:
        self.device = device
        self.stream = stream
        self.recorded: set[SimulatedStream] = set()
        self._write: Access | None = None
        self._reads: dict[SimulatedStream, Access] = {}

    def access(
        self, stream: SimulatedStream, operation: str, *, write: bool, tick: int | None = None
    ) -> None:
        """`tick` dates an access that is declared late, after events have been recorded."""
        tick = tick or stream.clock[stream]
        now = Access(stream, tick, "writes" if write else "reads", operation)
        for earlier in self._accesses(with_reads=write):
            if earlier.stream is not stream and not stream.follows(earlier.stream, earlier.tick):
                wait = f"'{stream.name}' must wait for an event of '{earlier.stream.name}'"
                raise UnorderedAccessError(earlier, now, wait)
        if write:
            self._write = now
            self._reads = {}
        else:
            self._reads[stream] = now

    def free(self) -> None:
        if self._unprotected():
            self.stream.freed.append(self)

    def reuse(self, operation: str) -> None:
        if unprotected := self._unprotected():
            earlier = unprotected[0]
            now = Access(self.stream, 0, "reuses, after it was freed,", operation)
            call = f"call record_stream('{earlier.stream.name}') before freeing it"
            raise UnorderedAccessError(earlier, now, call)

    def _accesses(self, *, with_reads: bool) -> list[Access]:
        accesses = []
        if self._write is not None:
            accesses.append(self._write)
        if with_reads:
            accesses.extend(self._reads.values())
        return accesses

    def _unprotected(self) -> list[Access]:
        return [
            access
            for access in self._accesses(with_reads=True)
            if access.stream is not self.stream
            and access.stream not in self.recorded
            and not self.stream.follows(access.stream, access.tick)
        ]


_allocations: dict[int, tuple[Allocation, weakref.ref[Any]]] = {}


def allocation_of(tensor: Tensor) -> Allocation | None:
    """None for a tensor on the host."""
    if not _allocations or tensor.layout is not torch.strided:
        return None
    if (entry := _allocations.get(id(tensor.untyped_storage()))) is None:
        return None
    allocation, _ = entry
    return allocation


def allocate(tensor: Tensor, device: Any, stream: SimulatedStream, operation: str) -> Allocation:
    while stream.freed:
        stream.freed.pop().reuse(operation)
    storage = tensor.untyped_storage()
    key = id(storage)
    allocation = Allocation(device, stream)
    live = _allocations  # bound here, because module globals are gone at interpreter exit
    live[key] = allocation, weakref.ref(storage, lambda _: live.pop(key)[0].free())
    return allocation

"""Simulated streams and events: vector clocks, virtual time, and copies that run late."""

import weakref
from typing import Any

from torch import Tensor

from hvtrain.internals import no_dispatch


class StreamRaceError(RuntimeError):
    """Two accesses to one tensor that no event orders, or another misuse that CUDA allows."""


class Host:
    """The issuing thread. No work starts before the host has issued it."""

    time = 0.0
    outruns_devices = False  # under the checker, no event completes until the host waits for it


class LateCopy:
    """A copy that runs only when something waits for it, and does not keep its source alive."""

    def __init__(self, source: Tensor, target: Tensor) -> None:
        self._storage = weakref.ref(source.untyped_storage())
        self._layout = (source.storage_offset(), source.shape, source.stride())
        self.target: Tensor | None = target.data  # .data: filling it is no in-place edit
        self.retained: Tensor | None = None

    def reads(self, tensor: Tensor) -> bool:
        return self._storage() is tensor.untyped_storage()

    def run(self) -> None:
        storage = self._storage()
        target = self.target
        self.target = self.retained = None
        if target is None or storage is None:  # a freed source leaves the poison in place
            return
        with no_dispatch():
            target.copy_(target.new_empty(0).set_(storage, *self._layout))


class SimulatedEvent:
    def __init__(self) -> None:
        self.clock: dict[SimulatedStream, int] | None = None
        self.time = 0.0
        self.copies: list[LateCopy] = []

    def recorded_clock(self) -> dict["SimulatedStream", int]:
        if self.clock is None:
            raise StreamRaceError("waited for an event that was never recorded")
        return self.clock

    def query(self) -> bool:
        if not Host.outruns_devices:
            self.synchronize()
            return True
        return all(tick <= stream.seen_by_host for stream, tick in self.recorded_clock().items())

    def synchronize(self) -> None:
        for stream, tick in self.recorded_clock().items():
            if tick > stream.seen_by_host:
                stream.seen_by_host = tick
        Host.time = max(Host.time, self.time)
        for copy in self.copies:
            copy.run()


class SimulatedStream:
    """PyTorch's operations run as they are issued; only a copy stream can fall behind."""

    def __init__(self, name: str, *, lazy: bool = False) -> None:
        self.name = name
        self.clock = {self: 1}
        self.seen_by_host = 0
        self.time = 0.0
        self.freed: list[Any] = []  # the checker's record of memory that this stream may reuse
        self._lazy = lazy
        self._copies: list[LateCopy] = []

    def record_event(self) -> SimulatedEvent:
        event = SimulatedEvent()
        event.clock = self.clock.copy()
        event.time = self.time
        if self._copies:
            self._copies = [copy for copy in self._copies if copy.target is not None]
            event.copies = list(self._copies)
        self.clock[self] += 1
        return event

    def wait_event(self, event: SimulatedEvent) -> None:
        for stream, tick in event.recorded_clock().items():
            if tick > self.clock.get(stream, 0):
                self.clock[stream] = tick
        self.time = max(self.time, event.time)
        for copy in event.copies:
            if copy not in self._copies:
                self.enqueue(copy)

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def enqueue(self, copy: LateCopy) -> None:
        if self._lazy:
            self._copies.append(copy)
        else:
            copy.run()

    def retain(self, tensor: Tensor) -> None:
        for copy in self._copies:
            if copy.target is not None and copy.reads(tensor):
                copy.retained = tensor

    def spend(self, seconds: float) -> None:
        self.time = max(self.time, Host.time) + seconds

    def follows(self, stream: "SimulatedStream", tick: int) -> bool:
        """Whether work issued here now must run after what `stream` did at `tick`."""
        return tick <= max(self.clock.get(stream, 0), stream.seen_by_host)


def barrier(first: SimulatedStream, second: SimulatedStream) -> None:
    """What `first` is given from now on runs after all that `second` has been given."""
    first.wait_event(second.record_event())

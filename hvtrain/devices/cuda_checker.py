"""The race checker for real CUDA streams: each has a simulated twin that keeps its vector clock.

PyTorch's GPU trace reports every event and wait, those of autograd and NCCL too. It names a stream
by its handle, which is 0 for every device's default stream, so those count as one stream.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from hvtrain.devices.checker import Operands, RaceChecker, takes_only_a_layout, tensors_in
from hvtrain.devices.memory import Allocation
from hvtrain.devices.patching import intercepted
from hvtrain.devices.streams import SimulatedEvent, SimulatedStream, barrier
from hvtrain.internals import COPY_OPERATORS, activate_gpu_trace, current_node, gpu_trace


class CudaRaceChecker(RaceChecker):
    def __init__(self) -> None:
        super().__init__(cost=None, strict=False)
        self._host = SimulatedStream("host")
        self._streams: dict[int, SimulatedStream] = {}
        self._events: dict[int, SimulatedEvent] = {}
        self._allocations: weakref.WeakKeyDictionary[Any, Allocation] = weakref.WeakKeyDictionary()
        self._issued_at: dict[SimulatedStream, int] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        callbacks: list[tuple[Any, Callable[..., None]]] = [
            (gpu_trace.EventRecordCallbacks, self._record),
            (gpu_trace.EventWaitCallbacks, self._wait),
            (gpu_trace.EventDeletionCallbacks, self._forget),
            (gpu_trace.EventSynchronizationCallbacks, self._event_done),
            (gpu_trace.StreamSynchronizationCallbacks, self._stream_done),
            (gpu_trace.DeviceSynchronizationCallbacks, self._all_done),
        ]
        activate_gpu_trace()
        with ExitStack() as stack:
            for registry, callback in callbacks:
                registry.add_callback(callback)
                stack.callback(registry.callback_list.remove, callback)
            # The trace leaves out polling, which orders work as well as a wait does.
            stack.enter_context(intercepted(torch.cuda.Event, "query", self._polled))
            stack.enter_context(intercepted(torch.cuda.Stream, "query", self._polled))
            stack.enter_context(self)
            yield

    def handle_of(self, tensor: Tensor) -> int | None:
        """The current stream of the tensor's device; None on the host."""
        if not tensor.is_cuda:
            return None
        return torch.cuda.current_stream(tensor.device).cuda_stream

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.record_stream.default:
            self._allocation(args[0]).recorded.add(self._stream(_handle(args[1])))
            return func(*args, **(kwargs or {}))
        # An operation may itself record events and wait for them, as a blocking copy does.
        self._issued_at = {stream: stream.clock[stream] for stream in list(self._streams.values())}
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _run(self, name: str, operands: Operands, result: Any) -> None:
        operands = [(tensor, write) for tensor, write in operands if _has_memory(tensor)]
        made = [tensor for tensor in tensors_in(result) if _has_memory(tensor)]
        # A copy runs on its source's stream, and its source is its last operand.
        last_first = [tensor for tensor, _ in reversed(operands)]
        handles = [self.handle_of(tensor) for tensor in last_first + made]
        streams = [self._stream(handle) for handle in handles if handle is not None]
        if streams:
            stream = streams[0]
            tick = self._issued_at.get(stream, 1)
        else:
            stream = self._host
            tick = None
        if not takes_only_a_layout(name):
            for tensor, write in operands:
                if self._matters(tensor, stream, write):
                    self._access(self._allocation(tensor), stream, name, write, tick)
        for tensor in made:
            is_new = tensor.untyped_storage() not in self._allocations
            if is_new and self._matters(tensor, stream, write=True):
                allocation = self._allocate(tensor, name)
                if "empty" not in name:
                    self._access(allocation, stream, name, True, tick)
        if not streams:
            self._host.synchronize()  # whatever is issued later follows what the host has done
        elif name in COPY_OPERATORS:
            for other in set(streams) - {stream}:
                barrier(other, stream)  # a copy between devices holds up the streams of both

    def _matters(self, tensor: Tensor, stream: SimulatedStream, write: bool) -> bool:
        """Host memory does only once a device has written it."""
        on_device = self.handle_of(tensor) is not None
        known = tensor.untyped_storage() in self._allocations
        return on_device or known or (write and stream is not self._host)

    def _access(
        self, memory: Allocation, stream: SimulatedStream, name: str, write: bool, tick: int | None
    ) -> None:
        memory.access(stream, name, write=write, tick=tick)
        if current_node() is not None:
            memory.recorded.add(stream)  # autograd calls record_stream where no mode can see it

    def _allocation(self, tensor: Tensor) -> Allocation:
        """Memory from before the checker has no known owner, so its release is not checked."""
        return self._allocations.setdefault(tensor.untyped_storage(), Allocation(None, self._host))

    def _allocate(self, tensor: Tensor, name: str) -> Allocation:
        if (handle := self.handle_of(tensor)) is None:
            return self._allocation(tensor)  # the pinned allocator waits for copies by itself
        stream = self._stream(handle)
        storage = tensor.untyped_storage()
        while stream.freed:
            stream.freed.pop().reuse(name)
        self._allocations[storage] = allocation = Allocation(tensor.device, stream)
        weakref.finalize(storage, allocation.free)
        return allocation

    def _stream(self, handle: int) -> SimulatedStream:
        if handle not in self._streams:
            self._streams[handle] = SimulatedStream(f"{handle:#x}" if handle else "default")
        return self._streams[handle]

    def _record(self, event: int, stream: int) -> None:
        self._events[event] = self._stream(stream).record_event()

    def _wait(self, event: int, stream: int) -> None:
        if event in self._events:
            self._stream(stream).wait_event(self._events[event])

    def _forget(self, event: int) -> None:
        self._events.pop(event, None)

    def _event_done(self, event: int) -> None:
        if event in self._events:
            self._events[event].synchronize()

    def _stream_done(self, stream: int) -> None:
        self._stream(stream).synchronize()

    def _all_done(self) -> None:
        for stream in list(self._streams.values()):
            stream.synchronize()

    def _polled(self, query: Callable[[Any], bool], subject: Any) -> bool:
        if done := query(subject):
            if isinstance(subject, torch.cuda.Event):
                self._event_done(subject.cuda_event)
            else:
                self._stream_done(subject.cuda_stream)
        return done


def _handle(stream: Any) -> int:
    """A dispatch mode is given a plain `torch.Stream`."""
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    ).cuda_stream


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta and tensor.numel() > 0

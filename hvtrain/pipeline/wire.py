"""One direction of one boundary between two ranks.

A message is a header of fixed size, then the description if it did not fit in there, then the
tensors packed into one buffer. Only the job's own ranks are on the other end, and a description
is unpickled only after its header has been checked.
"""

import math
import pickle
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.comm.engine import Messenger, ProtocolError, Sending
from hvtrain.comm.exchange import as_bytes
from hvtrain.comm.progress import Progress
from hvtrain.devices.base import Event
from hvtrain.devices.worker import Worker
from hvtrain.pipeline.plan import PeerAbortedError

_HEADER_BYTES = 2048  # small enough for MPI to send without a handshake
_FIELDS = struct.Struct("<7q")
_ROOM = _HEADER_BYTES - _FIELDS.size
_ALIGNMENT = 16
# A receive accepts a short message in silence, so a payload ends in zeros that must replace this.
_UNWRITTEN = b"\xa5" * _ALIGNMENT
_DTYPE_NAMES = {dtype: name for name, dtype in vars(torch).items() if type(dtype) is torch.dtype}


class _Header(NamedTuple):
    serial: int  # of the pass, which counts evaluations and replays too
    step: int
    microbatch: int
    microbatches: int
    aborted: int
    description_bytes: int
    payload_bytes: int

    def place(self) -> str:
        return (
            f"step {self.step} (pass {self.serial}), "
            f"micro-batch {self.microbatch} of {self.microbatches}"
        )


class _End:
    def __init__(
        self, messenger: Messenger, peer: int, tag: int, worker: Worker, progress: Progress
    ) -> None:
        self._messenger, self._peer = messenger, peer
        # Apart, because after a lost body Gloo would abort on receiving a header in its place.
        self._head_tag, self._body_tag = 2 * tag, 2 * tag + 1
        self._worker, self._device, self._progress = worker, worker.device, progress
        self.begin(0, 0, 0, used=False)

    def begin(self, serial: int, step: int, microbatches: int, *, used: bool = True) -> None:
        self._serial, self._step, self._microbatches, self._next = serial, step, microbatches, 0
        # One even with no data, or a peer that has some would wait for ever.
        self._messages = max(microbatches, 1) if used else 0

    def _remaining(self) -> int:
        return self._messages - self._next

    def _next_place(self) -> tuple[int, int, int, int]:
        return self._serial, self._step, self._next, self._microbatches


class Sender(_End):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stream = self._device.new_stream(for_copies=True)
        self._outbox: deque[tuple[Event | None, list[Tensor]]] = deque()
        self._posted: deque[Sending] = deque()
        zeros = self._device.place(torch.zeros(_ALIGNMENT, dtype=torch.uint8))
        self._zeros = [zeros[:count] for count in range(_ALIGNMENT + 1)]

    def send(self, tensors: Sequence[Tensor], note: Any) -> None:
        """Call with the worker active. Returns at once."""
        description = pickle.dumps((note, [(_DTYPE_NAMES[t.dtype], *t.shape) for t in tensors]))
        payload, ready = self._stage(self._pack(tensors))
        self._queue(ready, description, payload)

    def abort(self) -> None:
        while self._remaining():
            self._queue(None, b"", None)

    def post(self, *, block: bool) -> None:
        """Hand MPI or Gloo what is ready. They know nothing of streams, so they get no more."""
        while self._outbox:
            ready, buffers = self._outbox[0]
            if ready is not None and not ready.query():
                if not block:
                    break
                ready.synchronize()
            self._outbox.popleft()
            for index, buffer in enumerate(buffers):
                tag = self._body_tag if index else self._head_tag
                self._device.hand_over(buffer, knows_streams=False)
                self._posted.append(self._messenger.send(buffer, self._peer, tag))
        while self._posted and self._posted[0].done():
            self._posted.popleft().result()

    def finish(self) -> None:
        with self._progress.waiting("send", (self._peer,)):
            while self._posted:
                self._posted.popleft().result()

    def _pack(self, tensors: Sequence[Tensor]) -> Tensor:
        parts = []
        for tensor in tensors:
            parts.append(as_bytes(tensor))
            if padding := -tensor.nbytes % _ALIGNMENT:
                parts.append(self._zeros[padding])
        return torch.cat([*parts, self._zeros[_ALIGNMENT]])

    def _stage(self, packed: Tensor) -> tuple[Tensor, Event]:
        if self._messenger.takes_device_memory or self._device.is_the_host():
            return packed, self._worker.stream.record_event()
        # The copy must not start before the tensors have been computed and packed.
        self._stream.wait_event(self._worker.stream.record_event())
        with self._device.use(self._stream):
            staged = self._device.copy_to_host(packed)
        # `packed` is dropped on return, while the copy is pending.
        self._device.record_stream(packed, self._stream)
        return staged, self._stream.record_event()

    def _queue(self, ready: Event | None, description: bytes, payload: Tensor | None) -> None:
        sizes = len(description), 0 if payload is None else payload.numel()
        fields = _FIELDS.pack(*self._next_place(), payload is None, *sizes)
        head = fields + description[:_ROOM].ljust(_ROOM, b"\0")
        buffers = [_as_tensor(bytearray(part)) for part in (head, description[_ROOM:]) if part]
        self._outbox.append((ready, buffers if payload is None else [*buffers, payload]))
        self._next += 1
        self.post(block=False)


class Receiver(_End):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._unread_bytes = 0
        self._head = bytearray(_HEADER_BYTES)
        self._head_buffer = _as_tensor(self._head)

    def receive(self) -> tuple[list[Tensor], Any]:
        """Call with the worker active."""
        description = self._read_header()
        if description is None:
            raise PeerAbortedError
        payload = self._read_payload(on_device=self._messenger.takes_device_memory)
        note, layouts = pickle.loads(description)
        tensors, offset = [], 0
        for name, *shape in layouts:
            dtype = getattr(torch, name)
            size = dtype.itemsize * math.prod(shape)
            part = payload[offset : offset + size].view(dtype).view(shape)
            # A copy each, so that editing one in place leaves the others' versions alone.
            tensors.append(self._device.upload(part))
            offset += size + -size % _ALIGNMENT
        return tensors, note

    def drain(self) -> None:
        """Discard the rest of this pass's messages, using no device memory."""
        while self._unread_bytes or self._remaining():
            if self._unread_bytes:
                self._read_payload(on_device=False)
            else:
                self._read_header()

    def _read_header(self) -> bytearray | None:
        self._read_into(self._head_buffer, self._head_tag)
        header = _Header._make(_FIELDS.unpack_from(self._head))
        if header[:3] != self._next_place()[:3]:
            expected = _Header(*self._next_place(), 0, 0, 0).place()
            raise ProtocolError(
                f"expected {expected}, but rank {self._peer} sent {header.place()}", self._peer
            )
        self._next += 1
        self._unread_bytes, self._messages = header.payload_bytes, max(header.microbatches, 1)
        description = self._head[_FIELDS.size : _FIELDS.size + header.description_bytes]
        if header.description_bytes > _ROOM:
            rest = bytearray(header.description_bytes - _ROOM)
            self._read_into(_as_tensor(rest), self._body_tag)
            description += rest
        # If the counts differ, the pass is given up, and the verdict says why.
        usable = not header.aborted and header.microbatches == self._microbatches
        return description if usable else None

    def _read_payload(self, *, on_device: bool) -> Tensor:
        if on_device:
            device = self._device.torch_device
            buffer = torch.empty(self._unread_bytes, dtype=torch.uint8, device=device)
            # The allocator may have given us memory that queued kernels still use.
            self._worker.stream.synchronize()
            self._device.hand_over(buffer, knows_streams=False)
        else:
            buffer = self._device.host_buffer(self._unread_bytes)
            tail = buffer.numpy().data[-_ALIGNMENT:]
            tail[:] = _UNWRITTEN
        self._read_into(buffer, self._body_tag)
        self._unread_bytes = 0
        if not on_device and tail == _UNWRITTEN:
            raise ProtocolError(
                f"got a message from rank {self._peer} that is shorter than the {len(buffer)} "
                f"bytes announced for step {self._step}",
                self._peer,
            )
        return buffer

    def _read_into(self, buffer: Tensor, tag: int) -> None:
        with self._progress.waiting("receive", (self._peer,)):
            self._messenger.receive(buffer, self._peer, tag)()


def _as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)

"""Numbered messages from one rank to another, on the host.

A message is a header, a description, a payload and the header backwards. Both ends know the longest
message so far, so a receive is posted before its message is sent. A longer one is announced first.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hvtrain.comm.backends.base import Wait, Wire
from hvtrain.comm.progress import Progress, Waiting

ALIGNMENT = 16
_HEADER = struct.Struct("<8q")
_FIRST_CAPACITY = 2048  # small enough for MPI to send without a handshake
_LARGEST_CAPACITY = 2**30


class ProtocolError(Exception):
    """Two ranks disagree on what comes next, so their wire cannot be used again."""

    def __init__(self, message: str, peer: int) -> None:
        super().__init__(message)
        self.peer = peer


class _Header(NamedTuple):
    serial: int  # of the pass, which counts evaluations and replays too
    step: int
    microbatch: int
    microbatches: int
    tag: int
    aborted: int
    payload_start: int
    size: int


class Message(NamedTuple):
    buffer: Tensor
    memory: memoryview  # the same bytes
    payload_start: int

    @property
    def description(self) -> memoryview:
        return self.memory[_HEADER.size : self.payload_start]


class Mailbox:
    """One end of one direction. In each pass it carries a message for every micro-batch."""

    def __init__(
        self, wire: Wire, peer: int, tag: int, progress: Progress, allocate: Callable[[int], Tensor]
    ) -> None:
        self.wire = wire
        self.peer = peer
        self._tag = tag
        self._progress = progress
        self._allocate = allocate
        self._capacity = _FIRST_CAPACITY
        self._posted: tuple[Tensor, Wait] | None = None
        self.begin(0, 0, 0, used=False)

    def begin(self, serial: int, step: int, microbatches: int, *, used: bool) -> None:
        self._pass = serial, step
        self._microbatches = microbatches
        self._next = 0
        self._messages = 0
        if used:  # one even with no data, or a peer that has some would wait for ever
            self._messages = max(microbatches, 1)
        self.counts_differ = False  # if so, the pass is given up, and the step's status says why

    @property
    def remaining(self) -> int:
        return self._messages - self._next

    def waiting(self, call: str) -> Waiting:
        return self._progress.waiting(call, (self.peer,))

    def compose(self, description: bytes, payload_bytes: int = 0) -> Message:
        """A message whose payload the caller fills in before `post`."""
        start = _HEADER.size + aligned(len(description))
        buffer = self._allocate(start + payload_bytes + _HEADER.size)
        memory = buffer.numpy().data
        memory[_HEADER.size : _HEADER.size + len(description)] = description
        return Message(buffer, memory, start)

    def post(self, message: Message, *, aborted: bool = False) -> None:
        buffer, memory, start = message
        size = len(memory)
        place = *self._pass, self._next, self._microbatches
        header = _HEADER.pack(*place, self._tag, aborted, start, size)
        memory[: _HEADER.size] = header
        memory[-_HEADER.size :] = header[::-1]
        self._next += 1
        if size > self._capacity:
            self._grow(size)
            self.wire.send(torch.frombuffer(bytearray(header), dtype=torch.uint8))
        self.wire.send(buffer)

    def abort(self) -> None:
        """Send what the peer still waits for, as messages that tell it to give up."""
        while self.remaining:
            self.post(self.compose(b""), aborted=True)

    def prefetch(self) -> None:
        if self._posted is None and self.remaining:
            self._posted = self._start_receive(self._capacity)

    def take(self) -> Message | None:
        """The next message, or None if the peer has given the pass up."""
        posted = self._posted or self._start_receive(self._capacity)
        self._posted = None
        message, header = self._read(*posted)
        if header.size > self._capacity:
            self._grow(header.size)
            with self.waiting("receive"):  # the wire is lost if this allocation fails
                posted = self._start_receive(max(header.size, self._capacity))
            message, header = self._read(*posted)
        # A receive accepts a short message in silence.
        if message.memory[header.size - _HEADER.size : header.size] != _HEADER.pack(*header)[::-1]:
            raise ProtocolError(
                f"got a message from rank {self.peer} that is shorter than the {header.size} "
                f"bytes announced for step {header.step}",
                self.peer,
            )
        self._next += 1
        self._messages = max(header.microbatches, 1)
        self.counts_differ = header.microbatches != self._microbatches
        if header.aborted:
            return None
        return message

    def _start_receive(self, size: int) -> tuple[Tensor, Wait]:
        buffer = self._allocate(size)
        with self.waiting("receive"):  # Gloo raises here if the peer is gone
            return buffer, self.wire.receive(buffer)

    def _read(self, buffer: Tensor, wait: Wait) -> tuple[Message, _Header]:
        with self.waiting("receive"):
            wait()
        header = _Header._make(_HEADER.unpack_from(memory := buffer.numpy().data))
        if header[:3] != (*self._pass, self._next):
            expected = _place(*self._pass, self._next, self._microbatches)
            message = f"expected {expected}, but rank {self.peer} sent {_place(*header[:4])}"
            raise ProtocolError(message, self.peer)
        return Message(buffer, memory, header.payload_start), header

    def _grow(self, size: int) -> None:
        self._capacity = min(aligned(size + size // 4), _LARGEST_CAPACITY)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _place(serial: int, step: int, microbatch: int, microbatches: int) -> str:
    return f"step {step} (pass {serial}), micro-batch {microbatch} of {microbatches}"

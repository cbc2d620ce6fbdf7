"""A device with a compute stream of its own, and the protocol that moves tensors between two."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.devices.base import Device, Event, Stream


class InFlight(NamedTuple):
    tensors: list[Tensor]
    copied: Event


class Worker:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.stream = device.new_stream()

    def active(self) -> AbstractContextManager[Any]:
        return self.device.use(self.stream)

    def enter(self) -> None:
        # The caller's stream wrote the weights and the batch.
        self.stream.wait_event(self.device.current_stream().record_event())

    def leave(self) -> None:
        # The caller's stream will read the gradients and outputs.
        self.device.current_stream().wait_event(self.stream.record_event())

    @contextmanager
    def lend(self, tensors: Sequence[Tensor], stream: Stream) -> Iterator[None]:
        """A block that reads the worker's results on another stream, while the worker goes on."""
        # The reading must not start before they have been computed.
        stream.wait_event(self.stream.record_event())
        with self.device.use(stream):
            yield
        for tensor in tensors:
            # The worker may drop the tensor, and reuse its memory, while the reading is pending.
            self.device.record_stream(tensor, stream)

    def take(self, in_flight: InFlight) -> list[Tensor]:
        """Tensors that another stream is filling."""
        # Waiting here, not when they set out, lets the worker do other things in the meantime.
        self.stream.wait_event(in_flight.copied)
        for tensor in in_flight.tensors:
            # It belongs to that stream, which would reuse it while the worker still reads.
            self.device.record_stream(tensor, self.stream)
        return in_flight.tensors


class Link:
    """Carries tensors one way between two workers, holding up neither's compute stream.

    source's compute   [ make ]-+-[ goes on ... ]
    copy streams                +-[ copy ]-+
    target's compute   [ other work ... ]--+-[ use ]
    """

    def __init__(self, source: Worker, target: Worker, *, through_host: bool = False) -> None:
        self.source = source
        self.target = target
        self._through_host = through_host
        # A copy between devices holds up the current stream of both, so each has one to spare.
        self._outgoing = source.device.new_stream(for_copies=True)
        if source.device is target.device:
            self._incoming = self._outgoing
        else:
            self._incoming = target.device.new_stream(for_copies=True)

    def send(self, tensors: Sequence[Tensor]) -> InFlight:
        with self.source.lend(tensors, self._outgoing), self.target.device.use(self._incoming):
            copies = [self._copy(tensor) for tensor in tensors]
        # The target waits for this event, and only when it needs the tensors.
        return InFlight(copies, self._incoming.record_event())

    def receive(self, in_flight: InFlight) -> list[Tensor]:
        return self.target.take(in_flight)

    def _copy(self, tensor: Tensor) -> Tensor:
        if self._through_host:
            return self.target.device.upload(self.source.device.read(tensor))
        return self.target.device.copy_from(tensor, self.source.device)

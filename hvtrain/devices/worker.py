"""A device with a compute stream of its own, and the protocol that moves tensors between two."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.devices.base import Device, Event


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


class InFlight(NamedTuple):
    tensors: list[Tensor]
    copied: Event


class Link:
    """Carries tensors one way between two workers, holding up neither's compute stream."""

    def __init__(self, source: Worker, target: Worker, *, through_host: bool = False) -> None:
        self.source, self.target = source, target
        self._through_host = through_host
        # A copy between devices holds up the current stream of both, so each has one to spare.
        self._outgoing = source.device.new_stream(for_copies=True)
        one_device = source.device is target.device
        self._incoming = self._outgoing if one_device else target.device.new_stream(for_copies=True)

    def send(self, tensors: Sequence[Tensor]) -> InFlight:
        source, target = self.source.device, self.target.device
        # The copy must not start before its source has been computed.
        self._outgoing.wait_event(self.source.stream.record_event())
        with source.use(self._outgoing), target.use(self._incoming):
            copies = [self._copy(tensor) for tensor in tensors]
        for tensor in tensors:
            # The producer may drop the tensor, and reuse its memory, while the copy is pending.
            source.record_stream(tensor, self._outgoing)
        return InFlight(copies, self._incoming.record_event())

    def receive(self, in_flight: InFlight) -> list[Tensor]:
        # Waiting here, not in `send`, lets the consumer do its other work in the meantime.
        self.target.stream.wait_event(in_flight.copied)
        for tensor in in_flight.tensors:
            # It belongs to the copy stream, which would reuse it while the consumer still reads.
            self.target.device.record_stream(tensor, self.target.stream)
        return in_flight.tensors

    def _copy(self, tensor: Tensor) -> Tensor:
        if self._through_host:
            return self.target.device.upload(self.source.device.read(tensor))
        return self.target.device.copy_from(tensor, self.source.device)

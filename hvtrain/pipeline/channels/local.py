"""A channel between two stages of one rank: a copy, on streams of its own."""

from hvtrain.devices.worker import InFlight, Link, Worker
from hvtrain.pipeline.channels.base import Channel, Label, Parcel
from hvtrain.trace.observer import Crossing


class LocalChannel(Channel):
    def __init__(self, source: Worker, target: Worker, *, through_host: bool) -> None:
        super().__init__(source, target)
        self._link = Link(source, target, through_host=through_host)
        self.in_flight: dict[Crossing, tuple[InFlight, Label]] = {}

    def put(self, crossing: Crossing, parcel: Parcel, *, wait: bool) -> None:
        in_flight = self._link.send(parcel.tensors)
        if wait:
            in_flight.copied.synchronize()
        self.in_flight[crossing] = in_flight, parcel.label

    def get(self, crossing: Crossing) -> Parcel:
        in_flight, label = self.in_flight.pop(crossing)
        return Parcel(self._link.receive(in_flight), label, None)

"""All of this rank's channels. Every tensor that passes between stages goes through here."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from hvtrain.comm.progress import Progress
from hvtrain.devices.worker import InFlight, Worker
from hvtrain.pipeline.channels.base import Channel, Label
from hvtrain.pipeline.channels.device import DeviceChannel
from hvtrain.pipeline.channels.local import LocalChannel
from hvtrain.pipeline.channels.remote import RemoteChannel
from hvtrain.trace.observer import Crossing, Observer
from hvtrain.tree import SINGLE_TENSOR

Edge = tuple[int, int]  # from one stage to another


class Router:
    """`workers` holds this rank's stages, and `remote` its channels to the others."""

    def __init__(
        self,
        workers: dict[int, Worker],
        remote: dict[Edge, RemoteChannel],
        through_host: set[Edge],
        progress: Progress,
    ) -> None:
        self._workers = workers
        self._through_host = through_host
        self._progress = progress
        self._remote = remote
        self._outgoing = [channel for edge, channel in remote.items() if edge[0] in workers]
        self._local: dict[Edge, LocalChannel] = {}
        self._observer = Observer()
        self._between_devices = [c for c in remote.values() if isinstance(c, DeviceChannel)]
        self.sends_from_devices = bool(self._between_devices)
        # Under MPI, no event tells when a send has ended.
        self.can_follow_transfers = all(c.knows_streams for c in self._between_devices)

    def begin(self, observer: Observer, step: int, microbatches: int, *, training: bool) -> None:
        self._observer = observer
        self._progress.passes += 1
        for (source, target), channel in self._remote.items():
            used = training or source < target
            channel.mailbox.begin(self._progress.passes, step, microbatches, used=used)

    def send(self, crossing: Crossing, tensors: Sequence[Tensor], label: Label) -> None:
        self._channel(crossing[:2]).send(crossing, tensors, label, self._observer)

    def expect(self, edge: Edge) -> None:
        if edge in self._remote:
            self._remote[edge].expect()

    def receive(self, crossing: Crossing) -> tuple[list[Tensor], Label]:
        if crossing[:2] in self._remote:
            self.poll(block=True)  # the peer may need our sends before it can answer
        return self._channel(crossing[:2]).receive(crossing, self._observer)

    def move(self, crossing: Crossing, tensor: Tensor, name: str) -> Tensor:
        """Send and receive one tensor between two stages of this rank."""
        with self._workers[crossing.source].active():
            self.send(crossing, [tensor], Label(name, SINGLE_TENSOR))
        with self._workers[crossing.target].active():
            return self.receive(crossing)[0][0]

    def poll(self, *, block: bool = False) -> None:
        for channel in self._outgoing:
            # Beside a wire that may block, no send may fall behind its place in the order.
            channel.poll(block=block or self.sends_from_devices)

    def follow_transfers(self) -> None:
        """Order the stages' further work, and so any allreduce, after all transfers so far."""
        for channel in self._between_devices:
            channel.worker.take(InFlight([], channel.stream.record_event()))

    @contextmanager
    def between_transfers(self) -> Iterator[None]:
        """Around work that has collectives in it. Beside a transfer, NCCL could deadlock."""
        self.follow_transfers()
        try:
            yield
        finally:
            for channel in self._between_devices:
                with channel.worker.lend([], channel.stream):
                    pass  # the channel's stream now waits for that work

    def end(self, unreceived: Iterable[Edge] = ()) -> None:
        """Finish the protocol, however far the pass got, so that no peer is left waiting.

        `unreceived` lists the receives that were still to be posted, in their order.
        """
        self.poll(block=True)
        for channel in self._outgoing:
            channel.mailbox.abort()
        # A peer with another number of micro-batches follows another order, and may be blocked in
        # a send. Its first message showed that, so only that channel can be carrying tensors.
        for channel in self._remote.values():
            if channel.mailbox.counts_differ:
                _drain(channel)
        for edge in unreceived:
            if edge in self._remote:
                self._remote[edge].discard()
        for channel in self._remote.values():
            _drain(channel)
        for channel in self._outgoing:
            channel.finish_sends()
        for local in self._local.values():
            local.in_flight.clear()
        self._observer = Observer()

    def wait_for_devices(self) -> None:
        """After `end`. Nothing that was received may be trusted until this has returned."""
        self._progress.follow_devices(block=True)
        for channel in self._remote.values():
            channel.confirm()

    def _channel(self, edge: Edge) -> Channel:
        if edge not in self._remote and edge not in self._local:
            source, target = (self._workers[stage] for stage in edge)
            self._local[edge] = LocalChannel(
                source, target, through_host=edge in self._through_host
            )
        return self._remote.get(edge) or self._local[edge]


def _drain(channel: RemoteChannel) -> None:
    channel.discard()
    while channel.mailbox.remaining:
        channel.discard()

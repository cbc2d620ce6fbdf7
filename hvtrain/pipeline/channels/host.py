"""A channel between ranks by way of the host, over MPI or Gloo."""

from collections import deque

from hvtrain.comm.mailbox import Mailbox, Message
from hvtrain.devices.base import Event
from hvtrain.devices.worker import Worker
from hvtrain.errors import PeerAbortedError
from hvtrain.pipeline.channels.base import Parcel
from hvtrain.pipeline.channels.remote import Description, RemoteChannel
from hvtrain.trace.observer import Crossing


class HostChannel(RemoteChannel):
    def __init__(self, worker: Worker, mailbox: Mailbox) -> None:
        super().__init__(worker, mailbox)
        self._outbox: deque[tuple[Event, Message]] = deque()

    def put(self, crossing: Crossing, parcel: Parcel, *, wait: bool) -> None:
        tensors, description = self.describe(parcel)
        message = self.mailbox.compose(description.encode(), description.size)
        if self.device.is_the_host():
            self.pack(tensors, description, message.buffer, message.payload_start)
            self.mailbox.post(message)
            return
        packed = self.pack(tensors, description, self.new_buffer(description.size))
        with self.worker.lend([packed], self.stream):
            self.device.copy_to_host(packed, message.buffer[message.payload_start :][: len(packed)])
        self._outbox.append((self.stream.record_event(), message))
        self.poll(block=wait)

    def poll(self, *, block: bool) -> None:
        # MPI and Gloo know nothing of streams, so they get a message only once it is whole.
        while self._outbox and (block or self._outbox[0][0].query()):
            copied, message = self._outbox.popleft()
            copied.synchronize()
            self.mailbox.post(message)
        self.mailbox.wire.poll()

    def expect(self) -> None:
        self.mailbox.prefetch()

    def get(self, crossing: Crossing) -> Parcel:
        message = self.mailbox.take()
        if message is None or self.mailbox.counts_differ:
            raise PeerAbortedError
        self.mailbox.prefetch()
        description = Description.decode(message.description)
        return self.unpack(description, message.buffer, message.payload_start)

    def discard(self) -> None:
        if self.mailbox.remaining:
            self.mailbox.take()

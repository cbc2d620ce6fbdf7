"""A channel between ranks from device to device, over NCCL or a CUDA-aware MPI.

Such a wire has no tags and needs equal sizes, so a receive is posted only once the mailbox has
described it. Every described buffer is received, even in an abandoned pass.
"""

from collections import deque

from torch import Tensor

from hvtrain.comm.backends.base import Wire
from hvtrain.comm.mailbox import ALIGNMENT, Mailbox
from hvtrain.comm.progress import Progress
from hvtrain.devices.worker import InFlight, Worker
from hvtrain.errors import PeerAbortedError
from hvtrain.pipeline.channels.base import Parcel
from hvtrain.pipeline.channels.remote import Description, RemoteChannel
from hvtrain.trace.observer import Crossing


class DeviceChannel(RemoteChannel):
    def __init__(self, worker: Worker, mailbox: Mailbox, wire: Wire, progress: Progress) -> None:
        super().__init__(worker, mailbox)
        self._wire = wire
        self.knows_streams = wire.knows_streams
        self._progress = progress
        self._described: Description | None = None  # and not yet received, for want of memory
        self._arriving: deque[tuple[Description, InFlight]] = deque()

    def put(self, crossing: Crossing, parcel: Parcel, *, wait: bool) -> None:
        tensors, description = self.describe(parcel)
        message = self.mailbox.compose(description.encode())
        packed = self.pack(tensors, description, self.new_buffer(description.size or ALIGNMENT))
        self.mailbox.post(message)
        with self.worker.lend([packed], self.stream), self.mailbox.waiting("send"):
            self._wire.send(self._handed_over(packed, write=False))
        self._progress.issued(self.stream.record_event(), self.mailbox.waiting("send"))
        self._progress.follow_devices(block=wait)

    def poll(self, *, block: bool) -> None:
        self.mailbox.wire.poll()
        self._wire.poll()

    def finish_sends(self) -> None:
        super().finish_sends()
        with self.mailbox.waiting("send"):
            self._wire.flush()

    def confirm(self) -> None:
        with self.mailbox.waiting("transfer"):  # the cause may be the peer's death
            self._wire.confirm()

    def expect(self) -> None:
        if not self._start_receive() or self.mailbox.counts_differ:
            raise PeerAbortedError
        self.mailbox.prefetch()

    def get(self, crossing: Crossing) -> Parcel:
        description, in_flight = self._arriving.popleft()
        [buffer] = self.worker.take(in_flight)
        return self.unpack(description, buffer)

    def discard(self) -> None:
        self._arriving.clear()
        if self._described or self.mailbox.remaining:
            self._start_receive()
            self._arriving.clear()

    def _start_receive(self) -> bool:
        if self._described is None:
            if (message := self.mailbox.take()) is None:
                return False
            self._described = Description.decode(message.description)
        with self.device.use(self.stream):
            buffer = self.new_buffer(self._described.size or ALIGNMENT)
            with self.mailbox.waiting("receive"):
                self._wire.receive(self._handed_over(buffer, write=True))()
        arrived = self.stream.record_event()
        self._arriving.append((self._described, InFlight([buffer], arrived)))
        self._described = None
        self._progress.issued(arrived, self.mailbox.waiting("receive"))
        return True

    def _handed_over(self, buffer: Tensor, *, write: bool) -> Tensor:
        if not self._wire.knows_streams:
            # Queued kernels may still be filling the buffer, or using its memory.
            self.stream.synchronize()
        self.device.hand_over(buffer, write=write, knows_streams=self._wire.knows_streams)
        return buffer

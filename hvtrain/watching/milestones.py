"""Follow how far each device has got, since one that has failed can no longer be asked."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from hvtrain.comm.progress import Position, Progress
from hvtrain.watching.probes import Stages
from hvtrain.watching.streams import StreamChecks


class Milestones:
    def __init__(self, progress: Progress, stages: Stages, streams: StreamChecks) -> None:
        self._progress = progress
        self._stages = stages
        self._streams = streams

    @contextmanager
    def followed(self) -> Iterator[None]:
        self._progress.finished = self._progress.unfinished = None
        self._progress.forget_devices()
        try:
            yield
        finally:
            self._progress.forget_devices()  # a fault leaves events that nothing should wait for

    def pass_issued(self) -> None:
        """After the forward or backward pass that the position names."""
        if self._streams.checking:
            return  # polling an event would supply an order that the user's code lacks
        progress = self._progress
        devices = self._stages.devices
        position = progress.position
        if position.phase == "backward":
            devices = devices[::-1]
        for device in devices:
            stage = self._stages.of_device(device)
            progress.position = Position(position.phase, stage, position.microbatch)
            progress.issued(device.current_stream().record_event())
        progress.position = position

    def await_all(self, marked: AbstractContextManager[None]) -> None:
        """The verdict's read would wait as long, and could not say where a device stopped."""
        self._progress.at("device")
        with marked:
            self._progress.follow_devices(block=True)

"""What this rank is doing, how far its devices have got, and whom it waits for."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from hvtrain.comm.engine import Ranks
from hvtrain.comm.polling import raise_if_ended
from hvtrain.devices.base import Event


class Position(NamedTuple):
    phase: str
    stage: int | None = None
    microbatch: int | None = None


class Progress:
    """Written by the training thread with plain assignments, so another thread may read it."""

    def __init__(self) -> None:
        self.step = 0
        self.passes = 0
        self.position = Position("set-up")
        self.moves = 0
        self.waiting_in: str | None = None
        self.waiting_for: Ranks | None = None  # None: any rank that has not joined the call
        self.busy_depth = 0
        # A device runs behind the host, and can no longer be asked once it has failed.
        self.finished: Position | None = None
        self.unfinished: Position | None = None
        self._issued: deque[tuple[Position, Event]] = deque()

    def at(self, phase: str, stage: int | None = None, microbatch: int | None = None) -> None:
        self.position = Position(phase, stage, microbatch)
        self.waiting_in = None
        self.moves += 1
        raise_if_ended()

    def issued(self, event: Event) -> None:
        """`event` follows the work of the current position."""
        self._issued.append((self.position, event))
        self.follow_devices(block=False)

    def follow_devices(self, *, block: bool) -> None:
        while self._issued:
            self.unfinished, event = self._issued[0]
            if block:
                event.synchronize()
            elif not event.query():
                return
            self.finished, self.unfinished = self._issued.popleft()[0], None
            self.moves += 1

    @contextmanager
    def waiting(self, call: str, ranks: Ranks | None) -> Iterator[None]:
        raise_if_ended()
        self.waiting_in, self.waiting_for = call, ranks
        self.moves += 1
        yield
        # Not reached on an error, so that a rank which lost its peer still shows as waiting.
        self.waiting_in = None
        self.moves += 1

    def collective(self, call: str, ranks: Ranks | None = None) -> AbstractContextManager[None]:
        return self.waiting(call, ranks)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.busy_depth += 1
        try:
            yield
        finally:
            self.busy_depth -= 1
            self.moves += 1

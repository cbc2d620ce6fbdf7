"""What this rank is doing, how far its devices have got, and whom it waits for."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from hvtrain.comm.backends.base import Ranks
from hvtrain.comm.board import Board
from hvtrain.comm.polling import raise_if_ended
from hvtrain.devices.base import Event


class Position(NamedTuple):
    phase: str
    stage: int | None = None
    microbatch: int | None = None


class Issued(NamedTuple):
    """Work that a device has been given."""

    position: Position
    event: Event  # which follows it
    waiting: "Waiting | None"  # if it needs a peer


class Progress:
    """Written by the training thread with plain assignments, so another thread may read it."""

    def __init__(self) -> None:
        self.step = 0
        self.passes = 0
        self.position = Position("set-up")
        self.board = Board()
        self.moves = 0
        # How often the parameters have been looked at, and for each: 1 trained, 0 frozen, - absent.
        self.trained: tuple[int, str] = 0, ""
        self.parameter_names: list[str] = []
        self.waiting_in: str | None = None
        self.waiting_for: Ranks | None = None  # None: any rank that has not joined the call
        self.busy_depth = 0
        self.seconds: dict[str, float] = defaultdict(float)  # the host's, until they are cleared
        self._counted_until = time.perf_counter()
        # A device runs behind the host, and can no longer be asked once it has failed.
        self.finished: Position | None = None
        self.unfinished: Position | None = None
        self._issued: deque[Issued] = deque()

    def at(self, phase: str, stage: int | None = None, microbatch: int | None = None) -> Position:
        self.count_time()
        self.position = Position(phase, stage, microbatch)
        self.board.write(self.step, phase, stage, microbatch)
        self.waiting_in = None
        self.moves += 1
        raise_if_ended()
        return self.position

    def count_time(self) -> None:
        """Give the time since the last call to the current phase, unless it was spent waiting."""
        now = time.perf_counter()
        if self.waiting_in is None and not self.busy_depth:
            self.seconds[self.position.phase] += now - self._counted_until
        self._counted_until = now

    def issued(self, event: Event, waiting: "Waiting | None" = None) -> None:
        """`event` follows the work of the current position, which may be `waiting` for a peer."""
        self._issued.append(Issued(self.position, event, waiting))
        self.follow_devices(block=False)

    def backlog(self) -> tuple[Issued, ...]:
        """What is not yet known to have finished, oldest first."""
        return tuple(self._issued)

    def follow_devices(self, *, block: bool) -> None:
        while self._issued:
            self.unfinished, event, waiting = self._issued[0]
            if block:
                with waiting or nullcontext():
                    event.synchronize()
            elif not event.query():
                return
            self.finished = self._issued.popleft().position
            self.unfinished = None
            self.moves += 1

    def forget_devices(self) -> None:
        self._issued.clear()

    def waiting(self, call: str, ranks: Ranks | None) -> "Waiting":
        return Waiting(self, call, ranks)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.count_time()
        self.busy_depth += 1
        try:
            yield
        finally:
            self.count_time()
            self.busy_depth -= 1
            self.moves += 1


class Waiting:
    """A class, because it is entered for every message, and a generator is slower."""

    def __init__(self, progress: Progress, call: str, ranks: Ranks | None) -> None:
        self._progress = progress
        self.call = call
        self.ranks = ranks

    def __enter__(self) -> None:
        raise_if_ended()
        self._progress.count_time()
        self._progress.waiting_for = self.ranks
        self._progress.waiting_in = self.call
        self._progress.moves += 1

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:  # a rank that has lost its peer must still show as waiting
            self._progress.count_time()
            self._progress.waiting_in = None
            self._progress.moves += 1

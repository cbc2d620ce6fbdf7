"""What this rank is doing and whom it waits for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hvtrain.comm.engine import Ranks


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

    def at(self, phase: str, stage: int | None = None, microbatch: int | None = None) -> None:
        self.position = Position(phase, stage, microbatch)
        self.moves += 1

    @contextmanager
    def waiting(self, call: str, ranks: Ranks | None) -> Iterator[None]:
        self.waiting_in, self.waiting_for = call, ranks
        self.moves += 1
        yield
        # Not reached on an error, so that a rank which lost its peer still shows as waiting.
        self.waiting_in = None
        self.moves += 1

    @contextmanager
    def collective(self, call: str, ranks: Ranks | None = None) -> Iterator[None]:
        with self.waiting(call, ranks):
            yield

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.busy_depth += 1
        try:
            yield
        finally:
            self.busy_depth -= 1
            self.moves += 1

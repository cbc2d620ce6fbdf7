"""The ranks that divide one stage's weights between them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hvtrain.comm.backends.base import Backend, Ranks
from hvtrain.comm.backends.direct import DirectBackend
from hvtrain.comm.group import Group
from hvtrain.comm.polling import raise_if_ended
from hvtrain.comm.progress import Progress

# The ranks work in step, so one that has not failed this long after another is waiting for it.
_FAILURE_SECONDS = 5.0
_NAP_SECONDS = 0.002


class TensorGroup(Group):
    """All of them make one together."""

    def __init__(self, job: Backend, ranks: Ranks, store: Any, progress: Progress) -> None:
        self._direct = DirectBackend(job, ranks, store, progress)
        super().__init__(self._direct, ranks, progress)
        self._passes = 0
        self._sums = 0  # in the latest pass
        self._observe: Callable[[Tensor, Group], None] | None = None

    def begin_pass(self, work: bytes) -> list[bytes]:
        """What each of them is about to do, in equally many bytes."""
        self._passes += 1
        self._sums = 0
        return self.gather_bytes(work, "the start of a pass")

    def add_up(self, tensor: Tensor) -> None:
        """In place. It is ordered on the current stream."""
        self._sums += 1
        if self._observe is not None:
            self._observe(tensor, self)
        self.allreduce(tensor, "")()

    @contextmanager
    def observed(self, observe: Callable[[Tensor, Group], None]) -> Iterator[None]:
        """In this block, `observe` is shown this rank's term before each sum."""
        self._observe = observe
        try:
            yield
        finally:
            self._observe = None

    def have_failed_alike(self, place: str) -> bool:
        """For a rank whose pass has failed: whether all have at that place, so that none waits.

        Not by a collective, which would be paired with a sum of those that have not failed.
        """
        store = self._direct.store
        keys = [f"failure/{self._passes}/{rank}" for rank in self.ranks]
        store.set(keys[self.place], f"{place}, after {self._sums} sums")
        deadline = time.monotonic() + _FAILURE_SECONDS
        while not store.check(keys):
            if time.monotonic() > deadline:
                return False
            raise_if_ended()
            time.sleep(_NAP_SECONDS)
        return len({store.get(key) for key in keys}) == 1

    def confirm(self) -> None:
        """Once the device has finished: raise if a sum only seemed to succeed."""
        self._direct.confirm()

"""Waits that leave the core free, let signal handlers run, and end when the job does."""

import os
import time
from collections.abc import Callable

_SPIN_SECONDS = 2e-4  # most replies come sooner than a sleeping thread would wake
_NAP_SECONDS = 5e-5

_ending: list[BaseException] = []


def end_waits(error: BaseException) -> None:
    """From any thread: make the training thread raise `error` at its next wait or action."""
    _ending.append(error)


def raise_if_ended() -> None:
    if _ending:
        raise _ending[0]


def poll_until(done: Callable[[], object]) -> None:
    spin_until = time.monotonic() + _SPIN_SECONDS
    while not done():
        raise_if_ended()
        if time.monotonic() < spin_until:
            os.sched_yield()
        else:
            time.sleep(_NAP_SECONDS)

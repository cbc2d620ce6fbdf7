"""Waits that leave the core free, let signal handlers run, and end when the job does."""

import os
import time
from collections.abc import Callable

_SPIN_SECONDS = 2e-4  # most replies come sooner than a sleeping thread would wake
_SHORTEST_NAP_SECONDS = 5e-5
_LONGEST_NAP_SECONDS = 1e-3
_NAP_SHARE = 0.01  # of the wait so far, which is then at most that much longer than it had to be

_ending: list[BaseException] = []


def end_waits(error: BaseException) -> None:
    """From any thread: make the training thread raise `error` at its next wait or action."""
    _ending.append(error)


def raise_if_ended() -> None:
    if _ending:
        raise _ending[0]


def poll_until(done: Callable[[], object]) -> None:
    began = time.monotonic()
    while not done():
        raise_if_ended()
        waited = time.monotonic() - began
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(max(waited * _NAP_SHARE, _SHORTEST_NAP_SECONDS), _LONGEST_NAP_SECONDS))

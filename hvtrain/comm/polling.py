"""Wait for a library that would otherwise spin, and block signal handlers meanwhile."""

import os
import time
from collections.abc import Callable

_SPIN_SECONDS = 2e-4  # most replies come sooner than a sleeping thread would wake
_NAP_SECONDS = 5e-5


def poll_until(done: Callable[[], object]) -> None:
    spin_until = time.monotonic() + _SPIN_SECONDS
    while not done():
        if time.monotonic() < spin_until:
            os.sched_yield()
        else:
            time.sleep(_NAP_SECONDS)

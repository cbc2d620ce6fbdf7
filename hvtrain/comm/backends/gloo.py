"""Groups and lines on torch.distributed's Gloo."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch.distributed as dist
from torch import Tensor

from hvtrain.comm.backends.base import PATIENCE, Wait

_BYTES_KEPT = 2**23


def join_torch(backend: str, arguments: Callable[[], dict[str, Any]] = dict) -> None:
    """Start torch.distributed, unless the user has."""
    if not dist.is_initialized():
        dist.init_process_group(backend, **arguments())
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def new_gloo_group(ranks: list[int] | None = None) -> Any:
    with _threads_that_wait_their_turn():
        return dist.new_group(ranks, PATIENCE, "gloo")


@contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Gloo's socket thread spins on a lock, so it must not interrupt the thread that holds it.

    A new thread inherits the scheduling policy of the one that starts it.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # not Linux, or not allowed
            policy = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            stack.callback(os.sched_setscheduler, 0, *policy)
        yield


class GlooLine:
    knows_streams = False

    def __init__(self, group: Any, peer: int, tag: int) -> None:
        self._group, self._address = group, (peer, tag)
        self._sends: list[Any] = []
        self._bytes = 0
        self._helpers: list[threading.Thread] = []

    def send(self, buffer: Tensor) -> None:
        self._sends.append(self._group.send([buffer], *self._address))
        self._bytes += buffer.numel()
        # Only a wait shows that a buffer may be freed. A thread that woke for every send would
        # take the core from the training thread, so one is started when enough have piled up.
        if self._bytes > _BYTES_KEPT:
            helper = threading.Thread(target=_finish, args=(self._sends,), daemon=True)
            self._sends, self._bytes, self._helpers = [], 0, [*self._helpers, helper]
            helper.start()

    def receive(self, buffer: Tensor) -> Wait:
        return self._group.recv([buffer], *self._address).wait

    def poll(self) -> None:
        """Gloo has a thread of its own."""

    def flush(self) -> None:
        while self._helpers:
            self._helpers.pop().join()
        _finish(self._sends)
        self._bytes = 0

    def confirm(self) -> None:
        """A receive that fails raises."""


def _finish(sends: list[Any]) -> None:
    while sends:
        with suppress(RuntimeError):  # a lost peer fails the next receive or collective too
            sends.pop(0).wait()

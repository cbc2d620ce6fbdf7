"""Groups and wires on torch.distributed's Gloo."""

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

_groups: list["GlooGroup"] = []


def join_torch(backend: str, arguments: Callable[[], dict[str, Any]] = dict) -> None:
    """Start torch.distributed, unless the user has."""
    if not dist.is_initialized():
        dist.init_process_group(backend, **arguments())
        atexit.register(_leave_torch)


def _leave_torch() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class GlooGroup:
    """Keep no other reference to `handle`: its threads are joined only when it is freed."""

    def __init__(self, ranks: list[int] | None = None) -> None:
        with _threads_that_wait_their_turn():
            self.handle: Any = dist.new_group(ranks, PATIENCE, "gloo")
        _groups.append(self)

    def close(self) -> None:
        with suppress(ValueError):  # it has been destroyed with the default group
            dist.destroy_process_group(self.handle)
        self.handle = None


class OwnGlooGroup(GlooGroup):
    """One that needs no default group. Its `size` members meet in `store`."""

    def __init__(self, store: Any, place: int, size: int) -> None:
        process_group: Any = dist.ProcessGroupGloo
        with _threads_that_wait_their_turn():
            self.handle = process_group(dist.PrefixStore("gloo", store), place, size, PATIENCE)
        _groups.append(self)

    def close(self) -> None:
        self.handle = None


@atexit.register  # before the watchdog's hook, so it runs after that has told the peers
def _leave() -> None:
    """Gloo's threads free a collective's tensors after it has returned, for which they need the
    GIL. One that asks for it once Python is shutting down aborts the process."""
    while _groups:
        _groups.pop().close()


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


class GlooWire:
    knows_streams = False

    def __init__(self, group: GlooGroup, peer: int, tag: int) -> None:
        self._group = group
        self._address = peer, tag
        self._sends: list[Any] = []
        self._bytes = 0
        self._helpers: list[threading.Thread] = []

    def send(self, buffer: Tensor) -> None:
        self._sends.append(self._group.handle.send([buffer], *self._address))
        self._bytes += buffer.numel()
        # Only a wait shows that a buffer may be freed. A thread that woke for every send would
        # take the core from the training thread, so one is started when enough have piled up.
        if self._bytes > _BYTES_KEPT:
            helper = threading.Thread(target=_finish, args=(self._sends,), daemon=True)
            self._helpers.append(helper)
            self._sends = []
            self._bytes = 0
            helper.start()

    def receive(self, buffer: Tensor) -> Wait:
        return self._group.handle.recv([buffer], *self._address).wait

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

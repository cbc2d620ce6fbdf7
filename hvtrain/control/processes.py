"""The processes around this one: its launcher, its children and its peers; and its threads."""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

import psutil

Identity = list[Any]  # JSON that no other process shares, on this host or another

_MARKS_OF_LAUNCHERS = (
    "mpirun --allow-run-as-root --tag-output",
    "horovodrun",
    "torchrun",
    "torch.distributed.run",
)


def identify(pid: int) -> Identity | None:
    """None if the process has ended, or this system has no /proc.

    Not by psutil, whose time of a process's start moves whenever the clock is set.
    """
    try:
        stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return None
    state, *_, started = stat.rpartition(")")[2].split()[:20]
    if state in "ZX":
        return None
    return [pid, started, boot, namespace]


def is_running_here(identity: Identity | None) -> bool:
    return identity is not None and identify(identity[0]) == identity


def launchers() -> list[Identity]:
    """The ancestors whose death must end this rank, as far as the launcher and no further.

    `horovodrun --mpi` becomes a shell that runs mpirun, which carries on when that shell is killed.
    """
    ancestors = []
    with contextlib.suppress(psutil.Error):
        ancestor = psutil.Process().parent()
        while ancestor is not None and ancestor.pid > 1:
            ancestors.append(ancestor)
            ancestor = ancestor.parent()
    chain = ancestors[:1]
    for depth, ancestor in enumerate(ancestors):
        words = _command_line(ancestor)[:3]
        if any(mark in word for word in words for mark in _MARKS_OF_LAUNCHERS):
            chain = ancestors[: depth + 1]
            break
    return [identity for process in chain if (identity := identify(process.pid))]


def exited_under_gloo(ranks: tuple[int, ...]) -> list[int]:
    """Those of this host that are known to have. `horovodrun --gloo` ignores an exit with 0.

    It starts each rank through a shell, whose command line has the rank's variables.
    """
    names = "RANK", "LOCAL_RANK", "LOCAL_SIZE", "GLOO_RENDEZVOUS_PORT"
    try:
        own, place, count, port = (int(os.environ[f"HOROVOD_{name}"]) for name in names)
    except KeyError:
        return []
    running = set()
    for process in psutil.process_iter():
        line = " ".join(_command_line(process))
        if f"HOROVOD_GLOO_RENDEZVOUS_PORT={port} " in line:
            running |= {int(rank) for rank in re.findall(r"HOROVOD_RANK=(\d+)", line)}
    if own not in running:
        return []
    on_this_host = range(own - place, own - place + count)
    return [rank for rank in ranks if rank in on_this_host and rank not in running]


def kill_if_here(identity: Identity | None, number: int = signal.SIGKILL) -> bool:
    """A stopped rank ignores its launcher's SIGTERM, and would keep its GPU."""
    if identity is not None and is_running_here(identity):
        with contextlib.suppress(OSError):
            os.kill(identity[0], number)
            return True
    return False


def delay_aborts() -> None:
    """Give this rank six seconds to report a device or network error that another thread has met.

    Horovod's and NCCL's threads abort the process on one. As a handler, C's `sleep` is given the
    signal's number, which is 6, and when it returns the abort goes on.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGABRT.value, libc.sleep)


def is_aborting() -> bool:
    """Whether a thread is in that delay, during which it blocks this one signal more than usual."""
    abort = 1 << (signal.SIGABRT - 1)
    masks = {}
    for status in Path("/proc/self/task").glob("*/status"):
        with contextlib.suppress(OSError):  # the thread has ended
            if blocked := re.search(r"SigBlk:\s*(\w+)", status.read_text(errors="replace")):
                masks[int(status.parent.name)] = int(blocked[1], 16)
    usual = masks.get(threading.get_native_id(), abort)
    return not usual & abort and usual | abort in masks.values()


def thread_stacks(thread_id: int) -> str:
    """That thread's, and then any of autograd's, which run a GPU's backward pass."""
    frames = sys._current_frames()  # noqa: SLF001
    made_by_python = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy")}
    shown = [thread_id, *frames.keys() - made_by_python]
    stacks = ("".join(traceback.format_stack(frames[i], limit=25)) for i in shown if i in frames)
    return "In a thread of autograd's or another library's:\n".join(stacks)


def exit_now(code: int) -> NoReturn:
    """Skips the exit hooks, because Horovod's waits for the very peers that have failed."""
    try:
        for child in multiprocessing.active_children():
            child.kill()
        for handler in (*logging.getLogger("hvtrain").handlers, sys.stdout, sys.stderr):
            handler.flush()
    finally:
        os._exit(code)


def _command_line(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:  # it has ended, or is another user's
        return []

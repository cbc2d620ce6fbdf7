"""The processes around this one: its launcher, its children, and its peers on this host."""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import re
import signal
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

Identity = list[Any]  # JSON that no other process shares, on this host or another


def identify(pid: int) -> Identity | None:
    """None if the process has ended, or this system has no /proc."""
    try:
        state, *_, started = _stat(pid)[:20]
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return None
    return None if state in "ZX" else [pid, started, boot, namespace]


def is_running_here(identity: Identity | None) -> bool:
    return identity is not None and identify(identity[0]) == identity


def launchers() -> list[Identity]:
    """The ancestors whose death must end this rank, as far as the launcher and no further.

    `horovodrun --mpi` becomes a shell that runs mpirun, which carries on when that shell is killed.
    """
    chain, pid = [], os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1:
            chain.append(pid)
            pid = int(_stat(pid)[1])
    marks = (b"mpirun --allow-run-as-root --tag-output", b"horovodrun", b"torchrun")
    for depth, pid in enumerate(chain):
        with contextlib.suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[:3]
            if any(mark in word for word in words for mark in (*marks, b"torch.distributed.run")):
                chain = chain[: depth + 1]
                break
    else:
        chain = chain[:1]
    return [identity for pid in chain if (identity := identify(pid))]


def exited_under_gloo(ranks: tuple[int, ...]) -> list[int]:
    """Those of this host that are known to have. `horovodrun --gloo` ignores an exit with 0.

    It starts each rank through a shell, whose command line has the rank's variables.
    """
    names = "RANK", "LOCAL_RANK", "LOCAL_SIZE", "GLOO_RENDEZVOUS_PORT"
    running = set()
    with contextlib.suppress(KeyError):
        own, place, count, port = (int(os.environ[f"HOROVOD_{name}"]) for name in names)
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                if b"HOROVOD_GLOO_RENDEZVOUS_PORT=%d " % port in (line := path.read_bytes()):
                    running |= {int(rank) for rank in re.findall(rb"HOROVOD_RANK=(\d+)", line)}
        if own in running:
            return [
                rank for rank in ranks if 0 <= rank - own + place < count and rank not in running
            ]
    return []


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


def exit_now(code: int) -> NoReturn:
    """Skips the exit hooks, because Horovod's waits for the very peers that have failed."""
    try:
        for child in multiprocessing.active_children():
            child.kill()
        for handler in (*logging.getLogger("hvtrain").handlers, sys.stdout, sys.stderr):
            handler.flush()
    finally:
        os._exit(code)


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()

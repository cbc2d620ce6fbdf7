"""Watch `init`, in which the ranks cannot yet speak to each other."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from hvtrain.comm.mesh import Mesh
from hvtrain.comm.progress import Progress
from hvtrain.control.guard import start_watchdog
from hvtrain.control.processes import exit_now, exited_under_gloo, thread_stacks
from hvtrain.errors import InputError
from hvtrain.report import announce, make_report
from hvtrain.runs import EXIT_TRAINING_FAULT

_START_SECONDS = 3  # by when the launcher has started every process of this host
_WARNING_SECONDS = 30
_LIMIT_SECONDS = 1800.0  # as torch.distributed's own
_HEAD_START_SECONDS = 2.0  # for the rank that knows who is missing


@contextmanager
def watch_joining(progress: Progress, timeout: float | None) -> Iterator[None]:
    joined = threading.Event()
    thread = threading.get_ident()

    def complain(kind: str, ranks: Iterable[int], message: str, *, fatal: bool) -> None:
        advice = "Look for an exit or for long work before that call, and call it first."
        if not fatal:
            advice += " The job waits on; hvtrain.init(timeout=...) would end it."
        evidence = {}
        if not ranks:
            evidence["stack"] = thread_stacks(thread)
        place: dict[str, Any] = {"step": 0, "ranks": ranks, "phase": "init"}
        announce(make_report(kind, message, advice, **place, evidence=evidence, fatal=fatal), None)
        if fatal:
            exit_now(EXIT_TRAINING_FAULT)

    def wait() -> None:
        for seconds in count(1):  # not by the clock, which runs on while this process is stopped
            if joined.wait(1):
                return
            missing = progress.waiting_for
            if seconds >= _START_SECONDS and missing and (gone := exited_under_gloo(missing)):
                message = "this rank exited before hvtrain.init, in which the others wait."
                complain("rank-error", gone, message, fatal=True)
            who = "this rank" if missing else "some rank"
            message = f"{who} has not called hvtrain.init, in which others have waited {seconds} s."
            has_met_rank_0 = missing == ()  # which then knows better who is missing
            limit = timeout or _LIMIT_SECONDS
            if has_met_rank_0:
                limit += _HEAD_START_SECONDS
            if seconds >= limit:
                complain("hang", missing or (), message, fatal=True)
            elif seconds == _WARNING_SECONDS and timeout is None and not has_met_rank_0:
                complain("hang", missing or (), message, fatal=False)

    watcher = threading.Thread(target=wait, name="hvtrain-joining", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        joined.set()
        watcher.join()


def watch_job(mesh: Mesh, timeout: float | None) -> None:
    """All ranks call this together."""
    with suppress(InputError):  # the first work that needs the watchdog tries again, and says why
        watchdog = start_watchdog(mesh)
        watchdog.job_timeout = timeout or watchdog.job_timeout

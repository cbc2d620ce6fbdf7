"""Watch `init`, in which the ranks cannot yet speak to each other."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hvtrain.comm.mesh import Mesh
from hvtrain.comm.processes import exit_now
from hvtrain.comm.progress import Progress
from hvtrain.errors import InputError
from hvtrain.faults.report import make_report
from hvtrain.faults.watchdog import EXIT_TRAINING_FAULT, announce, start_watchdog, thread_stacks

_WARNING_SECONDS = 30.0
_LIMIT_SECONDS = 1800.0  # as torch.distributed's own
_HEAD_START_SECONDS = 2.0  # for the rank that knows who is missing


@contextmanager
def watch_joining(progress: Progress, timeout: float | None) -> Iterator[None]:
    joined, thread = threading.Event(), threading.get_ident()

    def complain(seconds: float, *, fatal: bool) -> None:
        if progress.waiting_for == () and joined.wait(_HEAD_START_SECONDS):
            return
        who = "this rank" if progress.waiting_for else "some rank"
        report = make_report(
            "hang",
            f"{who} has not called hvtrain.init, in which others have waited for {seconds:g} s.",
            "Look for an exit or for long work before that call, and call it first."
            + " The job waits on; hvtrain.init(timeout=...) would end it." * (not fatal),
            step=0,
            ranks=progress.waiting_for or (),
            phase="init",
            evidence={"stack": thread_stacks(thread)},
            fatal=fatal,
        )
        if fatal or progress.waiting_for != ():
            announce(report, None)
        if fatal:
            exit_now(EXIT_TRAINING_FAULT)

    def wait() -> None:
        if timeout is None and not joined.wait(_WARNING_SECONDS):
            complain(_WARNING_SECONDS, fatal=False)
        if not joined.wait(min(limit := timeout or _LIMIT_SECONDS, threading.TIMEOUT_MAX)):
            complain(limit, fatal=True)

    threading.Thread(target=wait, name="hvtrain-joining", daemon=True).start()
    try:
        yield
    finally:
        joined.set()


def watch_job(mesh: Mesh, timeout: float | None) -> None:
    """All ranks call this together."""
    with suppress(InputError):  # the first work that needs the watchdog tries again, and says why
        watchdog = start_watchdog(mesh)
        watchdog.job_timeout = timeout or watchdog.job_timeout

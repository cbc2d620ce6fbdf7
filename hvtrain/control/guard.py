"""The training thread's side of the watchdog: starting it, guarding work, forking and exiting."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hvtrain.comm.mesh import Mesh
from hvtrain.control.exceptions import ends_the_job, is_network_error, local_report
from hvtrain.control.liveness import DEFAULT_TIMEOUT
from hvtrain.control.processes import exit_now
from hvtrain.control.stop import is_forked_by_a_data_loader, obey_only_the_parent
from hvtrain.control.watchdog import Watchdog
from hvtrain.errors import InputError, TrainingFault, is_shared
from hvtrain.report import Report, announce
from hvtrain.runs import EXIT_TRAINING_FAULT

_watchdog: Watchdog | None = None


def start_watchdog(mesh: Mesh) -> Watchdog:
    """This process's only one. All ranks make their first call together."""
    global _watchdog
    if _watchdog is None:
        watchdog = _watchdog = Watchdog(mesh)
        os.register_at_fork(after_in_child=lambda: _leave_to_parent(watchdog))
        atexit.register(_at_exit, watchdog, os.getpid())  # after Horovod's hook, so it runs first
        watchdog.start()
    return _watchdog


def fail_alone(report: Report, output_dir: Path | None, *, cut_off: bool = False) -> TrainingFault:
    """For a fault that this rank cannot share by a collective. The watchdog tells the others."""
    if _watchdog is None or _watchdog.alone:
        announce(report, output_dir)
        return TrainingFault(report)
    return TrainingFault(_watchdog.fail(report, cut_off=cut_off))


@contextmanager
def guard(
    mesh: Mesh, timeout: float, output_dir: Path | None, *, given: bool = False
) -> Iterator[None]:
    """Around work for which ranks depend on each other. `given`: the user chose the `timeout`.

    An error that leaves the job unable to go on becomes its `TrainingFault`. Any other is the
    caller's to catch, and is reported only if it ends the process.
    """
    watchdog = start_watchdog(mesh)
    watchdog.mesh = mesh
    watchdog.thread_id = threading.get_ident()
    watchdog.timeout = timeout
    watchdog.given = timeout if given else None
    watchdog.output_dir = output_dir or watchdog.output_dir
    watchdog.training += 1
    try:
        yield
    except Exception as error:
        cut_off = not watchdog.alone and mesh.progress.waiting_in is not None
        if is_shared(error) or isinstance(error, InputError):
            raise
        if not (cut_off or ends_the_job(error, mesh.progress.position)):
            raise
        report = local_report(mesh, error)
        cut_off = is_network_error(error) or (cut_off and report["kind"] == "rank-error")
        raise fail_alone(report, output_dir, cut_off=cut_off) from error
    finally:
        watchdog.training -= 1


@contextmanager
def set_up_guard(mesh: Mesh) -> Iterator[None]:
    """For work before a Trainer's `timeout` is known."""
    watchdog = start_watchdog(mesh)
    before = watchdog.timeout, watchdog.given
    mesh.progress.at("set-up")
    try:
        with guard(mesh, DEFAULT_TIMEOUT, None):
            yield
    finally:
        watchdog.timeout, watchdog.given = before


def _at_exit(watchdog: Watchdog, pid: int) -> None:
    """Tell the other ranks how this one ends, so that none waits for it in vain."""
    if os.getpid() != pid:  # a forked child
        return
    mesh = watchdog.mesh
    is_waiting = mesh.progress.waiting_in is not None
    if watchdog.verdict is None and not is_waiting:
        watchdog.note_ending("exited")
    if watchdog.alone or watchdog.termination.has_saved:
        return
    error = getattr(sys, "last_value", None)  # set if an exception is ending the program
    interrupted = isinstance(error, KeyboardInterrupt)
    if watchdog.verdict is None and isinstance(error, Exception) and not is_shared(error):
        watchdog.fail(local_report(mesh, error), cut_off=is_waiting)
    elif watchdog.verdict is None:
        watchdog.take_leave(interrupted=interrupted)
    if watchdog.verdict is not None or interrupted:
        watchdog.kill_lost_ranks()
        exit_now(128 + signal.SIGINT if interrupted else EXIT_TRAINING_FAULT)


def _leave_to_parent(watchdog: Watchdog) -> None:
    """In a forked child. A data loader's worker must not keep a dead rank's line open."""
    global _watchdog
    is_loading = watchdog.training and watchdog.mesh.progress.position.phase != "on_step"
    if is_forked_by_a_data_loader() or (is_loading and watchdog.termination.can_resume):
        obey_only_the_parent()
    watchdog.termination.stop_listening()
    for connection in watchdog.line.connections.values():
        connection.socket.close()
    if watchdog.alone:
        _watchdog = None  # its thread was not forked

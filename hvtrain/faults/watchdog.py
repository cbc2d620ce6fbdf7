"""A thread on each rank that ends the whole job when one rank hangs, dies or leaves.

Rank 0 hears from all and judges. The others judge only rank 0, in case it is the casualty.
"""

import atexit
import logging
import math
import os
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvtrain.comm import heartbeat, processes
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.polling import end_waits
from hvtrain.errors import InputError, TrainingFault, is_shared
from hvtrain.faults.exceptions import ends_the_job, local_report
from hvtrain.faults.liveness import Peer, judge
from hvtrain.faults.report import Report, write_report

log = logging.getLogger("hvtrain")

_BEAT_SECONDS = 0.25
_VERDICT_SECONDS = 5.0  # how long a rank that has failed waits to hear who is at fault
_GRACE_SECONDS = 3.0  # for the training thread to raise, and for the user's handlers to run
_SET_UP_SECONDS = 600.0
_EXIT_TRAINING_FAULT = 1


class Watchdog:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.timeout = mesh, math.inf
        self.output_dir: Path | None = None
        self.training = 0  # how many guards are open
        self.verdict: Report | None = None
        self._state, self._own_report = "running", None
        self._sigterm = False
        self._decided, self._published = threading.Event(), threading.Event()
        self._thread_id, self._pid = threading.get_ident(), os.getpid()
        self._launchers = processes.launchers()

    def start(self) -> None:
        """All ranks call this together."""
        mesh = self.mesh
        self._identities = mesh.world.gather(processes.identify(self._pid))
        self._lines = heartbeat.connect(mesh)
        now = time.monotonic()
        statuses = mesh.world.gather(self._status(with_stack=False))
        self._peers = {rank: Peer(statuses[rank], now, now) for rank in (mesh.rank, *self._lines)}
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._listen_for_sigterm()
        os.register_at_fork(after_in_child=self._leave_to_parent)
        atexit.register(self._at_exit)  # after Horovod's hook, so it runs before it
        threading.Thread(target=self._run, name="hvtrain-watchdog", daemon=True).start()

    def fail(self, report: Report, *, cut_off: bool) -> Report:
        """Tell the job of this rank's error, and return the job's verdict."""
        if cut_off:
            self._announce("cut off")
            self._decided.wait(_VERDICT_SECONDS)
        if self.verdict is None:
            self._announce("failed", report)
            self._decided.wait(_VERDICT_SECONDS)
        return self.verdict or report

    def _announce(self, state: str, report: Any = None) -> None:
        self._own_report, self._state = report, state
        self._published.clear()
        self._ringer.send(b"\0")

    def _status(self, *, with_stack: bool) -> dict[str, Any]:
        mesh, progress = self.mesh, self.mesh.progress
        return progress.position._asdict() | {
            "rank": mesh.rank,
            "own_stage": mesh.column if mesh.columns > 1 else None,
            "state": self._state,
            "report": self._own_report,
            "step": progress.step,
            "moves": progress.moves,
            "waiting_in": progress.waiting_in,
            "waiting_for": progress.waiting_for,
            "finished": progress.finished,
            "unfinished": progress.unfinished,
            "busy": progress.busy_depth > 0,
            "training": self.training > 0,
            "stack": self._stacks() if with_stack else None,
        }

    def _stacks(self) -> str:
        """The training thread's, and then any of autograd's, which run a GPU's backward pass."""
        frames = sys._current_frames()  # noqa: SLF001
        made_by_python = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy")}
        shown = [self._thread_id, *frames.keys() - made_by_python]
        stacks = (
            "".join(traceback.format_stack(frames[i], limit=25)) for i in shown if i in frames
        )
        return "In a thread of autograd's or another library's:\n".join(stacks)

    def _run(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self._bell, selectors.EVENT_READ)
        for rank, line in self._lines.items():
            selector.register(line.socket, selectors.EVENT_READ, rank)
        woke_at = next_beat = time.monotonic()
        report = None
        while report is None:
            ready = selector.select(max(0.0, next_beat - woke_at))
            woke_at = self._discount_own_pause(woke_at)
            for key, _ in ready:
                if key.data is None:
                    self._answer_bell()
                    next_beat = woke_at
                else:
                    report = self._hear(key.data, woke_at) or report
                    if self._lines[key.data].closed:
                        selector.unregister(key.fileobj)
                        next_beat = woke_at
            if report is not None:
                break
            if woke_at >= next_beat:
                next_beat = woke_at + _BEAT_SECONDS
                report = self._beat(woke_at)
        self._end_job(report)

    def _discount_own_pause(self, woke_at: float) -> float:
        """If this process was stopped or starved, its peers have not really been silent."""
        now = time.monotonic()
        if (pause := now - woke_at - _BEAT_SECONDS) > 1:
            for peer in self._peers.values():
                peer.heard_at, peer.moved_at = peer.heard_at + pause, peer.moved_at + pause
        return now

    def _answer_bell(self) -> None:
        rung = self._bell.recv(256)
        if signal.SIGTERM in rung and signal.getsignal(signal.SIGTERM) is _left_to_the_watchdog:
            self._state = "terminated" if self._state in ("running", "cut off") else self._state
            self._sigterm = True

    def _hear(self, rank: int, now: float) -> Report | None:
        line, report = self._lines[rank], None
        for message in line.receive():
            report = message.get("verdict", report)
            if "verdict" not in message:
                self._peers[rank].hear(message, now)
        self._peers[rank].closed = line.closed
        return report

    def _beat(self, now: float) -> Report | None:
        own = self._peers[self.mesh.rank]
        stalled = now - own.moved_at > self.timeout / 2 and not own.status["busy"]
        own.hear(status := self._status(with_stack=stalled), now)
        for line in self._lines.values():
            line.send(status, droppable=status["state"] == "running")
        if status["state"] == self._state:
            self._published.set()
        whole = self.mesh.rank == 0
        if report := judge(self._peers, now, self.timeout, whole=whole):
            announce(report, self.output_dir, replace=not whole)
            for line in self._lines.values():
                line.send({"verdict": report})
            return report
        if self._sigterm or not all(map(processes.is_running_here, self._launchers)):
            for line in self._lines.values():
                line.send(status | {"state": "terminated"})
            processes.exit_now(128 + signal.SIGTERM)
        return None

    def _end_job(self, report: Report) -> None:
        self.verdict = report
        end_waits(TrainingFault(report))
        self._decided.set()
        self._published.set()
        # Those at fault go first, which frees the ranks that are blocked on them.
        time.sleep(_GRACE_SECONDS / 3)
        if self.mesh.rank not in report["ranks"]:
            self._kill_lost_ranks()
            time.sleep(_GRACE_SECONDS * 2 / 3)
        processes.exit_now(_EXIT_TRAINING_FAULT)

    def _kill_lost_ranks(self) -> None:
        if self.verdict is not None and self.verdict["kind"] == "rank-lost":
            for rank in set(self.verdict["ranks"]) - {self.mesh.rank}:
                processes.kill_if_here(self._identities[rank])

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        error = getattr(sys, "last_value", None)  # set if an exception is ending the program
        interrupted = isinstance(error, KeyboardInterrupt)
        if self.verdict is None and isinstance(error, Exception) and not is_shared(error):
            progress = self.mesh.progress
            self.fail(local_report(self.mesh, error), cut_off=progress.waiting_in is not None)
        elif self.verdict is None:
            self._announce("terminated" if interrupted else "exited")
            self._published.wait(_VERDICT_SECONDS)
        if self.verdict is not None or interrupted:
            self._kill_lost_ranks()
            processes.exit_now(128 + signal.SIGINT if interrupted else _EXIT_TRAINING_FAULT)

    def _listen_for_sigterm(self) -> None:
        """Through the wake-up descriptor, because a handler waits for the main thread."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        if not on_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
            return
        taken = signal.set_wakeup_fd(self._ringer.fileno(), warn_on_full_buffer=False)
        if taken == -1:
            signal.signal(signal.SIGTERM, _left_to_the_watchdog)
        else:
            signal.set_wakeup_fd(taken)

    def _leave_to_parent(self) -> None:
        """A data loader's worker must not keep a dead rank's lines open."""
        if signal.getsignal(signal.SIGTERM) is _left_to_the_watchdog:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for line in self._lines.values():
            line.socket.close()


def _left_to_the_watchdog(*_: Any) -> None:
    """The watchdog's thread has already been woken, and will end the process."""


def announce(report: Report, output_dir: Path | None, *, replace: bool = False) -> None:
    """With `replace`, several ranks may write the same report, and one file results."""
    path = write_report(report, output_dir, replace=replace)
    where = report["evidence"].get("stack") or report["evidence"].get("traceback") or ""
    saved = f"\nThe fault report is in {path}; `hvtrain report` shows it." if path else ""
    log.error("%s%s%s", TrainingFault(report), f"\n{where.rstrip()}" * bool(where), saved)


_watchdog: Watchdog | None = None


def fail_alone(report: Report, output_dir: Path | None, *, cut_off: bool = False) -> TrainingFault:
    """For a fault that this rank cannot share by a collective. The watchdog tells the others."""
    if _watchdog is None:
        announce(report, output_dir)
        return TrainingFault(report)
    return TrainingFault(_watchdog.fail(report, cut_off=cut_off))


@contextmanager
def guard(mesh: Mesh, timeout: float, output_dir: Path | None) -> Iterator[None]:
    """Around work for which ranks depend on each other. All must enter their first together.

    An error that leaves the job unable to go on becomes its `TrainingFault`. Any other is the
    caller's to catch, and is reported only if it ends the process.
    """
    global _watchdog
    if _watchdog is None and mesh.size > 1:
        (started := Watchdog(mesh)).start()
        _watchdog = started
    if _watchdog is not None:
        _watchdog.mesh, _watchdog.timeout = mesh, timeout
        _watchdog.output_dir = output_dir or _watchdog.output_dir
        _watchdog.training += 1
    try:
        yield
    except Exception as error:
        cut_off = _watchdog is not None and mesh.progress.waiting_in is not None
        if is_shared(error) or isinstance(error, InputError):
            raise
        if not (cut_off or ends_the_job(error, mesh.progress.position)):
            raise
        report = local_report(mesh, error)
        cut_off = cut_off and report["kind"] == "rank-error"
        raise fail_alone(report, output_dir, cut_off=cut_off) from error
    finally:
        if _watchdog is not None:
            _watchdog.training -= 1


@contextmanager
def set_up_guard(mesh: Mesh) -> Iterator[None]:
    """For work before a `timeout` is known. Afterwards, until one is, no wait is too long."""
    timeout = math.inf if _watchdog is None else _watchdog.timeout
    mesh.progress.at("set-up")
    try:
        with guard(mesh, _SET_UP_SECONDS, None):
            yield
    finally:
        if _watchdog is not None:
            _watchdog.timeout = timeout

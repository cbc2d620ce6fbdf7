"""A thread on each rank that ends the whole job when one rank hangs, dies or leaves.

Rank 0 hears from all and judges. The others judge only rank 0, in case it is the casualty.
"""

import atexit
import logging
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

from hvtrain.comm.board import Board
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.polling import end_waits
from hvtrain.control import processes
from hvtrain.control.exceptions import ends_the_job, is_network_error, local_report
from hvtrain.control.line import connect
from hvtrain.control.liveness import DEFAULT_TIMEOUT, Peer, abort_report, judge, time_limit
from hvtrain.control.lookout import Lookout
from hvtrain.control.termination import (
    Termination,
    is_forked_by_a_data_loader,
    obey_only_the_parent,
)
from hvtrain.errors import InputError, TrainingFault, is_shared
from hvtrain.report import Report, write_report
from hvtrain.runs import EXIT_PREEMPTED, FOLDER_VARIABLE, end_run

log = logging.getLogger("hvtrain")

_BEAT_SECONDS = 0.25
_VERDICT_SECONDS = 5.0  # how long a rank that has failed waits to hear who is at fault
_GRACE_SECONDS = 3.0  # for the training thread to raise, and for the user's handlers to run
_STILL_SECONDS = 0.5  # without a move, after which the watchdog looks for the cause
_ABORT_SECONDS = 2.0  # of an abort's delay, in which a better cause may yet come to light
EXIT_TRAINING_FAULT = 1


class Watchdog:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.alone = mesh.size == 1
        self.timeout: float | None = None  # the latest guard's
        self.given: float | None = None  # the same, if the user chose it
        self.job_timeout: float | None = None  # `init`'s, which also holds outside all guards
        folder = os.environ.get(FOLDER_VARIABLE)
        self.output_dir = Path(folder) if folder else None
        self.training = 0  # how many guards are open
        self.verdict: Report | None = None
        self.termination = Termination()
        self.thread_id = threading.get_ident()
        self._pid = os.getpid()
        self._state = "running"
        self._own_report: Report | None = None
        self._retired = False
        self._warned_at: object = None
        self._lookout = Lookout(mesh.progress)
        self._aborting_since: float | None = None
        self._decided = threading.Event()
        self._published = threading.Event()
        self._launchers = [] if self.alone else processes.launchers()

    def start(self) -> None:
        """All ranks call this together."""
        mesh = self.mesh
        self.identities = mesh.world.gather(processes.identify(self._pid))
        self._lines = {} if self.alone else connect(mesh)
        self._boards = {rank: Board() for rank in self._lines}
        for rank, path in enumerate(mesh.world.gather(self.alone or mesh.progress.board.share())):
            if rank in self._boards and path and processes.is_running_here(self.identities[rank]):
                self._boards[rank].follow(path)
        now = time.monotonic()
        statuses = mesh.world.gather(self._status(with_stack=False))
        self._peers = {rank: Peer(statuses[rank], now, now) for rank in (mesh.rank, *self._lines)}
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self.defer_sigterm(False)
        os.register_at_fork(after_in_child=self._leave_to_parent)
        atexit.register(self._at_exit)  # after Horovod's hook, so it runs before it
        threading.Thread(target=self._run, name="hvtrain-watchdog", daemon=True).start()

    def defer_sigterm(self, deferred: bool) -> None:
        """Whether a Trainer will save before the job ends."""
        self.termination.deferred = deferred or self._retired
        if self.termination.deferred or self.termination.can_resume or not self.alone:
            self.termination.listen(self._ringer.fileno())
        else:
            self.termination.stop_listening(self._ringer.fileno())
            if self.termination.is_asked:
                processes.exit_now(128 + signal.SIGTERM)

    def retire(self) -> None:
        """All ranks call this after a pre-emption's save. However they then end, it is no fault."""
        self._retired = True
        self.termination.ask()
        self._note_ending("pre-empted")
        self.mesh.world.barrier()

    def fail(self, report: Report, *, cut_off: bool) -> Report:
        """Tell the job of this rank's error, and return the job's verdict."""
        if cut_off:
            self._announce("cut off", report)
            self._decided.wait(_VERDICT_SECONDS)
        if self.verdict is None:
            self._announce("failed", report)
            self._decided.wait(_VERDICT_SECONDS)
        return self.verdict or report

    def _announce(self, state: str, report: Any = None) -> None:
        self._own_report = report
        self._state = state
        self._published.clear()
        self._ringer.send(b"\0")

    def _status(self, *, with_stack: bool) -> dict[str, Any]:
        mesh = self.mesh
        progress = self.mesh.progress
        status = progress.position._asdict() | {
            "rank": mesh.rank,
            "own_stage": mesh.here.stage if mesh.stages > 1 else None,
            "state": self._state,
            "preempted": self.termination.is_asked and self.termination.can_resume,
            "report": self._own_report,
            "all_exited": self._state == "exited" and self._others_have_left(),
            "step": progress.step,
            "moves": progress.moves,
            "waiting_in": progress.waiting_in,
            "waiting_for": progress.waiting_for,
            "finished": progress.finished,
            "unfinished": progress.unfinished,
            "busy": progress.busy_depth > 0,
            "training": self.training > 0,
            "trained": progress.trained,
            "timeout": self.timeout,
            "given": self.given or self.job_timeout,
            "job_timeout": self.job_timeout,
            "output_dir": self.output_dir and str(self.output_dir),
            "stack": thread_stacks(self.thread_id) if with_stack else None,
        }
        return status | self._lookout.corrections()

    def _others_have_left(self) -> bool:
        """As far as this rank hears of them. Only rank 0 hears of all."""
        others = (self._peers[rank] for rank in self._lines)
        return all(peer.closed or peer.state == "exited" for peer in others)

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
                    self.termination.hear(self._bell.recv(256))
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
                peer.heard_at = peer.heard_at + pause
                peer.moved_at = peer.moved_at + pause
        return now

    def _hear(self, rank: int, now: float) -> Report | None:
        line = self._lines[rank]
        report = None
        for message in line.receive():
            report = message.get("verdict", report)
            if "verdict" not in message:
                self._peers[rank].hear(message, now)
        self._peers[rank].closed = line.closed
        return report

    def _beat(self, now: float) -> Report | None:
        if not all(map(processes.is_running_here, self._launchers)):
            self.termination.ask()
        if any(peer.status["preempted"] for peer in self._peers.values()):
            self.termination.ask()  # only a step's status would tell this rank otherwise
        is_whole = all(p.state == "running" and not p.closed for p in self._peers.values())
        must_end = self.termination.is_due(can_save=is_whole or self._retired)
        if must_end and self._is_only_preempted():
            self._leave_for_a_restart()
        if must_end and self._state in ("running", "cut off"):
            self._state = "terminated"
        own = self._peers[self.mesh.rank]
        limit = time_limit(self._peers)[0]
        if not self.alone:  # a rank that this one does not hear from may be waiting
            limit = min(limit, self.given or self.timeout or limit)
        stalled = now - own.moved_at > limit / 2 and not own.status["busy"]
        is_still = now - own.moved_at > _STILL_SECONDS
        if is_still:
            self._fail_before_an_abort(own, now)
        own.hear(status := self._status(with_stack=stalled), now)
        if is_still:
            self._lookout.look()  # the next beat has its answer
        for line in self._lines.values():
            line.send(status, droppable=status["state"] == "running")
        if status["state"] == self._state:
            self._published.set()
        if not self._retired and (report := self._judge(now)):
            for line in self._lines.values():
                line.send({"verdict": report})
            return report
        if must_end:
            for line in self._lines.values():
                line.send(status | {"state": "terminated"})
            processes.exit_now(128 + signal.SIGTERM)
        return None

    def _is_only_preempted(self) -> bool:
        """As against ended by a launcher, after a rank has failed or was lost."""
        if not self.termination.can_resume or self.termination.is_asked_again:
            return False
        if self._retired or self._state not in ("running", "cut off"):
            return False
        return all(
            peer.state == "pre-empted" or (peer.state in ("running", "cut off") and not peer.closed)
            for peer in self._peers.values()
        )

    def _leave_for_a_restart(self) -> None:
        """With nothing new to save, or no time left for it. The others follow, with no report."""
        self._note_ending("pre-empted")
        self._state = "pre-empted"
        for line in self._lines.values():
            line.send(self._status(with_stack=False))
        processes.exit_now(EXIT_PREEMPTED)

    def _fail_before_an_abort(self, own: Peer, now: float) -> None:
        """If every rank were aborted at once, none would be left to write a report."""
        if self._state not in ("running", "cut off") or not self.training:
            return
        if self._aborting_since is None:
            self._aborting_since = now if processes.is_aborting() else None
        elif now - self._aborting_since > _ABORT_SECONDS:
            self._own_report = self._own_report or abort_report(own)
            self._state = "failed"

    def _judge(self, now: float) -> Report | None:
        """Announces what it finds, and returns it if it ends the job."""
        peers = self._peers
        whole = self.mesh.rank == 0
        for rank, board in self._boards.items():
            if (peer := peers[rank]).closed or now - peer.heard_at > 2 * _BEAT_SECONDS:
                later = {k: v for k, v in board.read().items() if v != peer.status[k]}
                peer.status |= later and later | {"waiting_in": None}
        report = judge(peers, now, whole=whole, parameters=self.mesh.progress.parameter_names)
        if report is None:
            return None
        statuses = [peer.status for peer in peers.values()]
        # One warning for each stall. An idle program, such as a notebook, gets one in all.
        is_idle = not any(status["training"] or status["waiting_in"] for status in statuses)
        place = is_idle or [status["moves"] for status in statuses]
        if report["fatal"] or place != self._warned_at:
            self._warned_at = place
            folders = (Path(status["output_dir"]) for status in statuses if status["output_dir"])
            announce(report, self.output_dir or next(folders, None), replace=not whole)
        return report if report["fatal"] else None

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
        processes.exit_now(EXIT_TRAINING_FAULT)

    def _kill_lost_ranks(self) -> None:
        if self.verdict is not None and self.verdict["kind"] == "rank-lost":
            for rank in set(self.verdict["ranks"]) - {self.mesh.rank}:
                processes.kill_if_here(self.identities[rank])

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if self.verdict is None and self.mesh.progress.waiting_in is None:
            self._note_ending("exited")
        if self.alone or self._retired:
            return
        error = getattr(sys, "last_value", None)  # set if an exception is ending the program
        interrupted = isinstance(error, KeyboardInterrupt)
        if self.verdict is None and isinstance(error, Exception) and not is_shared(error):
            progress = self.mesh.progress
            self.fail(local_report(self.mesh, error), cut_off=progress.waiting_in is not None)
        elif self.verdict is None:
            self._announce("terminated" if interrupted else "exited")
            self._published.wait(_VERDICT_SECONDS)
            if not interrupted and self.mesh.backend.exit_ends_other_groups:
                self._wait_for_all_to_exit()
        if self.verdict is not None or interrupted:
            self._kill_lost_ranks()
            processes.exit_now(128 + signal.SIGINT if interrupted else EXIT_TRAINING_FAULT)

    def _wait_for_all_to_exit(self) -> None:
        """Not for ever, because a peer may need this rank in a call that hvtrain cannot see."""
        first = self._peers[0]
        deadline = time.monotonic() + (self.timeout or DEFAULT_TIMEOUT)
        while not (first.closed or first.status["all_exited"] or time.monotonic() > deadline):
            if self._decided.wait(_BEAT_SECONDS / 10):
                return

    def _note_ending(self, ending: str) -> None:
        if self.output_dir is not None:
            end_run(self.output_dir, self.identities[self.mesh.rank], ending)

    def _leave_to_parent(self) -> None:
        """A data loader's worker must not keep a dead rank's lines open."""
        global _watchdog
        is_loading = self.training and self.mesh.progress.position.phase != "on_step"
        if is_forked_by_a_data_loader() or (is_loading and self.termination.can_resume):
            obey_only_the_parent()
        self.termination.stop_listening(self._ringer.fileno())
        for line in self._lines.values():
            line.socket.close()
        if self.alone:
            _watchdog = None  # its thread was not forked


def thread_stacks(thread_id: int) -> str:
    """That thread's, and then any of autograd's, which run a GPU's backward pass."""
    frames = sys._current_frames()  # noqa: SLF001
    made_by_python = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy")}
    shown = [thread_id, *frames.keys() - made_by_python]
    stacks = ("".join(traceback.format_stack(frames[i], limit=25)) for i in shown if i in frames)
    return "In a thread of autograd's or another library's:\n".join(stacks)


def announce(report: Report, output_dir: Path | None, *, replace: bool = False) -> None:
    """With `replace`, several ranks may write the same report, and one file results."""
    path = write_report(report, output_dir, replace=replace)
    where = report["evidence"].get("stack") or report["evidence"].get("traceback") or ""
    lines = [str(TrainingFault(report))]
    if where:
        lines.append(where.rstrip())
    if path:
        lines.append(f"The fault report is in {path}; `hvtrain report` shows it.")
    level = logging.ERROR if report["fatal"] else logging.WARNING
    log.log(level, "%s", "\n".join(lines))


_watchdog: Watchdog | None = None


def start_watchdog(mesh: Mesh) -> Watchdog:
    """This process's only one. All ranks make their first call together."""
    global _watchdog
    if _watchdog is None:
        (started := Watchdog(mesh)).start()
        _watchdog = started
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

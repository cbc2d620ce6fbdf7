"""A thread on each rank that ends the whole job when one rank hangs, dies or leaves.

At each beat it sends this rank's status on the line, and gives `liveness.judge` what it has heard.
Rank 0 hears from all and judges all. The others judge only rank 0, in case it is the casualty.
"""

import os
import signal
import socket
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from hvtrain.comm.board import Board
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.polling import end_waits
from hvtrain.control import processes
from hvtrain.control.line import RING, Line, connect
from hvtrain.control.liveness import DEFAULT_TIMEOUT, LIVE, Peer, abort_report, judge, time_limit
from hvtrain.control.lookout import Lookout
from hvtrain.control.stop import Termination, grace_seconds
from hvtrain.errors import TrainingFault
from hvtrain.report import Report, announce
from hvtrain.runs import EXIT_PREEMPTED, EXIT_TRAINING_FAULT, FOLDER_VARIABLE, end_run

_BEAT_SECONDS = 0.25
_VERDICT_SECONDS = 5.0  # how long a rank that has failed waits to hear who is at fault
_GRACE_SECONDS = 3.0  # for the training thread to raise, and for the user's handlers to run
_STILL_SECONDS = 0.5  # without a move, after which the watchdog looks for the cause
_ABORT_SECONDS = 2.0  # of an abort's delay, in which a better cause may yet come to light


class Watchdog:
    def __init__(self, mesh: Mesh) -> None:
        """All ranks make one together."""
        grace = grace_seconds()
        self.mesh = mesh
        self.alone = mesh.size == 1
        self.timeout: float | None = None  # the latest guard's
        self.given: float | None = None  # the same, if the user chose it
        self.job_timeout: float | None = None  # `init`'s, which also holds outside all guards
        folder = os.environ.get(FOLDER_VARIABLE)
        self.output_dir = Path(folder) if folder else None
        self.training = 0  # how many guards are open
        self.verdict: Report | None = None
        self.thread_id = threading.get_ident()
        self._state = "running"  # `Peer.state` lists the others
        self._own_report: Report | None = None
        self._warned_at: object = None
        self._lookout = Lookout(mesh.progress)
        self._aborting_since: float | None = None
        self._decided = threading.Event()  # there is a verdict
        self._published = threading.Event()  # the others have been sent the latest state
        self._launchers = [] if self.alone else processes.launchers()

        self.identities = mesh.world.gather(processes.identify(os.getpid()))
        connections = {} if self.alone else connect(mesh)
        bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self.line = Line(connections, bell)
        self.termination = Termination(self._ringer.fileno(), grace, alone=self.alone)
        self._boards = {rank: Board() for rank in connections}
        for rank, path in enumerate(mesh.world.gather(self.alone or mesh.progress.board.share())):
            if rank in self._boards and path and processes.is_running_here(self.identities[rank]):
                self._boards[rank].follow(path)
        now = time.monotonic()
        statuses = mesh.world.gather(self._status(with_stack=False))
        self._peers = {rank: Peer(statuses[rank], now, now) for rank in (mesh.rank, *connections)}

    # What the training thread calls.

    def start(self) -> None:
        self.termination.defer(False)
        threading.Thread(target=self._run, name="hvtrain-watchdog", daemon=True).start()

    def retire(self) -> None:
        """All ranks call this after a pre-emption's save. However they then end, it is no fault."""
        self.termination.has_saved = True
        self.termination.ask()
        self.note_ending("pre-empted")
        self.mesh.world.barrier()  # none may exit while another's watchdog still judges

    def fail(self, report: Report, *, cut_off: bool) -> Report:
        """Tell the job of this rank's error, and return the job's verdict.

        A rank that is `cut_off` has lost a peer, which may well be the one at fault.
        """
        if cut_off:
            self._publish("cut off", report)
            self._decided.wait(_VERDICT_SECONDS)
        if self.verdict is None:
            self._publish("failed", report)
            self._decided.wait(_VERDICT_SECONDS)
        return self.verdict or report

    def take_leave(self, *, interrupted: bool) -> None:
        """Say that this rank is exiting, and stay for as long as its exit would harm the others."""
        self._publish("terminated" if interrupted else "exited")
        self._published.wait(_VERDICT_SECONDS)
        if interrupted or not self.mesh.backend.exit_ends_other_groups:
            return
        first = self._peers[0]
        # Not for ever, because a peer may need this rank in a call that hvtrain cannot see.
        deadline = time.monotonic() + (self.timeout or DEFAULT_TIMEOUT)
        while not (first.closed or first.status["all_exited"] or time.monotonic() > deadline):
            if self._decided.wait(_BEAT_SECONDS / 10):
                return

    def note_ending(self, ending: str) -> None:
        """In the output folder, for `hvtrain restart`."""
        if self.output_dir is not None:
            end_run(self.output_dir, self.identities[self.mesh.rank], ending)

    def kill_lost_ranks(self) -> None:
        if self.verdict is not None and self.verdict["kind"] == "rank-lost":
            for rank in set(self.verdict["ranks"]) - {self.mesh.rank}:
                processes.kill_if_here(self.identities[rank])

    def _publish(self, state: str, report: Report | None = None) -> None:
        self._own_report = report
        self._state = state
        self._published.clear()
        self._ringer.send(RING)

    # The watchdog's own thread.

    def _run(self) -> None:
        now = next_beat = time.monotonic()
        report = None
        while report is None:
            rung = self.line.receive(max(0.0, next_beat - now))
            now = self._discount_own_pause(now)
            self.termination.hear(rung)
            for rank, status in self.line.take("heartbeat").items():
                self._peers[rank].hear(status, now)
            for rank, connection in self.line.connections.items():
                self._peers[rank].closed = connection.closed
            if verdicts := self.line.take("verdict"):
                _, report = verdicts.popitem()
            elif rung or now >= next_beat:
                next_beat = now + _BEAT_SECONDS
                report = self._beat(now)
        self._end_job(report)

    def _discount_own_pause(self, woke_at: float) -> float:
        """If this process was stopped or starved, its peers have not really been silent."""
        now = time.monotonic()
        if (pause := now - woke_at - _BEAT_SECONDS) > 1:
            for peer in self._peers.values():
                peer.heard_at += pause
                peer.moved_at += pause
        return now

    def _beat(self, now: float) -> Report | None:
        """Returns a verdict that ends the job."""
        must_end = self._is_time_to_end()
        if must_end and self._is_only_preempted():
            self._leave_for_a_restart()
        if must_end and self._state in LIVE:
            self._state = "terminated"
        status = self._send_heartbeat(now)
        # Before ending, since a launcher sends SIGTERM after a fault that has yet to be reported.
        if not self.termination.has_saved and (report := self._judge(now)):
            self.line.send("verdict", report)
            return report
        if must_end:
            self.line.send("heartbeat", status | {"state": "terminated"})
            processes.exit_now(128 + signal.SIGTERM)
        return None

    def _is_time_to_end(self) -> bool:
        """A launcher's death counts as SIGTERM, and so does a peer's pre-emption."""
        peers = self._peers.values()
        is_orphaned = not all(map(processes.is_running_here, self._launchers))
        if is_orphaned or any(peer.status["preempted"] for peer in peers):
            self.termination.ask()
        is_whole = all(peer.state == "running" and not peer.closed for peer in peers)
        return self.termination.is_due(is_job_whole=is_whole)

    def _is_only_preempted(self) -> bool:
        """As against ended by a launcher, after a rank has failed or was lost."""
        if not self.termination.can_resume or self.termination.is_asked_again:
            return False
        if self.termination.has_saved or self._state not in LIVE:
            return False
        return all(
            peer.state == "pre-empted" or (peer.state in LIVE and not peer.closed)
            for peer in self._peers.values()
        )

    def _leave_for_a_restart(self) -> NoReturn:
        """With nothing new to save, or no time left for it. The others follow, with no report."""
        self.note_ending("pre-empted")
        self._state = "pre-empted"
        self.line.send("heartbeat", self._status(with_stack=False))
        processes.exit_now(EXIT_PREEMPTED)

    def _send_heartbeat(self, now: float) -> dict[str, Any]:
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
        self.line.send("heartbeat", status, droppable=status["state"] == "running")
        if status["state"] == self._state:  # or the training thread has just changed it
            self._published.set()
        return status

    def _status(self, *, with_stack: bool) -> dict[str, Any]:
        """A heartbeat: all that `liveness.judge` knows of this rank."""
        mesh = self.mesh
        progress = mesh.progress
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
            "stack": processes.thread_stacks(self.thread_id) if with_stack else None,
        }
        return status | self._lookout.corrections()

    def _others_have_left(self) -> bool:
        """As far as this rank hears of them. Only rank 0 hears of all."""
        others = (self._peers[rank] for rank in self.line.connections)
        return all(peer.closed or peer.state == "exited" for peer in others)

    def _fail_before_an_abort(self, own: Peer, now: float) -> None:
        """If every rank were aborted at once, none would be left to write a report."""
        if self._state not in LIVE or not self.training:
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
        # A silent rank of this host still shows where it has got to since its last heartbeat.
        for rank, board in self._boards.items():
            peer = peers[rank]
            is_silent = peer.closed or now - peer.heard_at > 2 * _BEAT_SECONDS
            if is_silent and not (shown := board.read()).items() <= peer.status.items():
                peer.status |= shown | {"waiting_in": None}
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
            self.kill_lost_ranks()
            time.sleep(_GRACE_SECONDS * 2 / 3)
        processes.exit_now(EXIT_TRAINING_FAULT)

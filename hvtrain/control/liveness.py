"""From what each rank last said, and when, to the one that is at fault. No clocks, no sockets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from hvtrain.control.exceptions import NETWORK_ADVICE
from hvtrain.report import Report, make_report, name_ranks

DEFAULT_TIMEOUT = 600.0
LIVE = ("running", "cut off")  # the states of a rank that has neither failed nor left
SETTLE_SECONDS = 1.5  # several heartbeats, so that a wait which has just ended is not held to last
BUSY_PATIENCE = 10  # timeouts of silence; long work in C may keep the GIL from the heartbeat

_LOST_ADVICE = (
    "Look in that host's system log (`dmesg`) for the out-of-memory killer, and for a crash or a "
    "pre-emption. Run the same command again to resume from the last checkpoint."
)
_HANG_ADVICE = (
    "Its stack shows where it is stuck. If that work is only slow, put it inside "
    "`with job.busy():` or raise `timeout`."
)
_GOES_ON = "The job goes on, since no `timeout` was given that holds here."


@dataclass
class Peer:
    """`status` is the rank's last heartbeat. The times are on the judge's clock."""

    status: dict[str, Any]
    heard_at: float
    moved_at: float
    closed: bool = False

    def hear(self, status: dict[str, Any], now: float) -> None:
        if any(status[key] != self.status[key] for key in ("moves", "state")):
            self.moved_at = now
        self.status = status
        self.heard_at = now

    @property
    def state(self) -> str:
        """running, exited, pre-empted, terminated (by a signal), failed, or cut off."""
        return self.status["state"]

    def waits_for(self, rank: int) -> bool:
        others = self.status["waiting_for"]
        return bool(self.status["waiting_in"]) and (others is None or rank in others)


def time_limit(peers: dict[int, Peer]) -> tuple[float, bool]:
    """The seconds without progress that make a hang, and whether one ends the job.

    Where a program may only be slow, a limit that the user did not choose ends nothing.
    """
    statuses = [peer.status for peer in peers.values()]
    waits = any(status["waiting_in"] for status in statuses)
    is_working = waits or any(status["training"] for status in statuses)
    key = "given" if is_working else "job_timeout"
    if given := [status[key] for status in statuses if status[key]]:
        return max(given), True
    if not is_working:
        return DEFAULT_TIMEOUT, False
    usual = [status["timeout"] for status in statuses]
    return max(seconds or DEFAULT_TIMEOUT for seconds in usual), waits and all(usual)


def judge(
    peers: dict[int, Peer], now: float, *, whole: bool, parameters: Sequence[str] = ()
) -> Report | None:
    """`whole` says that `peers` is the whole job, and not just one rank and rank 0."""
    live = {rank: peer for rank, peer in peers.items() if peer.state in LIVE}
    timeout, ends = time_limit(peers)
    stall = None
    stuck = all(now - p.moved_at > timeout and not p.status["busy"] for p in live.values())
    for rank, peer in live.items():
        if peer.closed and not any(map(_means_to_train, peers.values())):
            continue  # before any training, a program may leave as it likes
        if peer.closed:
            # If Horovod started MPI, one rank's exit ends it, and crashes those that still use it.
            gone = [other for other, p in peers.items() if p.state == "exited"]
            if gone and peer.status["training"]:
                return _left_early(peers, gone[0])
            return _lost(peers, rank, "died without a word, as after SIGKILL or a crash")
        patience = timeout
        if stuck:
            # A stopped rank last moved before it last spoke, so it would pass for a hung one first.
            patience = timeout / 2
        elif peer.status["busy"]:
            patience = timeout * BUSY_PATIENCE
        if (silence := now - peer.heard_at) > patience:
            how = f"has sent no heartbeat for {silence:.0f} s, as if stopped or holding the GIL"
            stall = stall or _lost(peers, rank, how)
    if failed := [rank for rank, peer in peers.items() if peer.state == "failed"]:
        first = peers[min(failed, key=lambda rank: peers[rank].moved_at)]
        if whole or first.closed:  # else rank 0 is there to announce it
            return first.status["report"]
    for rank, peer in peers.items():
        if peer.state == "exited" and any(_misses(v, rank, peer, now) for v in peers.values()):
            return _left_early(peers, rank)
        if live and peer.state == "terminated" and now - peer.moved_at > SETTLE_SECONDS / 2:
            return _lost(peers, rank, "was ended by a signal that the others did not get")
    if stall is None and whole and live:
        if report := _frozen_apart(peers, now, parameters):
            return report
        if stuck:
            stall = _stuck(peers, live, timeout)
    if stall is not None and not ends:
        return stall | {"fatal": False, "advice": f"{stall['advice']} {_GOES_ON}"}
    return stall


def _means_to_train(peer: Peer) -> bool:
    return any(peer.status.get(key) for key in ("timeout", "waiting_in", "output_dir"))


def abort_report(own: Peer) -> Report:
    """For a rank that a thread of another library is about to end."""
    rank = own.status["rank"]
    how = "is being aborted by a library's thread, whose error is in the rank's output"
    report = _lost({rank: own}, rank, how)
    if own.status["waiting_in"]:
        return report | {"kind": "network-error", "advice": NETWORK_ADVICE}
    return report


def _frozen_apart(peers: dict[int, Peer], now: float, parameters: Sequence[str]) -> Report | None:
    held_up = {
        rank: peer.status["trained"]
        for rank, peer in peers.items()
        if peer.status["waiting_in"] and now - peer.moved_at > SETTLE_SECONDS
    }
    tables = sorted({*map(tuple, held_up.values())})
    for (turn, one), (other_turn, other) in combinations(tables, 2):
        if turn != other_turn:
            continue
        pairs = zip(one, other, parameters, strict=False)
        for number, (mark, other_mark, name) in enumerate(pairs):
            if {mark, other_mark} == {"0", "1"}:
                marks = {r: table[number:][:1] for r, (at, table) in held_up.items() if at == turn}
                frozen, trained = ([r for r in marks if marks[r] == m] for m in "01")
                message = (
                    f"'{name}' is frozen on {name_ranks(frozen)} and trained on "
                    f"{name_ranks(trained)}, so they do not sum the same gradients."
                )
                advice = "Change requires_grad on every rank, at the same step."
                ranks = min(frozen, trained, key=len)
                report = _report("collective-mismatch", peers, ranks, message, advice)
                return report | {"module": name}
    return None


def _misses(victim: Peer, rank: int, gone: Peer, now: float) -> bool:
    if victim.state == "terminated":  # by the launcher, because of that exit
        return victim.status["training"]
    waited = now - max(victim.moved_at, gone.moved_at) > SETTLE_SECONDS
    return victim.state == "cut off" or (
        victim.state == "running" and victim.waits_for(rank) and waited
    )


def _lost(peers: dict[int, Peer], rank: int, how: str) -> Report:
    message = f"this rank {how}. It was last seen {_doing(peers[rank])}."
    return _report("rank-lost", peers, [rank], message, _LOST_ADVICE)


def _left_early(peers: dict[int, Peer], rank: int) -> Report:
    message = f"this rank exited early, {_doing(peers[rank])}, while the others still needed it."
    advice = (
        "Look for sys.exit, a `return` or a shorter loop on this rank. Every rank must make the "
        "same calls; Trainer.fit and evaluate take care of uneven data."
    )
    return _report("rank-error", peers, [rank], message, advice)


def _stuck(peers: dict[int, Peer], live: dict[int, Peer], timeout: float) -> Report:
    waits = "; ".join(
        f"rank {r} is at step {p.status['step']}, {_doing(p)}" for r, p in live.items()
    )
    summary = f"no rank has made progress for {timeout:g} s"
    if roots := [rank for rank, peer in live.items() if not peer.status["waiting_in"]]:
        who = "this one waits" if len(roots) == 1 else "these wait"
        message = f"{summary}, and {who} for no other: {waits}."
        return _report("hang", peers, roots, message, _HANG_ADVICE)
    places = {(peer.status["step"], peer.status["waiting_in"]) for peer in live.values()}
    receivers = [rank for rank, peer in live.items() if peer.status["waiting_in"] == "receive"]
    if len({step for step, _ in places}) > 1 or (len(places) > 1 and not receivers):
        advice = "Every rank must make the same collective calls in the same order."
        message = f"the ranks wait in different calls: {waits}."
        return _report("collective-mismatch", peers, live, message, advice)
    ranks = list(live)
    if receivers:
        receiver = min(receivers, key=lambda rank: _earliness(live[rank].status))
        ranks = [receiver, *live[receiver].status["waiting_for"]]
    message = f"{summary}. All wait, so a message between {name_ranks(ranks)} was lost: {waits}."
    advice = "Check the network between these ranks, and run `hvtrain doctor` under the launcher."
    return _report("hang", peers, ranks, message, advice)


def _earliness(status: dict[str, Any]) -> tuple[bool, int, int]:
    microbatch = status["microbatch"] or 0
    stage = status["stage"] or 0
    if status["phase"] == "backward":
        return True, microbatch, -stage
    return False, microbatch, stage


def _doing(peer: Peer) -> str:
    status = peer.status
    if status["waiting_in"]:
        others = [rank for rank in status["waiting_for"] or () if rank != status["rank"]]
        return f"waiting in {status['waiting_in']} for {name_ranks(others) or 'the others'}"
    return f"in phase '{status['phase']}'"


def _report(
    kind: str, peers: dict[int, Peer], ranks: Iterable[int], message: str, advice: str
) -> Report:
    ranks = list(ranks)
    root = peers[ranks[0]].status
    position = root["phase"], root["stage"], root["microbatch"]
    if kind == "hang" and root["phase"] == "device" and root["unfinished"]:
        position = root["unfinished"]
    phase, stage, microbatch = position
    if stage is None:
        stage = root["own_stage"]
    shown = ("state", "step", "phase", "stage", "microbatch", "waiting_in", "waiting_for", "stack")
    statuses = {
        rank: {key: peer.status[key] for key in (*shown, "finished", "unfinished")}
        for rank, peer in sorted(peers.items())
    }
    evidence = {"ranks": statuses}
    if root["stack"]:
        evidence["stack"] = root["stack"]
    return make_report(
        kind,
        message,
        advice,
        step=root["step"],
        ranks=ranks,
        stage=stage,
        microbatch=microbatch,
        phase=phase,
        evidence=evidence,
    )

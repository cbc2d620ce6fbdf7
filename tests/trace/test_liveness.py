"""Who is at fault, in the orders of events that real jobs meet only by chance."""

import pytest

from hvtrain.control.liveness import Peer, judge

TIMEOUT = 10


def peer(rank, moved_at, heard_at, **status):
    blank = dict.fromkeys(("stage", "own_stage", "microbatch", "finished", "unfinished", "stack"))
    blank |= {"waiting_in": None, "waiting_for": None, "busy": False, "training": True}
    blank |= {"timeout": TIMEOUT, "given": None, "job_timeout": None, "trained": (0, "")}
    usual = {"rank": rank, "state": "running", "step": 3, "phase": "forward"}
    return Peer(blank | usual | status, heard_at, moved_at)


@pytest.mark.parametrize(
    ("now", "heard_at", "busy", "kind"),
    [
        (9, 9, False, None),
        (11, 11, False, "hang"),
        (11, 2, False, "rank-lost"),  # stopped soon after its last move
        (500, 500, True, None),
        (50, 2, True, None),
        (103, 2, True, "rank-lost"),
    ],
)
def test_a_rank_that_is_waited_for(now, heard_at, busy, kind):
    peers = {0: peer(0, 0, now, waiting_in="receive"), 1: peer(1, 0, heard_at, busy=busy)}
    report = judge(peers, now, whole=True)
    assert (report and (report["kind"], report["ranks"])) == (kind and (kind, [1]))


@pytest.mark.parametrize(("training", "blamed"), [(True, 0), (False, 1)])
def test_a_crash_in_training_after_a_peers_exit_is_that_peers_fault(training, blamed):
    peers = {0: peer(0, 0, 0, state="exited"), 1: peer(1, 0, 0, training=training)}
    peers[1].closed = True
    assert judge(peers, 0, whole=True)["ranks"] == [blamed]


@pytest.mark.parametrize(
    ("first", "second", "now", "fatal"),
    [
        ({}, {}, 11, False),  # all are stuck in training
        ({"given": TIMEOUT}, {}, 11, True),
        ({"waiting_in": "gather"}, {"training": False, "timeout": None}, 599, None),  # a download
        ({"waiting_in": "gather"}, {"training": False, "timeout": None}, 601, False),
        ({"waiting_in": "gather", "given": TIMEOUT}, {"timeout": None}, 11, True),
        ({"training": False, "given": TIMEOUT}, {"training": False}, 599, None),  # after training
        ({"training": False, "given": TIMEOUT}, {"training": False}, 601, False),
        ({"training": False, "job_timeout": 20}, {"training": False}, 21, True),
    ],
)
def test_what_may_only_be_slow_is_ended_only_by_the_users_own_timeout(first, second, now, fatal):
    report = judge({0: peer(0, 0, now, **first), 1: peer(1, 0, now, **second)}, now, whole=True)
    assert (report and report["fatal"]) == fatal

"""Who is at fault, in the orders of events that real jobs meet only by chance."""

import pytest

from hvtrain.faults.liveness import Peer, judge

TIMEOUT = 10


def peer(rank, moved_at, heard_at, **status):
    blank = dict.fromkeys(("stage", "own_stage", "microbatch", "finished", "unfinished", "stack"))
    blank |= {"waiting_in": None, "waiting_for": None, "busy": False, "training": True}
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
    report = judge(peers, now, TIMEOUT, whole=True)
    assert (report and (report["kind"], report["ranks"])) == (kind and (kind, [1]))


@pytest.mark.parametrize(("training", "blamed"), [(True, 0), (False, 1)])
def test_a_crash_in_training_after_a_peers_exit_is_that_peers_fault(training, blamed):
    peers = {0: peer(0, 0, 0, state="exited"), 1: peer(1, 0, 0, training=training)}
    peers[1].closed = True
    assert judge(peers, 0, TIMEOUT, whole=True)["ranks"] == [blamed]


def test_slow_work_that_no_rank_waits_for_is_no_hang():
    assert judge({rank: peer(rank, 0, 99) for rank in (0, 1)}, 99, TIMEOUT, whole=True) is None

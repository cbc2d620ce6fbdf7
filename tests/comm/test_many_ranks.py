"""The mesh, the status and the watchdog's verdicts, for a job of 512 simulated ranks."""

import random
from types import SimpleNamespace

import pytest

from hvtrain.comm.grid import Grid, Place
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.progress import Progress
from hvtrain.control.liveness import judge
from hvtrain.faults.checks.different_work import unequal_batches
from hvtrain.faults.status import ROW, Flag, Row, StepStatus
from tests.trace.test_liveness import TIMEOUT, peer

SIZE = 512
CULPRITS = [0, SIZE - 1, *random.Random(0).sample(range(SIZE), 3)]


def mesh_of(rank, stages):
    return Mesh(SimpleNamespace(rank=rank, size=SIZE), stages, Progress())


def test_every_rank_has_one_place_and_a_stages_tensor_ranks_are_neighbours():
    grid = Grid(replicas=16, stages=8, tensor_ranks=4)
    assert [grid.rank_at(grid.place_of(rank)) for rank in range(SIZE)] == list(range(SIZE))
    assert grid.place_of(100) == Place(replica=3, stage=1, tensor_rank=0)
    assert grid.select(replica=3, stage=1) == (100, 101, 102, 103)
    assert grid.select(replica=1, stage=[7, 0, 7], tensor_rank=2) == (34, 62)


@pytest.mark.parametrize("stages", [1, 8, SIZE])
def test_all_members_of_a_group_agree_on_it(stages):
    meshes = [mesh_of(rank, stages) for rank in range(SIZE)]
    for mesh in meshes:
        replica, copies = mesh.own_replica.ranks, mesh.copies.ranks
        assert (len(replica), len(copies)) == (stages, SIZE // stages)
        assert set(replica) & set(copies) == {mesh.rank}
        assert meshes[replica[0]].own_replica.ranks == replica
        assert meshes[copies[0]].copies.ranks == copies


@pytest.mark.parametrize("culprit", CULPRITS)
def test_the_status_adds_all_ranks_up_and_finds_the_one_that_differs(culprit):
    rows = [Row(7, microbatches=4, loss=rank, divisor=2, squared_norm=0.5) for rank in range(SIZE)]
    rows[culprit] = rows[culprit]._replace(flags=Flag.OUT_OF_MEMORY)
    status = StepStatus([Row(*ROW.unpack(ROW.pack(*row))) for row in rows], used=0)
    assert (status.loss, status.count, status.squared_norm) == (sum(range(SIZE)), 1024, 256)
    assert status.failed and status.ranks_with(Flag.OUT_OF_MEMORY) == [culprit]

    batches = [f"the batch of replica {rank // 8}" for rank in range(SIZE)]
    assert unequal_batches(mesh_of(0, 8), 7, batches) is None
    batches[culprit] = "another batch"
    report = unequal_batches(mesh_of(0, 8), 7, batches)
    assert report["ranks"] == list(mesh_of(culprit, 8).own_replica.ranks)


@pytest.mark.parametrize("culprit", CULPRITS)
@pytest.mark.parametrize(
    ("accident", "kind"),
    [
        ("hangs", "hang"),
        ("dies", "rank-lost"),
        ("is stopped", "rank-lost"),
        ("exits", "rank-error"),
    ],
)
def test_the_watchdog_names_the_rank_for_which_all_others_wait(culprit, accident, kind):
    now = TIMEOUT + 1
    peers = {rank: peer(rank, 0, now, waiting_in="the step's status") for rank in range(SIZE)}
    heard_at = 0 if accident == "is stopped" else now
    peers[culprit] = peer(
        culprit, 0, heard_at, state="exited" if accident == "exits" else "running"
    )
    peers[culprit].closed = accident == "dies"
    report = judge(peers, now, whole=True)
    assert (report["kind"], report["ranks"], report["fatal"]) == (kind, [culprit], True)


def test_the_watchdog_lets_a_healthy_job_be():
    peers = {rank: peer(rank, 99, 100, waiting_in="receive") for rank in range(SIZE)}
    assert judge(peers, 100, whole=True) is None

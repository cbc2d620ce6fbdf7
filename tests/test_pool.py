"""The pool itself: if it lost a rank's failure, every test on it would pass."""

import logging
import os
import signal
import time

import psutil
import pytest
import torch

import hvtrain
from hvtrain.control.guard import start_watchdog
from hvtrain.job import current_job
from tests.launch import LAUNCHERS, RunningJob, on_ranks
from tests.pool import Pool, Ranks, on_pool
from tests.toys import make_trainer, mlp, vector_batch


def place(word):
    job = current_job()
    print(word, job.rank)
    return job.rank, job.stage, os.getpid(), hash("text")


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=lambda launcher: str(Ranks(launcher, 2)))
def test_the_same_ranks_serve_any_layout_and_rest_in_between(pool, launcher):
    ranks = pool(launcher, 2)
    first = ranks.run(place, "first", stages=2)
    second = ranks.run(place, "second")
    assert [found[:2] for found in first + second] == [(0, 0), (1, 1), (0, 0), (1, 0)]
    assert ranks.outputs == ["second 0\n", "second 1\n"]
    assert [found[2:] for found in first] == [found[2:] for found in second]
    assert first[0][3] != first[1][3]
    processes = [psutil.Process(found[2]) for found in first]
    while any(process.status() != psutil.STATUS_STOPPED for process in processes):
        time.sleep(0.01)


@on_pool(Ranks("mpi", 2, stages=2))
def test_a_marked_test_runs_on_the_ranks(job, tmp_path):
    (tmp_path / str(job.rank)).touch()
    job.barrier()
    assert (job.stages, sorted(path.name for path in tmp_path.iterdir())) == (2, ["0", "1"])


def state():
    job = current_job()
    watchdog = start_watchdog(job.mesh)
    limits = watchdog.timeout, watchdog.given, watchdog.job_timeout, watchdog.output_dir
    handlers = len(logging.getLogger("hvtrain").handlers)
    return limits, handlers, job.mesh.progress.step, os.environ.get("LEFT"), torch.rand(1).item()


def leave_a_mess(folder):
    hvtrain.init(timeout=100)
    os.environ["LEFT"] = "behind"
    logging.getLogger("hvtrain").addHandler(logging.NullHandler())
    make_trainer(mlp(), output_dir=folder, timeout=100).step(*vector_batch(0))


def test_a_call_leaves_nothing_to_the_next(pool, tmp_path):
    ranks = pool("mpi", 2)
    before = ranks.run(state)
    ranks.run(leave_a_mess, tmp_path)
    assert ranks.run(state) == before
    assert before[0] != before[1]


def go_wrong(how):
    job = current_job()
    print("last words", flush=True)
    if job.rank == job.size - 1:
        if how == "raise":
            raise KeyError("the cause")
        if how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600)
    job.barrier()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_ends(pid):
    """A killed process takes a moment to give its memory back."""
    deadline = time.monotonic() + 30
    while not is_gone(pid):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("launcher", "size", "how", "expected"),
    [
        ("mpi", 2, "raise", "(?s)rank 1 ---.*KeyError: 'the cause'.*rank 0 ---.*still running"),
        ("alone", 1, "die", "(?s)This rank died.*last words"),
        ("alone", 1, "hang", "(?s)still running after 1 s.*last words.*in go_wrong"),
    ],
)
def test_a_failure_fails_the_test_and_ends_the_job(pool, launcher, size, how, expected):
    ranks = pool(launcher, size)
    pids = ranks.run(pid)
    with pytest.raises(pytest.fail.Exception, match=expected):
        ranks.run(go_wrong, how, timeout=1 if how == "hang" else 60)
    for rank in pids:
        assert_ends(rank)


def pid():
    return os.getpid()


def keep_a_pool():
    ranks = Pool("alone", 1, {})
    print("pid", *ranks.run(pid), flush=True)
    time.sleep(3600)


def test_no_rank_outlives_a_killed_pytest():
    with RunningJob("alone", 1, on_ranks(keep_a_pool)) as job:
        job.wait_until(lambda: job.output().endswith("\n"))
        rank = int(job.output().split()[-1])
        job.process.kill()
        assert_ends(rank)

"""One rank's accident ends the whole job soon, with that rank in the report and no process left.

A plain run takes a subset in which each accident, launcher, executor and victim appears;
`make accidents` runs every combination.
"""

import itertools
import json
import os
import signal
import sys
import time
from functools import partialmethod
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import hvtrain
from hvtrain.comm.backends.gloo import GlooWire
from hvtrain.comm.backends.mpi import MpiWire
from hvtrain.job import current_job
from tests.faults import assert_fault
from tests.launch import RunningJob, on_ranks
from tests.toys import make_trainer, mlp, vector_batch

TIMEOUT = 4


def sleep_for_ever():
    time.sleep(3600)


def raising(error):
    def happen():
        raise error

    return happen


# name: (where it strikes, what happens, the report's kind)
ACCIDENTS = {
    "exception": ("module", raising(KeyError("the cause")), "rank-error"),
    "exception outside the step": ("on_step", raising(KeyError("the cause")), "rank-error"),
    "exit 0": ("module", lambda: sys.exit(0), "rank-error"),
    "exit 3": ("on_step", lambda: sys.exit(3), "rank-error"),
    "SIGKILL": ("module", lambda: os.kill(os.getpid(), signal.SIGKILL), "rank-lost"),
    "SIGSTOP": ("module", lambda: os.kill(os.getpid(), signal.SIGSTOP), "rank-lost"),
    "module sleeps": ("module", sleep_for_ever, "hang"),
    "loader sleeps": ("loader", sleep_for_ever, "hang"),
    "extra collective": ("on_step", lambda: current_job().barrier(), "collective-mismatch"),
    "device error": (
        "module",
        raising(torch.AcceleratorError("CUDA error: timed out")),
        "device-error",
    ),
    "optimizer out of memory": (
        "optimizer",
        raising(torch.OutOfMemoryError("full")),
        "out-of-memory",
    ),
    "dropped message": ("link", None, "hang"),
    "short message": ("link", None, "collective-mismatch"),
}


def train(stages, folder, accident="", victim="-1"):
    job, folder = hvtrain.init(stages=int(stages)), Path(folder)
    model, (place, happen, _) = mlp(), ACCIDENTS.get(accident, (None, None, None))
    trainer = make_trainer(model, output_dir=folder, timeout=TIMEOUT)
    stage = job.stage if job.stages > 1 else 1

    def strikes(here):
        if here != place or job.rank != int(victim) or trainer.steps_done < 2:
            return False
        if not (folder / "struck").exists():
            (folder / "struck").write_text(str(time.monotonic()))
        return happen is None or happen()

    def faulty_link(wire, send, buffer):
        if not strikes("link"):
            send(wire, buffer)
        elif accident == "short message":
            send(wire, buffer[:-32])

    def batches():
        for batch in DataLoader([vector_batch(0)] * 10**6, None, num_workers=1):
            strikes("loader")
            yield batch

    def on_step(result):
        (folder / f"pid-{job.rank}").write_text(str(os.getpid()))
        strikes("on_step")

    for wire in (GlooWire, MpiWire):
        wire.send = partialmethod(faulty_link, wire.send)
    model[2 * stage][0].register_forward_hook(lambda *_: strikes("module") or None)
    trainer.optimizer.register_step_pre_hook(lambda *_: strikes("optimizer") or None)
    trainer.fit(batches(), 10**6, on_step)


def reports_in(folder):
    return [json.loads(path.read_text()) for path in folder.glob("faults/*.json")]


def matrix():
    settings = list(itertools.product(("mpi", "gloo"), (1, 2), (0, 1)))
    for index, (accident, (place, _, _)) in enumerate(ACCIDENTS.items()):
        possible = [setting for setting in settings if place != "link" or setting[1] == 2]
        in_one_rank = [("torchrun", 1, 1)] * (place == "on_step")
        for setting in [*possible, ("torchrun", 2, 1), *in_one_rank]:
            covering = setting == possible[3 * index % len(possible)]
            yield pytest.param(accident, *setting, marks=[] if covering else pytest.mark.exhaustive)


@pytest.mark.parametrize(("accident", "launcher", "stages", "victim"), list(matrix()))
def test_an_accident_ends_the_job_and_names_its_rank(accident, launcher, stages, victim, tmp_path):
    with RunningJob(launcher, 2, on_ranks(train, stages, tmp_path, accident, victim)) as job:
        ended = job.wait(120)
    seconds = ended.ended_at - float((tmp_path / "struck").read_text())
    print(f"ended {seconds:.1f} s after the accident")
    assert seconds < TIMEOUT + 15
    assert ended.returncode != 0
    assert not ended.survivors
    assert len(reports_in(tmp_path)) == 1, ended.output
    (report,), (place, _, kind) = reports_in(tmp_path), ACCIDENTS[accident]
    both = place == "link" or kind == "collective-mismatch"
    assert_fault(report, kind, ranks=[0, 1] if both else [victim])
    assert report["step"] in (2, 3)
    if place == "module":
        # A failed device can't be asked, and the checker's had not yet finished stage 0's work.
        own_stage = 0 if kind == "device-error" else 1
        assert_fault(report, kind, stage=victim if stages == 2 else own_stage, phase="forward")
    if "sleeps" in accident:
        assert "sleep_for_ever" in report["evidence"]["stack"]
    if "exception" in accident:
        assert "KeyError: 'the cause'" in report["evidence"]["traceback"]


def infer_with_a_stage_missing():
    job = hvtrain.init(stages=2)
    pipe = hvtrain.Pipeline(mlp())
    if job.rank == 1:
        pipe(vector_batch(0)[0])


def test_a_stage_that_leaves_is_named_even_without_a_trainer():
    with RunningJob("mpi", 2, on_ranks(infer_with_a_stage_missing)) as job:
        ended = job.wait(60)
    assert (ended.returncode, ended.survivors) == (1, [])
    assert "rank 0, stage 0: this rank exited early" in ended.output


def signals():
    for launcher in ("mpi", "gloo", "torchrun"):
        for name in ("Ctrl-C", "SIGTERM", "SIGKILL"):
            covering = (launcher, name) in {("mpi", "SIGKILL"), ("gloo", "Ctrl-C")}
            yield pytest.param(launcher, name, marks=[] if covering else pytest.mark.exhaustive)


@pytest.mark.parametrize(("launcher", "name"), list(signals()))
def test_ending_the_launcher_leaves_no_worker_and_blames_no_rank(launcher, name, tmp_path):
    with RunningJob(launcher, 2, on_ranks(train, 1, tmp_path)) as job:
        job.wait_until((tmp_path / "pid-1").exists)
        assert len(job.pids()) >= 5  # the launcher, two ranks and their data loaders
        if name == "Ctrl-C":
            os.killpg(job.process.pid, signal.SIGINT)
        else:
            job.process.send_signal(getattr(signal, name))
        ended = job.wait(60, grace=15)
    assert not ended.survivors
    assert not reports_in(tmp_path)


def test_sigusr1_to_one_rank_saves_and_ends_all_cleanly(tmp_path):
    with RunningJob("mpi", 2, on_ranks(train, 2, tmp_path)) as job:
        job.wait_until((tmp_path / "pid-1").exists)
        os.kill(int(job.wait_until((tmp_path / "pid-1").read_text)), signal.SIGUSR1)
        ended = job.wait(60)
    assert (ended.returncode, ended.survivors, reports_in(tmp_path)) == (0, [], []), ended.output
    resumed = make_trainer(mlp(), output_dir=tmp_path)
    assert resumed.resume()
    assert resumed.steps_done > 1


def slow_but_healthy(folder):
    job = hvtrain.init()
    trainer = make_trainer(mlp(), output_dir=folder, timeout=2)

    def slow_batches():
        for _ in range(8 * job.rank):
            time.sleep(0.4)
            yield vector_batch(0)

    def on_step(_):
        with job.busy():
            time.sleep(3.5 * job.rank)
        trainer.evaluate(slow_batches(), lambda *_: {})

    trainer.fit([vector_batch(0)], 1, on_step)
    time.sleep(3 * job.rank)  # rank 0 has finished, and is not missed


def test_slow_work_and_ending_at_different_times_raise_no_alarm(tmp_path):
    with RunningJob("gloo", 2, on_ranks(slow_but_healthy, tmp_path)) as job:
        ended = job.wait(120)
    assert (ended.returncode, reports_in(tmp_path)) == (0, []), ended.output

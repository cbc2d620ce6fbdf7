"""Kills, pre-emptions and hangs, and what goes on from them without a person."""

import json
import os
import random
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import hvtrain
from hvtrain.cli import restart
from hvtrain.control.guard import guard
from hvtrain.runs import newest_run
from tests.faults import assert_fault
from tests.launch import RunningJob, launch, launcher_command, on_ranks
from tests.toys import WIDTH, assert_identical, make_trainer, mlp, vector_batch

UNCHECKED = {"HVTRAIN_CHECK_STREAMS": "0"}
exhaustive = pytest.mark.exhaustive


def restarting(folder, launcher, ranks, arguments, *options):
    if launcher == "torchrun":
        return RunningJob(launcher, ranks, arguments, UNCHECKED | {"PET_MAX_RESTARTS": "20"})
    command = ["-m", "hvtrain", "restart", *options, folder, "--"]
    return RunningJob(
        "alone", 1, [*command, *launcher_command(launcher, ranks), *arguments], UNCHECKED
    )


def reports_in(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("faults/*.json"))]


def survive(folder):
    """Once the folder is `calm`, it finishes, and compares itself with an unbroken run."""
    job, folder = hvtrain.init(), Path(folder)
    is_last = (folder / "calm").exists()

    def prepare(**options):
        model = nn.Sequential(*mlp(2), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), *mlp(2))
        data = TensorDataset(*vector_batch(0, 168))
        loader = DataLoader(data, 8, sampler=DistributedSampler(data, job.size, job.rank))
        options |= {"optimizer": torch.optim.AdamW, "shard_optimizer": True, "grad_norm": 1.0}
        return make_trainer(model, **options), loader

    trainer, loader = prepare(output_dir=folder, save_every=3)
    trainer.resume()
    print("resumed after step", trainer.steps_done, flush=True)
    steps = trainer.steps_done + 10 if is_last else 10**6
    trainer.fit(loader, steps, lambda _: (folder / f"stepping-{os.getpid()}").touch())
    unbroken, loader = prepare()
    unbroken.fit(loader, steps)
    assert_identical(trainer.pipe.state_dict(), unbroken.pipe.state_dict())
    print("the same bits after step", steps, flush=True)


def choose_victims(job, folder, draw, struck):
    def new_ranks():
        pids = [identity[0] for identity in newest_run(folder).processes]
        is_stepping = all((folder / f"stepping-{pid}").exists() for pid in pids)
        return is_stepping and struck.isdisjoint(pids) and pids

    struck.update(pids := job.wait_until(new_ranks))
    job.wait_until(lambda: any(folder.glob("checkpoints/step-" + "?" * 8)))
    time.sleep(draw.uniform(0, 0.3))
    return draw.sample(pids, draw.choice([1, 1, 3]))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("launcher", "accidents"),
    [
        ("mpi", "K"),
        ("gloo", "T"),
        ("torchrun", "K"),
        pytest.param("mpi", "KTKKTKT", marks=exhaustive),
        pytest.param("gloo", "KKTKTTK", marks=exhaustive),
        pytest.param("torchrun", "TKKTKK", marks=exhaustive),
    ],
)
def test_kills_and_preemptions_change_no_bit(launcher, accidents, tmp_path):
    draw, struck = random.Random(launcher + accidents), set()
    with restarting(tmp_path, launcher, 3, on_ranks(survive, tmp_path)) as job:
        for number, letter in enumerate(accidents, 1):
            victims = choose_victims(job, tmp_path, draw, struck)
            if number == len(accidents):
                (tmp_path / "calm").touch()
            if during_save := draw.random() < 0.5:
                job.wait_until(lambda: any(tmp_path.glob("checkpoints/*.partial/*.*")), pause=0)
            print(letter, f"to {len(victims)} rank(s)", "during a save" * during_save)
            for pid in victims:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL if letter == "K" else signal.SIGTERM)
        ended = job.wait(240)
    print(sorted({*map(int, re.findall(r"resumed after step (\d+)", ended.output))}))
    assert (ended.returncode, ended.survivors) == (0, []), ended.output
    assert ended.output.count("the same bits") == 3
    assert ended.output.count("resumed after") == 3 * (len(accidents) + 1)
    assert ended.output.count("pre-empted after step") == accidents.count("T")
    assert len(reports_in(tmp_path)) <= accidents.count("K"), ended.output
    assert {report["kind"] for report in reports_in(tmp_path)} <= {"rank-lost"}


def train(folder, trouble="", timeout=None):
    """The trouble begins in the third step."""
    job, folder = hvtrain.init(), Path(folder)
    trainer = make_trainer(mlp(), output_dir=folder, timeout=timeout and int(timeout))

    def batches():
        for number, (inputs, target) in enumerate(
            DataLoader([vector_batch(0)] * 10**6, None, num_workers=1), 1
        ):
            if number == 3:
                (folder / f"stepping-{job.rank}").touch()
                while trouble == "stuck":
                    time.sleep(1)
                if trouble == "gil" and job.rank == 1:
                    re.match("(x+)+y", "x" * 99)
                if trouble == "freeze" and job.rank == 1:
                    trainer.pipe.model[1].requires_grad_(False)
            yield inputs * (torch.nan if trouble == "nan" and number == 3 else 1), target

    if trouble == "own loop":
        for batch in batches():
            trainer.step(*batch)
    trainer.fit(batches(), 10**6, lambda _: trouble == "error" and 1 / 0)


@pytest.mark.parametrize("loop", ["fit", "own loop"])
def test_sigterm_to_a_process_and_its_loaders_workers_saves_first(loop, tmp_path):
    with RunningJob("alone", 1, on_ranks(train, tmp_path, loop)) as job:
        job.wait_until((tmp_path / "stepping-0").exists)
        os.killpg(job.process.pid, signal.SIGTERM)
        ended = job.wait(60)
    assert (ended.returncode, ended.survivors, reports_in(tmp_path)) == (75, [], []), ended.output
    assert make_trainer(mlp(), output_dir=tmp_path).resume()


def validate_without_end(folder, when):
    """The last rank gets SIGTERM during the validation after step 2, unless that has happened."""
    job, folder = hvtrain.init(), Path(folder)
    trainer = make_trainer(mlp(), output_dir=folder)
    is_first_launch = not any(folder.glob("checkpoints/*"))
    batches = [vector_batch(job.replica)]

    def validation():
        if is_first_launch and job.rank == job.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        while is_first_launch:
            yield from batches

    def on_step(result):
        if result.step == 2:
            trainer.evaluate(validation())

    if when == "in on_step":
        trainer.fit(batches, 3, on_step)
    else:
        trainer.fit(batches, 2)
        trainer.evaluate(validation())


@pytest.mark.parametrize("when", ["in on_step", "between fits"])
def test_a_preemption_ends_an_evaluation_with_the_step_saved(when, tmp_path):
    ended = launch("mpi", 2, *on_ranks(validate_without_end, tmp_path, when), check=False)
    assert (ended.returncode, reports_in(tmp_path)) == (75, []), ended.output
    assert newest_run(tmp_path).ending == "pre-empted"
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-00000002"]
    steps = []
    trainer = make_trainer(mlp(), output_dir=tmp_path)
    trainer.fit([vector_batch(0)], 3, lambda result: steps.append(result.step))
    assert steps == ([2, 3] if when == "in on_step" else [3])


def validate_other_weights(folder):
    trainer = make_trainer(mlp(), output_dir=folder)

    def validation():
        os.kill(os.getpid(), signal.SIGTERM)
        yield from [vector_batch(0)] * 5

    def on_step(_):
        trained = trainer.pipe.state_dict()
        torch.save(trained, Path(folder, "trained.pt"))
        trainer.pipe.load_state_dict(mlp(seed=1).state_dict())
        trainer.evaluate(validation())
        trainer.pipe.load_state_dict(trained)

    trainer.fit([vector_batch(0)], 3, on_step)


def test_weights_that_were_put_in_for_an_evaluation_are_not_saved(tmp_path):
    ended = launch("alone", 1, *on_ranks(validate_other_weights, tmp_path), check=False)
    assert ended.returncode == 75, ended.output
    trainer = make_trainer(mlp(), output_dir=tmp_path)
    assert trainer.resume()
    assert_identical(trainer.pipe.state_dict(), torch.load(tmp_path / "trained.pt"))


def test_sigterm_to_the_wrapper_while_the_job_starts_asks_for_another_try(tmp_path):
    program = f"open({str(tmp_path / 'started')!r}, 'w'); import time; time.sleep(99)"
    with restarting(tmp_path, "alone", 1, ["-c", program]) as job:
        job.wait_until((tmp_path / "started").exists)
        job.process.terminate()
        ended = job.wait(60)
    assert (ended.returncode, ended.survivors) == (75, []), ended.output


@pytest.mark.parametrize("how", ["again", pytest.param("grace", marks=exhaustive)])
def test_a_preemption_that_cannot_save_ends_at_a_second_signal_or_in_time(how, tmp_path):
    env = {"HVTRAIN_GRACE_SECONDS": "1" if how == "grace" else "600"}
    with RunningJob("alone", 1, on_ranks(train, tmp_path, "stuck"), env) as job:
        job.wait_until((tmp_path / "stepping-0").exists)
        job.process.terminate()
        if how == "again":
            time.sleep(2.5)
            assert job.process.poll() is None
            job.process.terminate()
        ended = job.wait(60)
    assert (ended.returncode, ended.survivors) == (143 if how == "again" else 75, []), ended.output


@exhaustive
@pytest.mark.parametrize("launcher", ["mpi", "gloo", "torchrun"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_sigterm_to_the_outermost_process_saves_and_does_not_restart(launcher, wrapped, tmp_path):
    arguments = on_ranks(train, tmp_path)
    command = ["-m", "hvtrain", "restart", tmp_path, "--", *launcher_command(launcher, 2)]
    job = ("alone", 1, [*command, *arguments]) if wrapped else (launcher, 2, arguments)
    with RunningJob(*job) as job:
        job.wait_until((tmp_path / "stepping-1").exists)
        job.process.terminate()
        ended = job.wait(60)
    print("exit status", ended.returncode)
    assert ended.returncode == 75 if wrapped else ended.returncode != 0
    assert (ended.survivors, reports_in(tmp_path)) == ([], []), ended.output
    assert make_trainer(mlp(), output_dir=tmp_path).resume(), ended.output


@pytest.mark.parametrize(
    ("trouble", "refusal"),
    [
        ("nan", "bad-input at step 3, since it would recur"),
        pytest.param("error", "an error in the program, since it would", marks=exhaustive),
    ],
)
def test_a_fault_that_would_recur_is_not_restarted(trouble, refusal, tmp_path):
    with restarting(tmp_path, "alone", 1, on_ranks(train, tmp_path, trouble)) as job:
        ended = job.wait(60)
    assert ended.returncode == 1
    assert f"not restarting after {refusal}" in ended.output
    assert "hvtrain: restarting" not in ended.output


def test_a_lone_process_that_hangs_is_ended_and_restarted_only_so_often(tmp_path):
    arguments = on_ranks(train, tmp_path, "stuck", 2)
    with restarting(tmp_path, "alone", 1, arguments, "--max-restarts=1") as job:
        ended = job.wait(90)
    assert (ended.returncode, ended.survivors) == (1, [])
    assert "1 restart(s) saved nothing new" in ended.output
    report, _ = reports_in(tmp_path)
    assert_fault(report, "hang", step=3, ranks=[0], phase="loading")
    assert "in batches" in report["evidence"]["stack"]


def test_a_stall_is_only_reported_if_the_timeout_is_not_the_users(tmp_path):
    with guard(hvtrain.init().mesh, 1, tmp_path):
        while not reports_in(tmp_path):
            time.sleep(0.1)
        time.sleep(1.5)  # a job that is to end has by now
    (report,) = reports_in(tmp_path)
    assert (report["kind"], report["fatal"]) == ("hang", False)


@pytest.mark.parametrize(
    ("trouble", "kind", "place"),
    [
        ("freeze", "collective-mismatch", {"ranks": [1], "module": "1.0.weight"}),
        ("gil", "rank-lost", {"ranks": [1], "phase": "loading"}),
        pytest.param("stuck", "hang", {"ranks": [0, 1], "phase": "loading"}, marks=exhaustive),
    ],
)
def test_trouble_among_ranks_is_placed(trouble, kind, place, tmp_path):
    launch("mpi", 2, *on_ranks(train, tmp_path, trouble, 4), check=False, env=UNCHECKED)
    (report,) = reports_in(tmp_path)
    assert_fault(report, kind, step=3, **place)


def set_up_with(folder, what, where):
    def pass_by(place):
        names = "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "RANK"
        if place == where and "1" in map(os.environ.get, names):
            sys.exit(0) if what == "exit" else time.sleep(3600)

    pass_by("init")
    hvtrain.init(timeout=4 if (what, where) == ("hang", "init") else None)
    pass_by("set-up")
    make_trainer(mlp(), output_dir=folder, timeout=4)


@pytest.mark.parametrize(
    ("launcher", "what", "where", "kind"),
    [
        ("gloo", "exit", "init", "rank-error"),
        pytest.param("gloo", "exit", "set-up", "rank-error", marks=exhaustive),
        pytest.param("mpi", "hang", "set-up", "hang", marks=exhaustive),
        pytest.param("gloo", "hang", "init", "hang", marks=exhaustive),
        pytest.param("torchrun", "hang", "init", "hang", marks=exhaustive),
    ],
)
def test_a_rank_that_never_reaches_the_trainer_is_named(launcher, what, where, kind, tmp_path):
    ended = launch(launcher, 2, *on_ranks(set_up_with, tmp_path, what, where), check=False)
    assert ended.returncode != 0
    assert f"{kind}: step 0, rank 1: " in ended.output


def come_late():
    if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
        time.sleep(3600)
    hvtrain.init(stages=2, timeout=1)


def test_a_rank_that_is_late_for_the_start_of_mpi_ends_the_job():
    ended = launch("mpi", 2, *on_ranks(come_late), check=False, timeout=60)
    assert "has not called hvtrain.init" in ended.output


def finish_at_different_times():
    job = hvtrain.init(stages=2)
    pipe = hvtrain.Pipeline(mlp(), ["cpu"])
    if job.replica == 0:
        time.sleep(2)
    assert len(pipe.state_dict()) == 8


def test_the_first_replica_to_exit_leaves_horovod_running_for_the_others():
    launch("mpi", 4, *on_ranks(finish_at_different_times))


def die_once_while_loading(folder):
    job = hvtrain.init()
    mark = Path(folder, "was killed")
    has_died = mark.exists()
    job.barrier()
    if job.rank == 1 and not has_died:
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    job.barrier()


def test_a_rank_that_is_lost_before_there_is_a_trainer_is_restarted(tmp_path):
    with restarting(tmp_path, "mpi", 2, on_ranks(die_once_while_loading, tmp_path)) as job:
        ended = job.wait(90)
    assert ended.returncode == 0, ended.output
    assert "restarting after rank-lost" in ended.output


def test_sigusr1_to_the_wrapper_saves_and_stops(tmp_path):
    with restarting(tmp_path, "alone", 1, on_ranks(train, tmp_path)) as job:
        job.wait_until((tmp_path / "stepping-0").exists)
        job.process.send_signal(signal.SIGUSR1)
        ended = job.wait(60)
    assert (ended.returncode, ended.survivors) == (0, []), ended.output
    assert make_trainer(mlp(), output_dir=tmp_path).resume()


def test_the_wrapper_gives_ranks_that_outlive_their_launcher_time_to_save(tmp_path, monkeypatch):
    rank = f"""
import os, pathlib, time
from hvtrain.control.processes import identify
from hvtrain.runs import begin_run
folder = pathlib.Path({str(tmp_path)!r})
if launched := os.fork():
    begin_run(folder, [identify(launched)])
else:
    time.sleep(1)
    (folder / "saved").touch()
"""
    monkeypatch.setattr(restart, "_LINGER_SECONDS", 0)
    restart._Job(tmp_path, [sys.executable, "-c", rank]).run()
    assert (tmp_path / "saved").exists()

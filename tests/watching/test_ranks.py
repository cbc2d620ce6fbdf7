"""`watch` around Horovod's and DDP's own loops."""

import copy
import json
import os
import signal
import sys
import time
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import hvtrain
from tests.launch import launch, on_ranks
from tests.pool import JOINED_BY_THE_USER, Ranks, on_pool
from tests.toys import assert_identical, mlp, sgd, vector_batch
from tests.watching.loops import (
    Apply,
    assert_report,
    batches,
    fault_in,
    log_of_negative,
    root_of_zero,
    train,
    trapped,
)

LAUNCHERS = [
    "mpi",
    *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("torchrun", "gloo")),
]
on_replicas = on_pool(
    Ranks("mpi", 3, env=JOINED_BY_THE_USER),
    Ranks("torchrun", 2, env=JOINED_BY_THE_USER),
    Ranks("gloo", 2, env=JOINED_BY_THE_USER, exhaustive=True),
)


def join_as_a_user_would():
    if "TORCHELASTIC_RUN_ID" in os.environ:
        torch.distributed.init_process_group("gloo")
        return torch.distributed.get_rank()
    import horovod.torch as hvd

    hvd.init()
    return hvd.rank()


def distribute(model, count=1, broadcast=True):
    optimizer = sgd(model.parameters())
    if torch.distributed.is_initialized():
        return DistributedDataParallel(model, init_sync=broadcast), optimizer
    import horovod.torch as hvd

    if broadcast:
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    named = model.named_parameters()
    return model, hvd.DistributedOptimizer(optimizer, named, backward_passes_per_step=count)


def shared_fault(model, loop=train, *, count=1, broadcast=True, **options):
    model, optimizer = distribute(model, count, broadcast)
    report = fault_in(model, loop, optimizer, count=count, **options)
    assert all(other == report for other in hvtrain.init().gather(report))
    return report


def scaled_loop(model, optimizer, rank, count=1, watched=False):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    with hvtrain.watch(model, optimizer) if watched else nullcontext():
        for step in range(10):
            inputs, target = vector_batch(100 * rank + step)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = functional.mse_loss(model(inputs), target)
            scaler.scale(loss).backward()
            getattr(optimizer, "synchronize", int)()
            with getattr(optimizer, "skip_synchronize", nullcontext)():
                scaler.step(optimizer)
            scaler.update()
    assert 2**14 < scaler.get_scale() <= 2**21


@on_replicas
def test_healthy_loops_keep_their_bits(job):
    rank = job.rank
    ends = []
    for watched in (False, True):
        model, optimizer = distribute(mlp(seed=rank).append(torch.nn.BatchNorm1d(8)), count=2)
        with hvtrain.watch(model, optimizer) if watched else nullcontext():
            train(model, optimizer, count=2, rank=rank)
            if rank == 0:
                copy.deepcopy(getattr(model, "module", model))
                getattr(model, "module", model).eval()(vector_batch(0)[0])
        scaled, optimizer = distribute(mlp(seed=rank))
        scaled_loop(scaled, optimizer, rank, watched=watched)
        ends.append(torch.nn.ModuleList([model, scaled]).state_dict())
    assert_identical(*ends)


@on_replicas
@pytest.mark.parametrize(
    ("trap", "phase"), [(log_of_negative, "forward"), (root_of_zero, "backward")]
)
def test_a_nan_is_traced_to_its_rank_and_module(job, trap, phase):
    rank = job.rank
    marked = (2, 1) if rank == 1 else None
    report = shared_fault(trapped(trap), count=2, rank=rank, marked=marked)
    assert_report(report, f"nonfinite-{phase}", step=2, ranks=[1], microbatch=1, module="2.2")


@on_replicas
def test_a_bad_input_is_saved_by_its_rank(job, tmp_path):
    rank = job.rank

    def data(step, count):
        for inputs, target in batches(step, count, rank):
            inputs[2, 2] = torch.nan if (rank, step) == (1, 3) else 0
            yield inputs, target

    report = shared_fault(mlp(), data=data, output_dir=tmp_path)
    assert_report(report, "bad-input", step=3, ranks=[1], module=None)
    names = sorted(path.name for path in (tmp_path / "faults").iterdir())
    assert names == ["step-00000003-bad-input.json", "step-00000003-rank-1.batch.pt"], names


@on_replicas
def test_a_nan_is_told_from_an_overflow_of_the_scaled_loss(job):
    rank = job.rank
    model = mlp().append(Apply(root_of_zero if rank == 1 else torch.clone))
    report = shared_fault(model, scaled_loop, rank=rank)
    assert_report(report, "nonfinite-backward", step=3, ranks=[1], module="4")


def last_micro_batch_unreduced(model, optimizer, count, rank):
    for step in range(1, 5):
        optimizer.zero_grad()
        first, last = batches(step, 2, rank)
        functional.mse_loss(model(first[0]), first[1]).backward()
        getattr(optimizer, "synchronize", int)()
        if step >= 2 and isinstance(model, DistributedDataParallel):
            with model.no_sync():
                functional.mse_loss(model(last[0]), last[1]).backward()
        elif step >= 2:
            functional.mse_loss(model(last[0]), last[1]).backward()
        with getattr(optimizer, "skip_synchronize", nullcontext)():
            optimizer.step()
        getattr(optimizer, "_handles", {}).clear()


def odd_ones(job):
    """Rank 1, unless there is no majority to tell it by."""
    return [1] if job.size > 2 else [0, 1]


@on_replicas
def test_a_missing_broadcast_is_named(job):
    rank = job.rank
    report = shared_fault(mlp(seed=int(rank == 1)), broadcast=False, rank=rank)
    assert_report(report, "replica-divergence", step=0, ranks=odd_ones(job), module="0.0.weight")
    assert "broadcast" in report["advice"]


@on_replicas
def test_gradients_that_were_never_reduced_are_named(job):
    rank = job.rank
    report = shared_fault(mlp(), last_micro_batch_unreduced, count=3, rank=rank)
    assert_report(report, "replica-divergence", step=2, module="0.0.weight")
    assert "never reduced" in report["message"]
    assert ("under no_sync()" in report["message"]) == torch.distributed.is_initialized()


@on_replicas
def test_replicas_are_compared_when_the_block_ends(job):
    rank = job.rank

    def nudge_at_the_end(model, optimizer, count):
        train(model, optimizer, rank=rank)
        list(model.parameters())[3].data[0] += 1e-6 * (rank == 1)

    report = shared_fault(mlp(), nudge_at_the_end)
    assert_report(report, "replica-divergence", step=4, ranks=odd_ones(job), module="1.0.bias")
    assert "settings were the same" in report["advice"]


@on_replicas
def test_replicas_may_differ_if_the_user_says_so(job):
    rank = job.rank
    model = mlp(seed=rank)
    optimizer = sgd(model.parameters())
    with hvtrain.watch(model, optimizer, compare_replicas=False):
        train(model, optimizer, rank=rank)


@on_replicas
def test_a_learning_rate_that_differs_is_named(job):
    rank = job.rank

    def halve_one_rate(model, optimizer, count):
        train(model, optimizer, steps=2, rank=rank)
        optimizer.param_groups[0]["lr"] /= 1 + (rank == 1)
        train(model, optimizer, rank=rank)

    report = shared_fault(mlp(), halve_one_rate)
    assert_report(report, "replica-divergence", step=3)
    assert "the learning rate of parameter group 0 was 0.02 on rank" in report["message"]
    assert "but 0.01 on rank 1" in report["message"]


@on_replicas
def test_a_bypassed_ddp_or_a_layer_frozen_on_one_rank_is_named(job):
    rank = job.rank

    def freeze_on_one(model, optimizer, count):
        train(model, optimizer, steps=2, rank=rank)
        model[1].requires_grad_(rank != 1)
        train(model, optimizer, rank=rank)

    if torch.distributed.is_initialized():
        report = shared_fault(mlp(), lambda ddp, o, count: train(ddp.module, o, rank=rank))
        assert_report(report, "replica-divergence", step=1)
        assert "DDP's forward pass never ran on ranks 0 and 1" in report["message"]
    else:
        report = shared_fault(mlp(), freeze_on_one)
        assert_report(report, "replica-divergence", step=3, ranks=[1], module="1.0.weight")
        assert "frozen on rank 1 only" in report["message"]


@on_replicas
def test_a_layer_frozen_on_one_rank_from_the_start_is_refused(job):
    rank = job.rank
    model = mlp()
    model[2].requires_grad_(rank != 1)
    with pytest.raises(hvtrain.InputError, match=r"2\.0\.weight.*rank 1 has \[8, 8\] frozen"):
        fault_in(model)


@on_replicas
def test_a_skipped_batch_is_a_mismatch(job):
    rank = job.rank

    def skip_a_batch(model, optimizer, count):
        for step in range(1, 6):
            inputs, target = vector_batch(step)
            optimizer.zero_grad()
            loss = functional.mse_loss(model(inputs), target)
            if (rank, step) == (1, 4):
                continue
            loss.backward()
            optimizer.step()

    report = shared_fault(mlp(), skip_a_batch)
    assert_report(report, "collective-mismatch", step=4, ranks=[1])
    assert report["evidence"]["places"]["1"] == "optimizer.step() of step 5"


@on_replicas
def test_a_shorter_loop_is_a_mismatch(job):
    rank = job.rank
    model = mlp()
    report = fault_in(model, steps=2 if rank == 1 else 3)
    assert_report(report, "collective-mismatch", step=3, ranks=[1])


def run_out_of_memory():
    raise torch.OutOfMemoryError("full")


def lose_an_example():
    raise KeyError("no such example")


# name: (what happens, the report's kind)
ACCIDENTS = {
    "hang": (lambda: time.sleep(600), "hang"),
    "exception": (lose_an_example, "rank-error"),
    "exit 0": (sys.exit, "rank-error"),
    "out of memory": (run_out_of_memory, "out-of-memory"),
    "SIGKILL": (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank-lost"),
    "SIGSTOP": (lambda: os.kill(os.getpid(), signal.SIGSTOP), "rank-lost"),
}


def meet_accident(accident, folder, victim):
    rank = join_as_a_user_would()
    model, optimizer = distribute(mlp())

    def sleepy_loader(step, count):
        if (rank, step) == (int(victim), 3) and accident in ACCIDENTS:
            ACCIDENTS[accident][0]()
        return batches(step, count, rank)

    with hvtrain.watch(model, optimizer, folder, timeout=3):
        short = (rank, accident) == (1, "short loop")
        train(model, optimizer, steps=2 if short else 5, data=sleepy_loader)


def report_of(accident, launcher, folder, victim=1):
    arguments = on_ranks(meet_accident, accident, folder, victim)
    ended = launch(launcher, 2, *arguments, timeout=90, check=False)
    assert ended.returncode != 0
    reports = list(folder.glob("faults/*.json"))
    assert len(reports) == 1, ended.output
    return json.loads(reports[0].read_text())


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_hung_rank_is_the_root_and_its_peer_waits_in_the_allreduce(launcher, tmp_path):
    report = report_of("hang", launcher, tmp_path)
    assert_report(report, "hang", step=3, ranks=[1], phase="input")
    assert "sleepy_loader" in report["evidence"]["stack"]
    assert report["evidence"]["ranks"]["0"]["waiting_in"] == "the allreduce of gradients"


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_rank_that_leaves_while_its_peer_reduces_is_a_mismatch(launcher, tmp_path):
    report = report_of("short loop", launcher, tmp_path)
    assert_report(report, "collective-mismatch", step=3)
    assert "the end of watch" in report["message"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("launcher", "victim"), [("mpi", 0), ("torchrun", 1), ("gloo", 1)])
@pytest.mark.parametrize("accident", ACCIDENTS)
def test_an_accident_is_not_laid_on_the_rank_that_waits(accident, launcher, victim, tmp_path):
    report = report_of(accident, launcher, tmp_path, victim)
    assert_report(report, ACCIDENTS[accident][1], step=3, ranks=[victim])

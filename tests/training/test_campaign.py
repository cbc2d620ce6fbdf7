"""Faults that all ranks must agree on, under real launchers and on both executors."""

import json
import random
from pathlib import Path

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.devices.simulated import SimulatedDevice
from hvtrain.pipeline.wire import Receiver
from tests.faults import (
    assert_fault,
    break_backward,
    break_forward,
    fault_of,
    numbered_batch,
    unchecked,
)
from tests.launch import launch, on_ranks
from tests.toys import (
    WIDTH,
    LanguageModel,
    Oracle,
    assert_identical,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    vector_batch,
)


def rank_of(job, replica, stage):
    return replica * job.stages + stage % job.stages


def corrupt_link(patch, job, rank, stage, source, microbatch):
    """Flips one bit of what `stage` gets from `source`."""
    copy_from, receive = SimulatedDevice.copy_from, Receiver.receive

    def flip(tensor, device):
        if job.rank == rank and len(tensor) == microbatch + 1:
            device.current_stream().synchronize()
            tensor.view(torch.int32)[0, 0] ^= 1

    def in_process(device, tensor, origin):
        copy = copy_from(device, tensor, origin)
        if (origin.name, device.name) == (f"cpu:{source}", f"cpu:{stage}"):
            flip(copy, device)
        return copy

    def between_ranks(receiver):
        tensors, note = receive(receiver)
        if receiver._peer == rank_of(job, job.replica, source):
            flip(tensors[0], receiver._device)
        return tensors, note

    patch.setattr(SimulatedDevice, "copy_from", in_process)
    patch.setattr(Receiver, "receive", between_ranks)


def locate_one_fault(job, seed):
    draw = random.Random(seed)
    stages = job.stages if job.stages > 1 else draw.randint(2, 4)
    kind = draw.choice(["nonfinite-forward", "nonfinite-backward"] * 2 + ["bad-input", "link"])
    count, layer, replica = (
        draw.randint(1, 5),
        draw.randrange(2 * stages),
        draw.randrange(job.replicas),
    )
    microbatch, name = draw.randrange(count), f"{layer}.{draw.randrange(2)}"
    stage = 0 if kind == "bad-input" else layer // 2
    rank, model = rank_of(job, replica, stage), mlp(2 * stages)
    pipeline = {
        "devices": ["cpu"] * (stages // job.stages),
        "schedule": draw.choice(["gpipe", "1f1b", "zero-bubble"]),
        "recompute": draw.random() < 0.3,
    }
    trainer = make_trainer(model, pipeline=pipeline, opt_level=draw.choice(["O0", "bf16"]))
    trainer.step(numbered_batch(job.replica, count))
    batch = numbered_batch(seed + job.replica, count)
    expected = {"ranks": [rank], "stage": stage, "microbatch": microbatch, "step": 2}
    with unchecked() as patch:
        if kind == "bad-input" and job.replica == replica:
            batch.pairs[microbatch][0][-1, draw.randrange(WIDTH)] = torch.nan
        elif kind == "link":
            source = draw.choice([s for s in (stage - 1, stage + 1) if 0 <= s < stages])
            corrupt_link(patch, job, rank, stage, source, microbatch)
            expected["ranks"] = sorted({rank, rank_of(job, replica, source)})
            expected["phase"] = "forward" if source < stage else "backward"
            kind = "transfer-corrupt"
        elif kind != "bad-input":
            inject = break_forward if kind == "nonfinite-forward" else break_backward
            inject(model.get_submodule(name), rank, microbatch)
            expected |= {"module": name, "phase": kind.removeprefix("nonfinite-")}
        report = fault_of(trainer.step, batch)
    assert_fault(report, kind, **expected)
    assert job.gather(report) == [report] * job.size


def names_a_nudged_weight(job):
    last = job.size - 1
    for level, role in (("O0", "parameter"), ("O2", "master weight")):
        trainer = make_trainer(mlp(), opt_level=level)
        for step in range(2):
            trainer.step(*vector_batch(job.replica + step))
        if job.rank == last:
            weight = trainer.optimizer.param_groups[0]["params"][-2]
            weight.data[1, 1] = weight.data[1, 1].nextafter(torch.tensor(9.0))
        report = fault_of(trainer.step, *vector_batch(0))
        ranks = [last] if job.replicas > 2 else [last - job.stages, last]
        assert_fault(
            report, "replica-divergence", module="3.0.weight", step=3, ranks=ranks, stage=1
        )
        assert role in report["message"]


def names_tied_copies_that_drift(job):
    model = LanguageModel(tied=True)
    trainer = make_trainer(model, text_loss)
    if job.stage == 1:
        model.head.decoder.weight.data[0, 0] += 1e-3
    report = fault_of(trainer.step, *text_batch(0))
    assert_fault(report, "replica-divergence", module="embed.tokens.weight", step=1)
    assert "tied" in report["message"]


def names_stages_that_read_different_data(job):
    trainer = make_trainer(mlp())
    for batch in (
        vector_batch(job.rank),
        vector_batch(0, 8 - 6 * job.stage),
        vector_batch(0, 8 * job.stage),
    ):
        report = fault_of(trainer.step, *batch)
        assert_fault(report, "collective-mismatch", ranks=[0, 1])
        assert "job.replica" in report["advice"]
    loader = (vector_batch(1 // (job.rank != 1)) for _ in "x")
    assert_fault(fault_of(trainer.fit, loader, 1), "rank-error", ranks=[1], phase="loading")
    assert not trainer.step(*vector_batch(0)).skipped


def names_a_rank_that_is_at_another_step(job):
    trainer = make_trainer(mlp())
    trainer.step(*vector_batch(0))
    trainer._updater.steps_done += job.replica == 1  # as if it had resumed alone
    report = fault_of(trainer.step, *vector_batch(0))
    assert_fault(report, "collective-mismatch", step=2)
    assert f"rank {job.stages} has step 3" in report["message"]


def raises_no_alarm_for_statistics_that_differ_by_replica(job):
    trainer = make_trainer(nn.Sequential(*mlp(), nn.BatchNorm1d(WIDTH)))
    trainer.fit([vector_batch(job.replica)], steps=3)
    means = job.gather(trainer.pipe.state_dict()["4.running_mean"].tolist())
    assert means[0] != means[-1]


def run_out_of_memory(module, phase, when):
    def fail(tensor):
        if when(tensor):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def hook(_module, _inputs, output):
        fail(output) if phase == "forward" else output.register_hook(fail)

    module.register_forward_hook(hook)


def survives_running_out_of_memory(job, folder):
    cases = [
        (r, s, p) for r in (0, job.replicas - 1) for s in (0, 1) for p in ("forward", "backward")
    ]
    for index, (replica, stage, phase) in enumerate(cases):
        model, rank = mlp(), rank_of(job, replica, stage)
        oracle = Oracle(model)
        # The last micro-batch of step 2, when buckets and sends are in flight.
        failing = iter([False] * 7 + [job.rank == rank])
        run_out_of_memory(model[2 * stage][0], phase, lambda _, calls=failing: next(calls, False))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("hvtrain.comm.buckets.BUCKET_BYTES", 1)
            trainer = make_trainer(model, output_dir=folder / str(index))
            for step in range(3):
                batches = [vector_batch(10 * step + r, 16) for r in range(job.replicas)]
                assert not trainer.step(*batches[job.replica]).skipped
                oracle.step(*batches)
        oracle.assert_same_weights(trainer.pipe, tolerance=1e-6)
        (path,) = (folder / str(index)).glob("faults/*.json")
        report = json.loads(path.read_text())
        where = {"ranks": [rank], "stage": stage, "microbatch": 3, "phase": phase, "step": 2}
        assert_fault(report, "out-of-memory", fatal=False, **where)
        assert "into 8 micro-batches" in report["advice"]


def skips_and_then_stops_if_memory_never_suffices(job):
    model, last = nn.Sequential(nn.BatchNorm1d(WIDTH), *mlp()), job.size - 1
    run_out_of_memory(model[-1], "backward", lambda tensor: job.rank == last and len(tensor) > 2)
    trainer = make_trainer(model)
    assert not trainer.step(*vector_batch(0, 32)).skipped
    before = trainer.pipe.state_dict()
    assert before["0.num_batches_tracked"] == 16
    assert [trainer.step(*vector_batch(0, 128)).skipped for _ in range(3)] == [True] * 3
    assert_identical(trainer.pipe.state_dict(), before)
    assert_fault(fault_of(trainer.step, *vector_batch(0, 128)), "out-of-memory", ranks=[last])


def reports_an_exception_on_every_rank(job):
    model, last = mlp(), job.size - 1
    model[3][0].register_forward_hook(lambda *_: 1 / (job.rank != last) and None)
    trainer = make_trainer(model)
    report = fault_of(trainer.step, *vector_batch(0))
    assert_fault(report, "rank-error", ranks=[last], stage=1, microbatch=0)
    assert "ZeroDivisionError" in report["evidence"]["traceback"]
    report = fault_of(trainer.evaluate, [vector_batch(0)] * 3, lambda *_: {})
    assert_fault(report, "rank-error", ranks=[last], phase="evaluation")


def campaign(stages, first, count, folder):
    job = hvtrain.init(stages=int(stages))
    for seed in range(int(first), int(first) + int(count)):
        locate_one_fault(job, seed)
    if job.stages < 3:
        names_a_nudged_weight(job)
        raises_no_alarm_for_statistics_that_differ_by_replica(job)
        survives_running_out_of_memory(job, Path(folder))
        skips_and_then_stops_if_memory_never_suffices(job)
        reports_an_exception_on_every_rank(job)
        names_a_rank_that_is_at_another_step(job)
    if job.stages == 2:
        names_tied_copies_that_drift(job)
        names_stages_that_read_different_data(job)
    print(f"located {count} faults")


exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("launcher", "ranks", "stages", "first", "count"),
    [
        ("mpi", 3, 1, 0, 8),
        ("gloo", 4, 2, 15, 6),
        pytest.param("mpi", 3, 1, 8, 7, marks=exhaustive),
        pytest.param("gloo", 4, 2, 21, 9, marks=exhaustive),
        pytest.param("gloo", 2, 1, 30, 55, marks=exhaustive),
        pytest.param("mpi", 4, 2, 85, 55, marks=exhaustive),
        pytest.param("mpi", 4, 4, 140, 30, marks=exhaustive),
        pytest.param("torchrun", 4, 2, 170, 30, marks=exhaustive),
    ],
)
def test_every_fault_is_located_exactly(launcher, ranks, stages, first, count, tmp_path):
    ended = launch(launcher, ranks, *on_ranks(campaign, stages, first, count, tmp_path))
    assert ended.output.count(f"located {count} faults") == ranks


def nan_in_stage_one_of_rank_one(folder):
    model = mlp()
    break_forward(model[2][0], rank=1, microbatch=2)
    try:
        make_trainer(model, output_dir=folder).fit([numbered_batch(0, 4)], steps=100)
    except hvtrain.TrainingFault:
        print("this rank stopped", flush=True)
        hvtrain.init().barrier()
        raise


def test_a_nan_on_one_rank_stops_both_with_one_report(tmp_path):
    ended = launch("mpi", 2, *on_ranks(nan_in_stage_one_of_rank_one, tmp_path), check=False)
    assert (ended.returncode, ended.output.count("this rank stopped")) == (1, 2)
    (path,) = tmp_path.glob("faults/*.json")
    report = json.loads(path.read_text())
    assert_fault(report, "nonfinite-forward", ranks=[1], stage=1, microbatch=2, module="2.0")

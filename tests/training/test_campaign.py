"""Faults that all ranks must agree on, under real launchers and on both executors."""

import json
import random
from pathlib import Path

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.job import current_job
from hvtrain.pipeline.channels.host import HostChannel
from hvtrain.pipeline.channels.local import LocalChannel
from hvtrain.pipeline.schedule import SCHEDULES
from tests.faults import (
    assert_fault,
    break_backward,
    break_forward,
    fault_of,
    numbered_batch,
    unchecked,
)
from tests.launch import launch, on_ranks
from tests.pool import Ranks, on_pool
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


def rank_of(job, replica, stage, schedule="1f1b"):
    return replica * job.stages + SCHEDULES[schedule].worker_of(stage, job.stages) % job.stages


def corrupt_link(patch, replica, edge, microbatch):
    """Flips one bit of what arrives along an edge."""

    def flipping(get):
        def flip(channel, crossing):
            parcel = get(channel, crossing)
            if current_job().replica == replica and crossing[:3] == (*edge, microbatch):
                for tensor in (tensor for tensor in parcel.tensors if tensor.is_floating_point()):
                    tensor.view(torch.uint8)[(0,) * tensor.dim()] ^= 1
            return parcel

        return flip

    for kind in (LocalChannel, HostChannel):
        patch.setattr(kind, "get", flipping(kind.get))


class Residual(nn.Module):
    """Nothing says that it is a sequence, and its input skips to the end."""

    def __init__(self, layers):
        super().__init__()
        self.blocks = nn.ModuleList(mlp(layers))

    def forward(self, x):
        hidden = x
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden * x


class Gpt2(nn.Module):
    def __init__(self, layers):
        from transformers import GPT2Config, GPT2Model

        super().__init__()
        torch.manual_seed(0)
        sizes = {"n_embd": WIDTH, "n_head": 2, "n_positions": 4, "vocab_size": 4, "n_layer": layers}
        self.gpt2 = GPT2Model(GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes))

    def forward(self, x):
        return self.gpt2(inputs_embeds=x[:, None].repeat(1, 3, 1)).last_hidden_state[:, -1]


# How to build each from its number of layers, where those are, and the modules within each.
FAMILIES = [
    (mlp, "", ["0", "1"]),
    (Residual, "blocks.", ["0", "1"]),
    (Gpt2, "gpt2.h.", ["ln_1", "attn.c_attn", "mlp.act"]),
]


def seeded_cases():
    """Two hundred seeds, shared among the layouts."""
    layouts = [
        (Ranks("mpi", 3), range(15)),
        (Ranks("gloo", 4, stages=2), range(15, 30)),
        (Ranks("gloo", 2), range(30, 85)),
        (Ranks("mpi", 4, stages=2), range(85, 140)),
        (Ranks("mpi", 4, stages=4), range(140, 170)),
        (Ranks("torchrun", 4, stages=2), range(170, 200)),
    ]
    for ranks, seeds in layouts:
        for seed in seeds:
            marks = [pytest.mark.exhaustive] if seed >= 21 else []
            yield pytest.param(ranks, seed, id=f"{ranks}-{seed}", marks=marks)


TWO_BY_TWO = [
    Ranks("gloo", 4, stages=2),
    Ranks("mpi", 4, stages=2, exhaustive=True),
    Ranks("torchrun", 4, stages=2, exhaustive=True),
]
on_two_stages = on_pool(*TWO_BY_TWO)
on_both_executors = on_pool(Ranks("mpi", 3), Ranks("gloo", 2, exhaustive=True), *TWO_BY_TWO)


@pytest.mark.parametrize(("job", "seed"), list(seeded_cases()))
def test_a_fault_is_located_exactly(job, seed):
    draw = random.Random(seed)
    build, prefix, inner = FAMILIES[seed % len(FAMILIES)]
    schedule = sorted(SCHEDULES)[seed % len(SCHEDULES)]
    workers = job.stages if job.stages > 1 else draw.randint(2, 4)
    stages = workers * SCHEDULES[schedule].stages_per_worker
    kind = draw.choice(["nonfinite-forward", "nonfinite-backward"] * 2 + ["bad-input", "link"])
    count, layer = draw.randint(1, 5), draw.randrange(2 * stages)
    replica, microbatch = draw.randrange(job.replicas), draw.randrange(count)
    name, stage = f"{prefix}{layer}.{draw.choice(inner)}", 0 if kind == "bad-input" else layer // 2
    rank, model = rank_of(job, replica, stage, schedule), build(2 * stages)
    pipeline = {
        "devices": ["cpu"] * (workers // job.stages),
        "split": [f"{prefix}{2 * later}" for later in range(1, stages)],
        "schedule": schedule,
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
            corrupt_link(patch, replica, (source, stage), microbatch)
            expected["ranks"] = sorted({rank, rank_of(job, replica, source, schedule)})
            expected["phase"] = "forward" if source < stage else "backward"
            kind = "transfer-corrupt"
        elif kind != "bad-input":
            inject = break_forward if kind == "nonfinite-forward" else break_backward
            inject(model.get_submodule(name), rank, microbatch)
            expected |= {"module": name, "phase": kind.removeprefix("nonfinite-")}
        report = fault_of(trainer.step, batch)
    assert_fault(report, kind, **expected)
    assert job.gather(report) == [report] * job.size


@on_both_executors
@pytest.mark.parametrize(("level", "role"), [("O0", "parameter"), ("O2", "master weight")])
def test_a_nudged_weight_is_named(job, level, role):
    last = job.size - 1
    trainer = make_trainer(mlp(), opt_level=level)
    for step in range(2):
        trainer.step(*vector_batch(job.replica + step))
    if job.rank == last:
        weight = trainer.optimizer.param_groups[0]["params"][-2]
        weight.data[1, 1] = weight.data[1, 1].nextafter(torch.tensor(9.0))
    report = fault_of(trainer.step, *vector_batch(0))
    ranks = [last] if job.replicas > 2 else [last - job.stages, last]
    assert_fault(report, "replica-divergence", module="3.0.weight", step=3, ranks=ranks, stage=1)
    assert role in report["message"]


@on_two_stages
def test_tied_copies_that_drift_are_named(job):
    model = LanguageModel(tied=True)
    trainer = make_trainer(model, text_loss)
    if job.stage == 1:
        model.head.decoder.weight.data[0, 0] += 1e-3
    report = fault_of(trainer.step, *text_batch(0))
    assert_fault(report, "replica-divergence", module="embed.tokens.weight", step=1)
    assert "tied" in report["message"]


@on_two_stages
def test_stages_that_read_different_data_are_named(job):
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


@on_both_executors
def test_a_rank_that_is_at_another_step_is_named(job):
    trainer = make_trainer(mlp())
    trainer.step(*vector_batch(0))
    trainer._stepper.steps_done += job.replica == 1  # as if it had resumed alone
    report = fault_of(trainer.step, *vector_batch(0))
    assert_fault(report, "collective-mismatch", step=2)
    assert f"rank {job.stages} has step 3" in report["message"]


@on_both_executors
def test_statistics_that_differ_by_replica_raise_no_alarm(job):
    trainer = make_trainer(nn.Sequential(*mlp(), nn.BatchNorm1d(WIDTH)))
    trainer.fit([vector_batch(job.replica)], steps=3)
    means = job.gather(trainer.pipe.state_dict()["4.running_mean"].tolist())
    assert means[0] != means[-1]


def run_out_of_memory(module, phase, when):
    def fail(tensor):
        if when(tensor):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def hook(_module, _inputs, output):
        if output.requires_grad:
            fail(output) if phase == "forward" else output.register_hook(fail)

    module.register_forward_hook(hook)


@on_both_executors
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("replica", [0, -1], ids=["first", "last"])
def test_a_step_survives_running_out_of_memory(job, replica, stage, phase, tmp_path, monkeypatch):
    model = mlp()
    rank = rank_of(job, replica % job.replicas, stage)
    oracle = Oracle(model)
    # The last micro-batch of step 2, when buckets and sends are in flight.
    failing = [False] * 7 + [job.rank == rank]
    run_out_of_memory(model[2 * stage][0], phase, lambda _: failing and failing.pop(0))
    monkeypatch.setattr("hvtrain.optim.buckets.BUCKET_BYTES", 1)
    trainer = make_trainer(model, output_dir=tmp_path)
    for step in range(3):
        batches = [vector_batch(10 * step + r, 16) for r in range(job.replicas)]
        assert not trainer.step(*batches[job.replica]).skipped
        oracle.step(*batches)
    oracle.assert_same_weights(trainer.pipe, tolerance=1e-6)
    (path,) = tmp_path.glob("faults/*.json")
    report = json.loads(path.read_text())
    where = {"ranks": [rank], "stage": stage, "microbatch": 3, "phase": phase, "step": 2}
    assert_fault(report, "out-of-memory", fatal=False, **where)
    assert "into 8 micro-batches" in report["advice"]


@on_both_executors
def test_steps_are_skipped_and_then_stop_if_memory_never_suffices(job):
    model, last = nn.Sequential(nn.BatchNorm1d(WIDTH), *mlp()), job.size - 1
    run_out_of_memory(model[-1], "backward", lambda tensor: job.rank == last and len(tensor) > 2)
    trainer = make_trainer(model, pipeline={"microbatches": 4}, on_fault="skip", max_skips=3)
    assert not trainer.step(*vector_batch(0, 32)).skipped
    before = trainer.pipe.state_dict()
    assert before["0.num_batches_tracked"] == 16
    assert [trainer.step(*vector_batch(0, 128)).skipped for _ in range(3)] == [True] * 3
    assert_identical(trainer.pipe.state_dict(), before)
    assert_fault(fault_of(trainer.step, *vector_batch(0, 128)), "out-of-memory", ranks=[last])


@on_both_executors
def test_an_exception_is_reported_on_every_rank(job):
    model, last = mlp(), job.size - 1
    model[3][0].register_forward_hook(lambda *_: 1 / (job.rank != last) and None)
    trainer = make_trainer(model)
    report = fault_of(trainer.step, *vector_batch(0))
    assert_fault(report, "rank-error", ranks=[last], stage=1, microbatch=0)
    assert "ZeroDivisionError" in report["evidence"]["traceback"]
    report = fault_of(trainer.evaluate, [vector_batch(0)] * 3, lambda *_: {})
    assert_fault(report, "rank-error", ranks=[last], phase="evaluation")


def nan_in_stage_one_of_rank_one(folder):
    model = mlp()
    break_forward(model[2][0], rank=1, microbatch=2)
    try:
        make_trainer(model, output_dir=folder).fit([numbered_batch(0, 4)], steps=100)
    except hvtrain.TrainingFault:
        Path(folder, f"stopped-{current_job().rank}").touch()
        hvtrain.init().barrier()
        raise


def test_a_nan_on_one_rank_stops_both_with_one_report(tmp_path):
    ended = launch("mpi", 2, *on_ranks(nan_in_stage_one_of_rank_one, tmp_path), check=False)
    assert ended.returncode == 1, ended.output
    assert sorted(path.name for path in tmp_path.glob("stopped-*")) == ["stopped-0", "stopped-1"]
    (path,) = tmp_path.glob("faults/*.json")
    report = json.loads(path.read_text())
    assert_fault(report, "nonfinite-forward", ranks=[1], stage=1, microbatch=2, module="2.0")

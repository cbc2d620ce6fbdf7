"""Data parallelism on real launchers."""

import os

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvtrain
from hvtrain.job import find_launcher
from hvtrain.optim import buckets
from tests.launch import launch
from tests.pool import Ranks, on_pool
from tests.toys import (
    WIDTH,
    LanguageModel,
    Oracle,
    Unmodified,
    assert_identical,
    assert_trains_like_one_device,
    make_trainer,
    mlp,
    text_loss,
    text_loss_sum,
    vector_batch,
)

on_two_replicas = on_pool(Ranks("mpi", 2), Ranks("torchrun", 2), Ranks("gloo", 2))
on_mpi_first = on_pool(
    Ranks("mpi", 2), Ranks("torchrun", 2, exhaustive=True), Ranks("gloo", 2, exhaustive=True)
)


class Adder(nn.Module):
    """Its weight's gradient is column `column` of the input."""

    def __init__(self, column):
        super().__init__()
        self.weight, self.column = nn.Parameter(torch.zeros(1)), column

    def forward(self, x):
        return torch.cat([x[:, :2], x[:, 2:] + self.weight * x[:, self.column, None]], dim=1)


def gradients_after_a_step(first, second, dtype=torch.float32, **options):
    model = nn.Sequential(Adder(0), Adder(1)).to(dtype)
    trainer = make_trainer(model, lambda output, _: output[:, 2].mean(), **options)
    result = trainer.step(torch.tensor([[first, second, 0.0]], dtype=dtype))
    assert not result.skipped
    return [parameter.grad.item() for parameter in model.parameters()]


@on_two_replicas
def test_each_rank_is_a_replica(job):
    engine = "torch" if "TORCHELASTIC_RUN_ID" in os.environ else "horovod"
    assert (job.engine, job.size, job.replicas, job.replica) == (engine, 2, 2, job.rank)


@on_mpi_first
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_any_number_of_stages_matches_one_device(job, stages, schedule, monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", str(int(stages == 2)))
    pipeline = {"devices": ["cpu"] * stages, "schedule": schedule, "microbatches": 3}
    assert_trains_like_one_device(LanguageModel(), text_loss, pipeline, grad_norm=1.0)


@on_mpi_first
@pytest.mark.parametrize("schedule", ["zero-bubble", "interleaved", "zbv"])
def test_a_tied_weight_matches_one_device(job, schedule):
    model = LanguageModel(tied=True)
    assert_trains_like_one_device(model, text_loss_sum, {"schedule": schedule}, steps=2)


@on_two_replicas
def test_an_unmodified_model_matches_one_device(job):
    assert_trains_like_one_device(Unmodified(tied=True), text_loss_sum, {}, steps=2)


@on_two_replicas
def test_replicas_start_from_rank_zero(job):
    def build(seed):
        model = nn.Sequential(mlp(seed=seed), nn.BatchNorm1d(WIDTH)).bfloat16()
        model[1].num_batches_tracked += seed
        model.register_buffer("flags", torch.rand(5) > 0.5)
        return model

    assert_identical(make_trainer(build(job.rank)).pipe.state_dict(), build(0).state_dict())


@on_two_replicas
def test_narrow_types_are_reduced_without_overflow(job):
    assert gradients_after_a_step(40000.0, 60000.0, opt_level="O3") == [40000, 60000]
    assert gradients_after_a_step(1.0 + job.rank, 2.0**40, torch.bfloat16) == [1.5, 2.0**40]


@on_two_replicas
def test_gradients_are_clipped_once_after_reducing(job):
    assert gradients_after_a_step(3.0, 4.0, grad_norm=1.0) == pytest.approx([0.6, 0.8])
    mine = (10.0, -1.0)[job.rank]
    assert gradients_after_a_step(mine, 0.0, grad_norm=1.0) == pytest.approx([1, 0])


class Sometimes(nn.Linear):
    def forward(self, x):
        return super().forward(x) if len(x) == self.size else x


@on_two_replicas
def test_layers_that_only_some_ranks_use_are_averaged(job):
    model = nn.Sequential(mlp(1), Sometimes(WIDTH, WIDTH), Sometimes(WIDTH, WIDTH))
    model[1].size, model[2].size = 3, 99
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline={"microbatches": 1})
    for sizes in ((3, 4), (5, 4), (4, 3)):
        batches = [vector_batch(size, size) for size in sizes]
        trainer.step(*batches[job.rank])
        oracle.step(*batches)
        oracle.assert_same_gradients(trainer.pipe)
    oracle.assert_same_weights(trainer.pipe)


@on_two_replicas
def test_the_sums_overlap_the_last_backward_pass(job):
    model, events = mlp(), []
    for index in (0, 2):
        model[index][0].weight.register_hook(lambda _, index=index: events.append(index))
    allreduce = job.mesh.backend.allreduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", 4 * WIDTH * (WIDTH + 1))
        patch.setattr(
            job.mesh.backend, "allreduce", lambda *a: events.append("sum") or allreduce(*a)
        )
        trainer = make_trainer(model, pipeline={"microbatches": 2, "schedule": "gpipe"})
        events.clear()  # of the trial at set-up
        trainer.step(*vector_batch(job.rank))
    # Each layer is a bucket. Layer 3's sum starts before layer 2's last gradient is computed.
    second_gradient = [index for index, event in enumerate(events) if event == 2][1]
    assert events[:second_gradient].count("sum") == 1
    assert events[-3:] == ["sum", 0, "sum"]
    assert events.count("sum") == 4


class Reentrant(nn.Linear):
    def forward(self, x):
        for _ in range(2):
            x = checkpoint(super().forward, x, use_reentrant=True)
        return x


@on_two_replicas
def test_a_gradient_that_arrives_after_its_allreduce_is_refused(job):
    trainer = make_trainer(
        nn.Sequential(mlp(1), Reentrant(WIDTH, WIDTH)), pipeline={"split": ["1"]}
    )
    with pytest.raises(hvtrain.InputError, match="use_reentrant=False"):
        trainer.step(*vector_batch(0))


@on_two_replicas
def test_replicas_skip_and_halve_the_scale_together(job):
    model = mlp()
    trainer = make_trainer(model, opt_level="O2")
    before = trainer.pipe.state_dict()
    inputs, target = vector_batch(0)
    hook = model[0][0].weight.register_hook(lambda g: g * torch.inf if job.rank == 1 else g)
    first = trainer.step(inputs, target / 10)
    assert_identical(trainer.pipe.state_dict(), before)
    hook.remove()
    second = trainer.step(inputs, target / 10)
    assert (first.skipped, first.loss_scale) == (True, 2**16)
    assert (second.skipped, second.loss_scale) == (False, 2**15)


@on_two_replicas
def test_each_batch_is_used_once(job):
    for shares in ((3, 2), (0, 2)):
        model = mlp()
        oracle, trainer = Oracle(model), make_trainer(model)
        data = [[vector_batch(10 * r + i, 4 + r) for i in range(n)] for r, n in enumerate(shares)]
        totals = trainer.evaluate(data[job.rank], lambda output, _: {"examples": len(output)})
        assert totals == {"examples": 4 * shares[0] + 5 * shares[1]}
        trainer.fit(data[job.rank], steps=2 * max(shares))
        for index in [*range(max(shares))] * 2:
            oracle.step(*(batches[index] for batches in data if index < len(batches)))
        oracle.assert_same_weights(trainer.pipe)


@on_two_replicas
def test_ranks_with_different_models_are_refused(job):
    with pytest.raises(
        hvtrain.InputError, match=r"disagree on parameter '2.0.weight': rank 0 has N"
    ):
        make_trainer(mlp(2 + job.rank), pipeline={"split": ["1"]})


@pytest.mark.parametrize("launcher", ["mpi", "gloo"])
def test_a_broken_horovod_is_an_error_and_not_two_jobs(launcher):
    program = (
        "import sys; sys.modules['horovod.torch'] = None; import hvtrain; print(hvtrain.init())"
    )
    ended = launch(launcher, 2, "-c", program, check=False)
    assert ended.returncode != 0
    assert "hvtrain install-horovod" in ended.output
    assert "Job(" not in ended.output


def test_a_lone_process_imports_neither_horovod_nor_mpi():
    program = (
        "import sys, hvtrain; print(hvtrain.init().engine, {'horovod', 'mpi4py'} & {*sys.modules})"
    )
    assert launch("alone", 1, "-c", program).output.strip() == "local set()"


def test_the_launcher_is_known_by_its_environment():
    torchrun = {"RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "head"}
    assert find_launcher(torchrun | {"SLURM_STEP_NUM_TASKS": "2"}) == ("torch", 8)
    assert find_launcher({"SLURM_STEP_NUM_TASKS": "2"}) == ("horovod", 2)
    assert find_launcher({"SLURM_STEP_NUM_TASKS": "1"}) == find_launcher(os.environ) == ("local", 1)


def test_stages_must_divide_the_ranks():
    with pytest.raises(hvtrain.InputError, match="horovodrun -np 2"):
        hvtrain.init(stages=2)
    assert hvtrain.init().stages == 1

"""`watch` around FSDP2, on two ranks over Gloo."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn import functional

import hvtrain
from hvtrain.watching import passes
from tests.pool import JOINED_BY_THE_USER, Ranks, on_pool
from tests.toys import WIDTH, assert_identical, mlp, sgd, vector_batch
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

on_two_ranks = on_pool(Ranks("torchrun", 2, env=JOINED_BY_THE_USER))


def sharded(model, dtype=None):
    """The root keeps a layer of its own, and one rank's slice of the last layer is empty."""
    model.extend([nn.Dropout(0.1), nn.Linear(WIDTH, 1), nn.Linear(1, WIDTH)])
    for module in (*model[1:4], model):
        policy = MixedPrecisionPolicy(
            dtype, output_dtype=torch.float32 if module is model else None
        )
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    return model


def accumulate(model, optimizer, rank, marked=None):
    for step in range(1, 4):
        optimizer.zero_grad()
        for index, (inputs, target) in enumerate(batches(step, 2, rank, marked)):
            model.set_requires_gradient_sync(index == 1)
            functional.mse_loss(model(inputs), target).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        with torch.no_grad():
            model(inputs)


def scaled(model, optimizer, rank):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    for step in range(10):
        inputs, target = vector_batch(100 * rank + step)
        optimizer.zero_grad()
        scaler.scale(functional.mse_loss(model(inputs), target)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 2**14 < scaler.get_scale() <= 2**21  # so there was a replay, and then an update


@on_two_ranks
@pytest.mark.parametrize(
    ("loop", "dtype"),
    [(accumulate, None), (accumulate, torch.bfloat16), (scaled, torch.float16)],
    ids=["float32", "bfloat16", "float16"],
)
def test_a_healthy_run_keeps_its_bits(job, loop, dtype):
    ends = []
    for watched in (False, True):
        model = sharded(mlp(), dtype)
        optimizer = sgd(model.parameters())
        with hvtrain.watch(model, optimizer) if watched else nullcontext():
            loop(model, optimizer, job.rank)
        ends.append({name: value.to_local() for name, value in model.state_dict().items()})
    assert_identical(*ends)


@on_two_ranks
@pytest.mark.parametrize(("microbatch", "dtype"), [(0, None), (1, torch.bfloat16)])
@pytest.mark.parametrize(
    ("trap", "phase"), [(log_of_negative, "forward"), (root_of_zero, "backward")]
)
def test_a_nan_is_traced_to_its_rank_and_module(job, trap, phase, microbatch, dtype):
    model = sharded(trapped(trap), dtype)
    marked = (2, microbatch) if job.rank == 1 else None
    report = fault_in(model, accumulate, rank=job.rank, marked=marked)
    where = {"step": 2, "ranks": [1], "microbatch": microbatch, "module": "2.2"}
    assert_report(report, f"nonfinite-{phase}", **where)
    assert all(p.to_local().isfinite().all() for p in model.parameters())


@on_two_ranks
def test_a_nan_is_traced_to_the_loss_function(job):
    def loss_fn(output, _):
        return (root_of_zero(output) if job.rank == 1 else output).mean()

    report = fault_in(sharded(mlp()), rank=job.rank, loss_fn=loss_fn)
    assert_report(report, "nonfinite-backward", ranks=[1], module=None)
    assert "loss function" in report["advice"]


@on_two_ranks
def test_a_nan_is_traced_to_one_ranks_slice_of_the_update(job):
    model = sharded(mlp())
    optimizer = sgd(model.parameters())
    divisor = 1 - job.rank
    optimizer.register_step_post_hook(lambda *_: model[1][0].bias.data.to_local().div_(divisor))
    report = fault_in(model, optimizer=optimizer, rank=job.rank)
    assert_report(report, "nonfinite-update", step=1, ranks=[1], module="1.0.bias")


@on_two_ranks
def test_ranks_that_kept_different_passes_agree(job, monkeypatch):
    monkeypatch.setattr(passes, "PASSES_KEPT", 1 + job.rank)
    report = fault_in(sharded(mlp().append(Apply(root_of_zero))), train, count=3, rank=job.rank)
    assert_report(report, "nonfinite-backward", ranks=[0, 1], microbatch=2, module="4")


@on_two_ranks
def test_a_tensor_parallel_model_is_refused(job):
    model = parallelize_module(mlp(), init_device_mesh("cpu", (2,)), {"0.0": ColwiseParallel()})
    with pytest.raises(hvtrain.InputError, match="tensor-parallel"):
        fault_in(model)

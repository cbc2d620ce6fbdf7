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
from tests.launch import launch, on_ranks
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


def check_healthy_loops(rank):
    for loop, dtype in ((accumulate, None), (accumulate, torch.bfloat16), (scaled, torch.float16)):
        ends = []
        for watched in (False, True):
            model = sharded(mlp(), dtype)
            optimizer = sgd(model.parameters())
            with hvtrain.watch(model, optimizer) if watched else nullcontext():
                loop(model, optimizer, rank)
            ends.append({name: value.to_local() for name, value in model.state_dict().items()})
        assert_identical(*ends)


def check_faults(rank):
    for trap, phase in ((log_of_negative, "forward"), (root_of_zero, "backward")):
        for index, dtype in enumerate((None, torch.bfloat16)):
            model, marked = sharded(trapped(trap), dtype), (2, index) if rank == 1 else None
            report = fault_in(model, accumulate, rank=rank, marked=marked)
            where = {"step": 2, "ranks": [1], "microbatch": index, "module": "2.2"}
            assert_report(report, f"nonfinite-{phase}", **where)
            assert all(p.to_local().isfinite().all() for p in model.parameters())

    def loss_fn(output, _):
        return (root_of_zero(output) if rank == 1 else output).mean()

    report = fault_in(sharded(mlp()), rank=rank, loss_fn=loss_fn)
    assert_report(report, "nonfinite-backward", ranks=[1], module=None)
    assert "loss function" in report["advice"]

    model = sharded(mlp())
    optimizer = sgd(model.parameters())
    optimizer.register_step_post_hook(lambda *_: model[1][0].bias.data.to_local().div_(1 - rank))
    report = fault_in(model, optimizer=optimizer, rank=rank)
    assert_report(report, "nonfinite-update", step=1, ranks=[1], module="1.0.bias")


def check_ranks_that_kept_different_passes(rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "PASSES_KEPT", 1 + rank)
        report = fault_in(sharded(mlp().append(Apply(root_of_zero))), train, count=3, rank=rank)
    assert_report(report, "nonfinite-backward", ranks=[0, 1], microbatch=2, module="4")


def run_checks():
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    check_healthy_loops(rank)
    check_faults(rank)
    check_ranks_that_kept_different_passes(rank)
    model = parallelize_module(mlp(), init_device_mesh("cpu", (2,)), {"0.0": ColwiseParallel()})
    with pytest.raises(hvtrain.InputError, match="tensor-parallel"):
        fault_in(model)


def test_a_healthy_run_keeps_its_bits_and_a_nan_is_traced_to_its_rank_and_module():
    launch("torchrun", 2, *on_ranks(run_checks), timeout=120)

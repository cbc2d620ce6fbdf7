"""apex's recipes for Horovod and DDP, on real launchers."""

import warnings
from contextlib import nullcontext

import pytest
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import hvtrain
from hvtrain import amp
from tests.pool import JOINED_BY_THE_USER, Ranks, on_pool
from tests.toys import Oracle, assert_close, mlp, sgd, vector_batch

STEPS, OVERFLOW_STEP = 8, 2


def loss_of(model, step, rank, part):
    inputs, target = vector_batch(100 * rank + 10 * step + part)
    too_large = (step, rank, part) == (OVERFLOW_STEP, 1, 1)
    return functional.mse_loss(model(inputs), target) * (1e6 if too_large else 0.5)


def assert_like_one_device(model, optimizer, take_step):
    """Rank 1 alone overflows in one step. `watch` checks that the replicas stay identical."""
    oracle = Oracle(mlp())
    with hvtrain.watch(model, optimizer), warnings.catch_warnings(action="error"):
        for step in range(STEPS):
            optimizer.zero_grad()
            take_step(step)
            seeds = [100 * rank + 10 * step + part for rank in (0, 1) for part in (0, 1)]
            if step != OVERFLOW_STEP:
                oracle.step(*map(vector_batch, seeds))
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 2**15
    assert_close(model.state_dict(), oracle.model.state_dict(), tolerance=1e-3)


@on_pool(Ranks("mpi", 2))
@pytest.mark.parametrize("style", ["synchronize", "no synchronize", "own allreduce"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_horovods_ranks_skip_together_and_train_like_one_device(job, level, style):
    import horovod.torch as hvd

    rank = job.rank
    model = mlp(seed=rank)
    optimizer = sgd(model.parameters())
    if style != "own allreduce":
        named = model.named_parameters()
        optimizer = hvd.DistributedOptimizer(optimizer, named, backward_passes_per_step=2)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    def take_step(step):
        for part in (0, 1):
            delay = part == 0 and style != "no synchronize"
            loss = loss_of(model, step, rank, part)
            with amp.scale_loss(loss, optimizer, delay_unscale=delay) as scaled:
                scaled.backward()
                if part and style == "synchronize":
                    optimizer.synchronize()
                for name, p in (
                    model.named_parameters() if part and style == "own allreduce" else ()
                ):
                    hvd.allreduce_(p.grad, name=name)
        with optimizer.skip_synchronize() if style == "synchronize" else nullcontext():
            optimizer.step()

    assert_like_one_device(model, optimizer, take_step)


@on_pool(Ranks("mpi", 2))
def test_one_ranks_overflow_halves_every_ranks_scale(job):
    model = mlp()
    model, optimizer = amp.initialize(model, sgd(model.parameters()), verbosity=0)
    with amp.scale_loss(loss_of(model, OVERFLOW_STEP, job.rank, 1), optimizer) as scaled:
        scaled.backward()  # never reduced, so only the agreement tells rank 0
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 2**15


@on_pool(Ranks("torchrun", 2, env=JOINED_BY_THE_USER))
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_ddps_ranks_skip_together_and_train_like_one_device(job, level):
    rank = job.rank
    model = mlp(seed=rank)
    model, optimizer = amp.initialize(model, sgd(model.parameters()), opt_level=level, verbosity=0)
    amp.initialize(mlp(), opt_level=level, verbosity=0)  # such as a teacher
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def take_step(step):
        for part in (0, 1):
            with (
                nullcontext() if part else ddp.no_sync(),
                amp.scale_loss(loss_of(ddp, step, rank, part), optimizer) as scaled,
            ):
                scaled.backward()
        optimizer.step()

    assert_like_one_device(model, optimizer, take_step)

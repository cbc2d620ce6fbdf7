"""Two replicas, with a batch of four each."""

import torch
from torch.nn.parallel import DistributedDataParallel

import hvtrain
from benchmarks.workload import (
    Step,
    join_torch,
    loss_fn,
    make,
    own_device,
    plain_step,
    sgd,
    trainer_step,
)

EXAMPLES = 4


def ours(kind: str, trace: str = "stage") -> Step:
    job, device = hvtrain.init(), own_device(kind)
    model, inputs, target = make("transformer", EXAMPLES, device, job.rank)
    return trainer_step(model, inputs, target, trace)


def adamw(kind: str, sharded: bool) -> Step:
    job, device = hvtrain.init(), own_device(kind)
    model, inputs, target = make("transformer", EXAMPLES, device, job.rank)
    optimizer = torch.optim.AdamW((pipe := hvtrain.Pipeline(model, [device])).parameters())
    trainer = hvtrain.Trainer(pipe, optimizer, loss_fn, shard_optimizer=sharded)
    trainer.step(inputs, target)
    held = sum(state["exp_avg"].numel() for state in optimizer.state.values())
    if held * (2 if sharded else 1) != sum(parameter.numel() for parameter in pipe.parameters()):
        raise RuntimeError("sharding has not halved the optimizer's state")
    return lambda: trainer.step(inputs, target).loss


def horovod(kind: str) -> Step:
    import horovod.torch as hvd

    hvd.init()
    device = own_device(kind)
    model, inputs, target = make("transformer", EXAMPLES, device, hvd.rank())
    optimizer = sgd(model.to(device).parameters())
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    return plain_step(model, optimizer, inputs, target)


def ddp(kind: str) -> Step:
    rank, device = join_torch(kind)
    model, inputs, target = make("transformer", EXAMPLES, device, rank)
    model = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    return plain_step(model, sgd(model.parameters()), inputs, target)

"""Two replicas, with a batch of four each."""

from torch.nn.parallel import DistributedDataParallel

import hvtrain
from benchmarks.workload import Step, join_torch, make, own_device, plain_step, sgd, trainer_step

EXAMPLES = 4


def ours(kind: str, trace: str = "stage") -> Step:
    job, device = hvtrain.init(), own_device(kind)
    model, inputs, target = make("transformer", EXAMPLES, device, job.rank)
    return trainer_step(model, inputs, target, trace)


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

"""A pipeline of two ranks."""

import torch
from torch.distributed import pipelining

import hvtrain
from benchmarks.workload import Step, join_torch, loss_fn, make, own_device, sgd, trainer_step

PEER_SCHEDULES = ("GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")


def ours(
    kind: str, model: str, examples: int, microbatches: int, schedule: str, trace: str = "stage"
) -> Step:
    hvtrain.init(stages=2)
    device = own_device(kind)
    network, inputs, target = make(model, examples, device)
    return trainer_step(
        network, inputs, target, trace, microbatches=microbatches, schedule=schedule
    )


def peer(kind: str, model: str, examples: int, microbatches: int, schedule: str) -> Step:
    rank, device = join_torch(kind)
    network, inputs, target = make(model, examples, device)
    own = {"GPipe": [rank], "1F1B": [rank], "ZBVZeroBubble": [rank, 3 - rank]}.get(
        schedule, [rank, rank + 2]
    )
    count = 2 * len(own)
    size = len(network) // count
    modules = [network[index * size : (index + 1) * size].to(device) for index in own]
    stages = [
        pipelining.PipelineStage(module, index, count, device)
        for module, index in zip(modules, own, strict=True)
    ]
    runner = getattr(pipelining, f"Schedule{schedule}")(
        stages if len(stages) > 1 else stages[0], microbatches, loss_fn
    )
    optimizer = sgd([p for module in modules for p in module.parameters()])

    def step() -> torch.Tensor | None:
        optimizer.zero_grad()
        losses: list[torch.Tensor] = []
        last = {"target": target, "losses": losses} if count - 1 in own else {}
        runner.step(*[inputs] * (0 in own), **last, return_outputs=False)
        optimizer.step()
        return torch.stack(losses).mean().detach() if losses else None

    return step


def compute_alone(kind: str, model: str, examples: int, microbatches: int) -> Step:
    """Each stage's own passes and update, on both cores at once, with nothing to wait for."""
    rank, device = join_torch(kind)
    network, inputs, target = make(model, examples, device)
    half = len(network) // 2
    stage = network[rank * half : (rank + 1) * half].to(device)
    optimizer = sgd(stage.parameters())

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        for part, answer in zip(
            inputs.chunk(microbatches), target.chunk(microbatches), strict=True
        ):
            if rank == 0:
                stage(part).backward(answer / answer.numel())
            else:
                loss_fn(stage(part.detach().requires_grad_()), answer).backward()
        optimizer.step()
        torch.distributed.barrier()

    return step

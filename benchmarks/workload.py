"""The model, data and optimizer that the contenders share."""

import os
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import hvtrain

Step = Callable[[], Any]
LAYERS, WIDTH, LENGTH = 8, 256, 64
loss_fn = nn.functional.mse_loss


def transformer() -> nn.Sequential:
    torch.manual_seed(0)
    sizes = {"d_model": WIDTH, "nhead": 4, "dim_feedforward": 4 * WIDTH, "dropout": 0.0}
    layers = (nn.TransformerEncoderLayer(**sizes, batch_first=True) for _ in range(LAYERS))
    return nn.Sequential(*layers)


def trivial() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def make(name: str, examples: int, device: torch.device, seed: int = 0) -> tuple[Any, ...]:
    """The model, on the host, and its inputs and target, on the device."""
    shape = (LENGTH, WIDTH) if name == "transformer" else (8,)
    batch = torch.randn(2, examples, *shape, generator=torch.Generator().manual_seed(seed))
    return transformer() if name == "transformer" else trivial(), *batch.to(device)


def sgd(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def own_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    names = ("LOCAL_RANK", "HOROVOD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
    local_rank = next((int(os.environ[name]) for name in names if name in os.environ), 0)
    torch.cuda.set_device(local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def join_torch(kind: str) -> tuple[int, torch.device]:
    device = own_device(kind)
    torch.distributed.init_process_group("gloo" if kind == "cpu" else "nccl")
    return torch.distributed.get_rank(), device


def plain_step(model: Any, optimizer: Any, inputs: Tensor, target: Tensor) -> Step:
    def step() -> Tensor:
        optimizer.zero_grad()
        loss = loss_fn(model(inputs), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def trainer_step(
    model: nn.Module, inputs: Tensor, target: Tensor, trace: str, **split: Any
) -> Step:
    if trace == "off":  # that baseline has no watchdog either
        mock.patch("hvtrain.control.watchdog.Watchdog.start").start()
    pipe = hvtrain.Pipeline(model, [inputs.device], **split)
    trainer = hvtrain.Trainer(pipe, sgd(pipe.parameters()), loss_fn, trace=trace)
    return lambda: trainer.step(inputs, target).loss

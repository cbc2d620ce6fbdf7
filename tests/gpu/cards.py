"""What the GPU tests share. They run on real cards, and on the stand-in of tests/cuda."""

import json
import os

import pytest
import torch
from torch import nn

from tests.cuda import standin
from tests.launch import launch, on_ranks

CYCLES = 20_000_000  # about 10 ms, far longer than the host needs to run ahead
ONE_CARD = ["cuda:0", "cuda:0"]

needs_two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
needs_the_stand_in = pytest.mark.skipif(not standin.IS_IN_USE, reason="needs `make test-cuda`")
needs_kernels = pytest.mark.skipif(standin.IS_IN_USE, reason="the stand-in runs no kernel")
REAL_CARD = pytest.param("cuda", marks=[pytest.mark.gpu, needs_kernels])  # to compile or profile


def own_card(job):
    """A Pipeline's arguments. NCCL refuses two ranks on a card, unless they seem two hosts."""
    cards = torch.cuda.device_count()
    if job.size > cards:
        os.environ.update(NCCL_HOSTID=f"rank-{job.rank}", NCCL_SOCKET_IFNAME="lo")
    return {"devices": [f"cuda:{job.rank % cards}"]}


def stall(tensor):
    if tensor.is_cuda:  # the oracle, on the CPU, has a copy of the hooks
        with torch.cuda.device(tensor.device):
            torch.cuda._sleep(CYCLES)


def slowed(model):
    """Every linear layer holds up its stream, forward and backward."""

    def hook(_module, _inputs, output):
        stall(output)
        if output.requires_grad:
            output.register_hook(stall)

    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(hook)
    return model


def hang(*_):
    if standin.IS_IN_USE:
        standin.hang()
    else:
        torch.cuda._sleep(10**11)  # about a minute


def channel_kinds(trainer):
    return {type(channel) for channel in trainer.pipe.split_model._router._remote.values()}


def own_reads(reads):
    """Of those that `standin.counting_reads` has counted, the ones that are not the model's."""
    return sum(count for caller, count in reads.items() if "/transformers/" not in caller)


def report_of_a_failed_job(launcher, ranks, folder, function, *arguments, env=None):
    """Its only report, and its output. `function` gets `folder` and then the `arguments`."""
    command = on_ranks(function, folder, *arguments)
    ended = launch(launcher, ranks, *command, env=env, check=False)
    reports = [json.loads(path.read_text()) for path in folder.glob("faults/*.json")]
    assert ended.returncode != 0, ended.output
    assert len(reports) == 1, ended.output
    return reports[0], ended.output

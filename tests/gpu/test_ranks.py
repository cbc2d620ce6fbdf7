"""Several ranks with real NCCL, on as few as one card, and faults that only CUDA can make."""

import json
import os

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.pipeline.channels.device import DeviceChannel
from hvtrain.pipeline.channels.host import HostChannel
from hvtrain.pipeline.schedule import SCHEDULES
from tests.faults import assert_fault
from tests.gpu.test_pipeline import slowed
from tests.launch import launch, on_ranks
from tests.toys import (
    VOCABULARY,
    LanguageModel,
    Oracle,
    assert_trains_like_one_device,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    vector_batch,
)

pytestmark = pytest.mark.gpu


def join(stages, *, as_hosts=True):
    """NCCL refuses two ranks on a card, unless it takes them for two hosts."""
    job = hvtrain.init(stages=int(stages))
    if as_hosts and job.size > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"rank-{job.rank}", NCCL_SOCKET_IFNAME="lo")
    return job, {"devices": [f"cuda:{job.rank % torch.cuda.device_count() if as_hosts else 0}"]}


def channel_kinds(trainer):
    return {type(channel) for channel in trainer.pipe.split_model._router._remote.values()}


def train_on_ranks(stages):
    job, pipeline = join(stages)
    for schedule in SCHEDULES if job.stages > 1 else ["1f1b"]:
        model, options = slowed(LanguageModel(tied=True)), pipeline | {"schedule": schedule}
        trainer = assert_trains_like_one_device(model, text_loss, options, 3)
        assert channel_kinds(trainer) == ({DeviceChannel} if job.stages > 1 else set())
    print("all checks passed")


@pytest.mark.parametrize("launcher", ["torchrun", "mpi", "gloo"])
@pytest.mark.parametrize(("ranks", "stages"), [(2, 1), (2, 2), (4, 2)])
def test_ranks_train_like_one_device_over_nccl(launcher, ranks, stages):
    ended = launch(launcher, ranks, *on_ranks(train_on_ranks, stages))
    assert ended.output.count("all checks passed") == ranks


def share_a_card():
    _, pipeline = join(2, as_hosts=False)
    trainer = assert_trains_like_one_device(LanguageModel(), text_loss, pipeline, 2)
    assert channel_kinds(trainer) == {HostChannel}
    hvtrain.init(stages=1)
    with pytest.raises(hvtrain.InputError, match="share a GPU"):
        make_trainer(mlp(), pipeline=pipeline)


def test_on_one_card_stages_fall_back_to_the_host_and_replicas_are_refused():
    assert "by way of the host" in launch("torchrun", 2, *on_ranks(share_a_card)).output


def meet_a_cuda_fault(stages, fault, folder):
    job, pipeline = join(stages)
    model = LanguageModel(tied=True)
    trainer = make_trainer(model, text_loss, pipeline, output_dir=folder, timeout=15)
    inputs, target = text_batch(0)
    trainer.step(inputs, target)
    if fault == "token" and job.replica == job.replicas - 1:
        inputs["ids"][-1, 0] = VOCABULARY
    elif fault == "label" and job.replica == job.replicas - 1:
        target[-1, 0] = VOCABULARY
    elif fault == "long kernel" and job.rank == 1:
        model.head.register_forward_hook(lambda *_: torch.cuda._sleep(10**11))  # about a minute
    trainer.step(inputs, target)


@pytest.mark.parametrize("launcher", ["torchrun", "mpi"])
@pytest.mark.parametrize(
    ("stages", "fault", "kind", "rank"),
    [
        (2, "token", "device-error", 0),
        (2, "label", "device-error", 1),
        (1, "label", "device-error", 1),  # while the allreduce is under way
        (2, "long kernel", "hang", 1),
        (1, "long kernel", "hang", 1),
    ],
)
def test_a_real_cuda_fault_is_placed_on_its_rank(launcher, stages, fault, kind, rank, tmp_path):
    ended = launch(launcher, 2, *on_ranks(meet_a_cuda_fault, stages, fault, tmp_path), check=False)
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("faults/*.json")]
    assert (ended.returncode != 0, len(reports)) == (True, 1), ended.output
    assert_fault(reports[0], kind, ranks=[rank])


class Greedy(nn.Linear):
    def forward(self, x):
        if x.is_cuda:  # the oracle is on the CPU
            torch.empty(len(x), 2**27, dtype=torch.uint8, device=x.device)
        return super().forward(x)


def fill_the_device():
    job, pipeline = join(2)
    model = nn.Sequential(*mlp(3), Greedy(8, 8))
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline=pipeline | {"microbatches": 2})
    trainer.step(*vector_batch(0, 2))
    oracle.step(vector_batch(0, 2))
    torch.cuda.empty_cache()
    job.barrier()
    if job.rank == 1:  # room for 4 examples at once, and not for 8
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - 6 * 2**27, dtype=torch.uint8, device=0)
        assert ballast.numel()
    job.barrier()
    assert not trainer.step(*vector_batch(1, 16)).skipped
    assert trainer._stepper.state_dict()["shrink"][0] == 2
    oracle.step(vector_batch(1, 16))
    oracle.assert_same_weights(trainer.pipe)


def test_a_full_device_is_survived_with_transfers_in_flight():
    launch("torchrun", 2, *on_ranks(fill_the_device), env={"CUDA_VISIBLE_DEVICES": "0"})

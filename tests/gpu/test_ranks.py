"""Several ranks over NCCL, PyTorch's and Horovod's, on as few as one card."""

import gc
import warnings

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.comm.group import Group
from hvtrain.internals import has_context
from hvtrain.optim import buckets
from hvtrain.pipeline.channels.device import DeviceChannel
from hvtrain.pipeline.channels.host import HostChannel
from hvtrain.pipeline.schedule import SCHEDULES
from tests.cuda import standin
from tests.gpu.cards import channel_kinds, needs_the_stand_in, needs_two_cards, own_card, slowed
from tests.launch import launch, on_ranks
from tests.pool import Ranks, on_pool
from tests.toys import (
    LanguageModel,
    Oracle,
    assert_close,
    assert_trains_like_one_device,
    make_trainer,
    mlp,
    text_loss,
    vector_batch,
)

pytestmark = pytest.mark.gpu

TWO_BY_TWO = [Ranks("torchrun", 4, stages=2), Ranks("mpi", 4, stages=2)]
COLLECTIVES = {"ncclAllReduce", "ncclReduceScatter", "ncclAllGather"}
REPLICAS = [Ranks("torchrun", 4), Ranks("mpi", 4)]


@on_pool(*REPLICAS, Ranks("gloo", 2))
def test_replicas_train_like_one_device(job):
    assert_trains_like_one_device(slowed(LanguageModel(tied=True)), text_loss, own_card(job), 3)


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_pool(*TWO_BY_TWO, Ranks("gloo", 2, stages=2))
def test_stages_train_like_one_device(job, schedule):
    pipeline = own_card(job) | {"schedule": schedule}
    trainer = assert_trains_like_one_device(
        slowed(LanguageModel(tied=True)), text_loss, pipeline, 3
    )
    assert channel_kinds(trainer) == {DeviceChannel}


@pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four GPUs")
@on_pool(Ranks("gloo", 2), Ranks("torchrun", 2))
def test_each_replica_spans_its_share_of_the_cards(job):
    pipeline = {"devices": None, "stages": 2}
    trainer = assert_trains_like_one_device(LanguageModel(tied=True), text_loss, pipeline, 3)
    first = job.rank * (torch.cuda.device_count() // 2)
    assert [device.index for device in trainer.pipe.devices] == [first, first + 1]


@on_pool(*TWO_BY_TWO)
def test_replicas_share_their_negatives(job):
    def contrastive(output, target):
        labels = torch.arange(len(target), device=target.device)
        return torch.nn.functional.cross_entropy(output @ target.T, labels)

    oracle = Oracle(model := mlp(), contrastive)
    trainer = make_trainer(model, contrastive, own_card(job), whole_batch_loss="all")
    batches = [vector_batch(replica, 5 + replica) for replica in range(job.replicas)]
    trainer.step(*batches[job.replica])
    oracle.step([*map(torch.cat, zip(*batches, strict=True))])
    oracle.assert_same_gradients(trainer.pipe)


@pytest.mark.parametrize(
    ("level", "optimizer"),
    [("O0", torch.optim.AdamW), ("O2", torch.optim.AdamW), ("O2", torch.optim.Adafactor)],
)
@on_pool(*TWO_BY_TWO)
def test_a_sharded_optimizer_gives_the_weights_of_a_whole_one(job, level, optimizer, monkeypatch):
    monkeypatch.setattr("hvtrain.optim.sharded._EXCHANGE_BYTES", 1)  # many gathers in a row
    monkeypatch.setattr(buckets, "SCATTERED_ELEMENTS", 64)
    options = {"optimizer": optimizer, "opt_level": level, "loss_scale": 16}
    weights = []
    with warnings.catch_warnings(action="error", category=FutureWarning):
        for sharded, offloaded in [(False, False), (True, False), (True, True)]:
            options |= {"shard_optimizer": sharded, "offload_optimizer": offloaded}
            trainer = make_trainer(mlp(), pipeline=own_card(job), **options)
            trainer.fit([vector_batch(job.replica)], 3)
            weights.append(trainer.pipe.state_dict())
    for found in weights[1:]:
        assert_close(found, weights[0], tolerance=1e-3)


@pytest.mark.parametrize("offloaded", [False, True])
@on_pool(*REPLICAS)
def test_half_weights_take_no_more_of_a_card_than_they_must(job, offloaded):
    def allocated():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # it keeps 32 MiB for each stream and thread
        return torch.cuda.memory_allocated(card)

    pipeline = own_card(job)
    [card] = pipeline["devices"]
    batch = torch.randn(2, 2, 512, dtype=torch.bfloat16)
    options = {"optimizer": torch.optim.AdamW, "pipeline": pipeline}
    options |= {"shard_optimizer": not offloaded, "offload_optimizer": offloaded}
    before = allocated()
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(3))).bfloat16()
    trainer = make_trainer(model, **options)
    trainer.step(*batch)
    expected = 4 if offloaded else 4 + 16 / job.replicas
    found = (allocated() - before) / (3 * 512 * 512)
    assert found == pytest.approx(expected, rel=0.02), found


@needs_the_stand_in
@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
@on_pool(*TWO_BY_TWO)
def test_an_allreduce_begins_before_the_last_backward_pass_ends(job, schedule, monkeypatch):
    def allreduce(group, *arguments):
        events.append("allreduce")
        return original(group, *arguments)

    events, original = [], Group.allreduce
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    model = mlp(8)
    trainer = make_trainer(model, pipeline=own_card(job) | {"schedule": schedule})
    trainer.step(*vector_batch(0))
    monkeypatch.setattr(Group, "allreduce", allreduce)
    next(trainer.pipe.parameters()).register_hook(lambda _: events.append("last gradient"))
    trainer.step(*vector_batch(1))
    assert channel_kinds(trainer) == {DeviceChannel}
    if job.stage == 0:  # the other stage's passes end earlier, while this one still computes
        assert "last gradient" in events[events.index("allreduce") :]


@on_pool(Ranks("mpi", 4, stages=2), Ranks("gloo", 2))
def test_bfloat16_gradients_are_widened_a_few_buckets_at_a_time(job, monkeypatch):
    import horovod.torch as hvd

    def start(tensor, **options):
        handle = allreduce(tensor, **options)
        under_way.add(handle)
        most.append(len(under_way))
        return handle

    def finish(handle):
        under_way.discard(handle)
        return synchronize(handle)

    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    model = mlp(8)
    oracle = Oracle(model)
    trainer = make_trainer(model.bfloat16(), pipeline=own_card(job), loss_scale=1)
    allreduce, synchronize = hvd.allreduce_async_, hvd.synchronize
    under_way, most = set(), []
    monkeypatch.setattr(hvd, "allreduce_async_", start)
    monkeypatch.setattr(hvd, "synchronize", finish)
    batches = [vector_batch(replica) for replica in range(job.replicas)]
    trainer.step(*(tensor.bfloat16() for tensor in batches[job.replica]))
    assert len(most) > 4
    assert max(most) == 2
    oracle.step(*batches)
    expected = dict(oracle.model.named_parameters())
    for name, parameter in trainer.pipe.named_parameters():
        assert_close(parameter.grad.float(), expected[name].grad, name, 5e-3)


@needs_the_stand_in
@on_pool(*TWO_BY_TWO)
def test_every_collective_of_a_step_was_tried_at_about_its_size_before(job):
    """NCCL allocates at the first use of each algorithm, and chooses one by size."""
    model = nn.Sequential(nn.Linear(8, 2**16), nn.Linear(2**16, 8))
    standin.take_nccl_calls()
    trainer = make_trainer(model, pipeline=own_card(job), shard_optimizer=True)
    tried = standin.take_nccl_calls()
    trainer.step(*vector_batch(0))
    used = [(call, size) for call, size in standin.take_nccl_calls() if call in COLLECTIVES]
    assert {call for call, _ in used} == COLLECTIVES
    for call, size in used:
        assert any(size / 2 < other < 8 * size for name, other in tried if name == call), tried


def make_pipelines():
    job = hvtrain.init(stages=2)
    for _ in range(3):
        make_trainer(mlp(), pipeline=own_card(job)).step(*vector_batch(0))
        gc.collect()
    calls = standin.take_nccl_calls()
    assert [call for call in calls if call[0] == "ncclCommInitRank"] == [
        ("ncclCommInitRank", 2)
    ] * 2
    assert [number for call, number in calls if call == "maxCTAs"] == [4, 4]


@needs_the_stand_in
def test_pipelines_share_two_small_communicators_and_print_no_warning():
    assert "Warning" not in launch("torchrun", 2, *on_ranks(make_pipelines)).output


def ask_about_the_card_first():
    torch.cuda.is_bf16_supported()
    hvtrain.init(stages=2)
    trainer = make_trainer(mlp(), pipeline={"devices": None})
    trainer.step(*vector_batch(0))
    contexts = [card for card in range(torch.cuda.device_count()) if has_context(card)]
    assert contexts == [trainer.pipe.devices[0].index]


@needs_two_cards
def test_a_rank_opens_a_context_only_on_its_own_card():
    launch("mpi", 2, *on_ranks(ask_about_the_card_first))


def share_a_card():
    hvtrain.init(stages=2)
    pipeline = {"devices": ["cuda:0"]}
    trainer = assert_trains_like_one_device(LanguageModel(), text_loss, pipeline, 2)
    assert channel_kinds(trainer) == {HostChannel}
    hvtrain.init(stages=1)
    with pytest.raises(hvtrain.InputError, match="share a GPU"):
        make_trainer(mlp(), pipeline=pipeline)


def test_on_one_card_stages_fall_back_to_the_host_and_replicas_are_refused():
    assert "by way of the host" in launch("torchrun", 2, *on_ranks(share_a_card)).output


@on_pool(Ranks("gloo", 2))
def test_a_horovod_without_cuda_is_refused_before_training(job, monkeypatch):
    monkeypatch.setattr("horovod.torch.cuda_built", lambda: False)
    with pytest.raises(hvtrain.InputError, match="built without CUDA"):
        make_trainer(mlp(), pipeline=own_card(job))


class Greedy(nn.Linear):
    def forward(self, x):
        if x.is_cuda:  # the oracle is on the CPU
            torch.empty(len(x), 2**27, dtype=torch.uint8, device=x.device)
        return super().forward(x)


@on_pool(Ranks("torchrun", 2, stages=2))
def test_a_full_device_is_survived_with_transfers_in_flight(job):
    model = nn.Sequential(*mlp(3), Greedy(8, 8))
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline=own_card(job) | {"microbatches": 2})
    trainer.step(*vector_batch(0, 2))
    oracle.step(vector_batch(0, 2))
    torch.cuda.empty_cache()
    job.barrier()
    [card] = trainer.pipe.devices
    spare = torch.cuda.mem_get_info(card)[0] - 6 * 2**27  # room for 4 examples at once, not for 8
    ballast = torch.empty(spare if job.rank == 1 else 0, dtype=torch.uint8, device=card)
    job.barrier()
    assert not trainer.step(*vector_batch(1, 16)).skipped
    del ballast
    torch.cuda.empty_cache()
    assert trainer._stepper.state_dict()["shrink"][0] == 2
    oracle.step(vector_batch(1, 16))
    oracle.assert_same_weights(trainer.pipe)

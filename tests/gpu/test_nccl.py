"""The channel from card to card: no schedule or accident leaves a rank waiting in NCCL.

On the stand-in every send blocks its host, so any order that could deadlock does.
"""

import logging.handlers

import pytest
import torch
import torch.distributed as dist

import hvtrain
from hvtrain.comm.backends import mpi
from hvtrain.comm.backends.nccl import NcclWire
from hvtrain.pipeline.channels import connect
from hvtrain.pipeline.channels.device import DeviceChannel
from hvtrain.pipeline.channels.host import HostChannel
from hvtrain.pipeline.schedule import SCHEDULES
from tests.cuda import standin
from tests.cuda.standin import NcclFault
from tests.faults import assert_fault, break_backward, fault_of, numbered_batch
from tests.gpu.cards import channel_kinds, needs_the_stand_in, own_card
from tests.pool import Ranks, on_pool
from tests.toys import (
    LanguageModel,
    Oracle,
    assert_trains_like_one_device,
    make_trainer,
    mlp,
    text_loss_sum,
    vector_batch,
)

pytestmark = pytest.mark.gpu

on_four_stages = on_pool(Ranks("mpi", 4, stages=4))


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_four_stages
def test_every_schedule_matches_one_device(job, schedule):
    pipeline = {"schedule": schedule, "microbatches": 5, "recompute": schedule == "gpipe"}
    model = LanguageModel(blocks=6, tied=True)
    assert_trains_like_one_device(model, text_loss_sum, pipeline | own_card(job), steps=2)


def out_of_memory_at(call):
    countdown = iter(range(call, -1, -1))

    def happen(*_):
        if next(countdown, None) == 0:
            raise torch.OutOfMemoryError("full")

    return happen


def assert_survives_with_half_in_flight(job, trainer, oracle):
    batches = [vector_batch(replica, 10) for replica in range(job.replicas)]
    assert not trainer.step(*batches[job.replica]).skipped
    oracle.step(*batches)
    oracle.assert_same_gradients(trainer.pipe)
    assert trainer._stepper.state_dict()["shrink"][0] == 2


@pytest.mark.parametrize(
    ("victim", "phase", "call"), [(0, "forward", 1), (1, "backward", 4), (3, "backward", 2)]
)
@pytest.mark.parametrize("schedule", SCHEDULES)
@on_four_stages
def test_every_schedule_survives_an_aborted_pass(job, schedule, victim, phase, call):
    model = mlp(8)
    oracle = Oracle(model)
    pipeline = own_card(job) | {"schedule": schedule, "microbatches": 5}
    trainer = make_trainer(model, pipeline=pipeline)
    name, weight = [*trainer.pipe.named_parameters()][-2]
    if job.rank == victim and phase == "forward":
        model.get_submodule(name.rpartition(".")[0]).register_forward_hook(out_of_memory_at(call))
    elif job.rank == victim:
        weight.register_hook(out_of_memory_at(call))
    assert_survives_with_half_in_flight(job, trainer, oracle)


@on_four_stages
def test_having_no_room_for_a_receive_is_survived(job, monkeypatch):
    model = mlp(8)
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline=own_card(job) | {"schedule": "zbv"})
    new_buffer = DeviceChannel.new_buffer
    happen = out_of_memory_at(1)

    def cramped(channel, size):
        if job.rank == 0 and channel.device.current_stream() == channel.stream:
            happen()
        return new_buffer(channel, size)

    monkeypatch.setattr(DeviceChannel, "new_buffer", cramped)
    assert_survives_with_half_in_flight(job, trainer, oracle)


@pytest.mark.parametrize("counts", ["2225", "5552", "0003", "6263", "1444"])
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zbv"])
@on_four_stages
@pytest.mark.timeout(60)
def test_unequal_batches_are_reported_and_leave_the_wires_usable(job, schedule, counts):
    trainer = make_trainer(mlp(8), pipeline=own_card(job) | {"schedule": schedule})
    batch = numbered_batch(0, int(counts[job.rank]))
    assert_fault(fault_of(trainer.step, batch), "collective-mismatch")
    assert not trainer.step(*vector_batch(0)).skipped


@on_four_stages
def test_a_nan_is_replayed_and_leaves_the_wires_usable(job):
    model = mlp(8)
    trainer = make_trainer(model, pipeline=own_card(job) | {"schedule": "interleaved"})
    with break_backward(model[7][0], microbatch=1):
        report = fault_of(trainer.step, numbered_batch(0, 3))
    assert_fault(report, "nonfinite-backward", module="7.0")
    assert not trainer.step(*vector_batch(0)).skipped


@on_four_stages
def test_an_error_in_an_evaluation_leaves_the_wires_usable(job):
    trainer = make_trainer(mlp(8), pipeline=own_card(job) | {"schedule": "interleaved"})
    report = fault_of(trainer.evaluate, [vector_batch(0)] * 3, lambda *_: {"x": 1 / 0})
    assert report["phase"] == "evaluation"
    assert not trainer.step(*vector_batch(0)).skipped


@needs_the_stand_in
@pytest.mark.parametrize(
    ("fault", "ranks", "reason"),
    [
        (NcclFault.CANNOT_CONNECT, [0, 1, 2, 3], "unhandled system error"),
        (NcclFault.GARBLES_SENDS, [1], "a test tensor changed"),
    ],
)
@on_four_stages
def test_an_edge_that_fails_its_trial_goes_through_the_host(job, fault, ranks, reason, monkeypatch):
    monkeypatch.setattr(connect, "_nccl_wires", {})
    logged = logging.handlers.BufferingHandler(99)
    logging.getLogger("hvtrain").addHandler(logged)
    standin.set_nccl_fault(fault if job.rank in ranks else NcclFault.NONE)
    trainer = assert_trains_like_one_device(LanguageModel(), text_loss_sum, own_card(job), steps=1)
    standin.set_nccl_fault(NcclFault.NONE)
    assert (HostChannel in channel_kinds(trainer)) == (job.rank < 3 or len(ranks) == 4)
    said = [record.getMessage() for record in logged.buffer if "of the host" in record.msg]
    assert bool(said) == (job.rank == 0)
    assert all(reason in text for text in said)


@on_four_stages
def test_an_edge_can_be_sent_through_the_host(job):
    pipeline = own_card(job) | {"through_host": [(0, 1)]}
    trainer = assert_trains_like_one_device(LanguageModel(), text_loss_sum, pipeline, steps=2)
    expected = [{HostChannel}, {HostChannel, DeviceChannel}, {DeviceChannel}, {DeviceChannel}]
    assert channel_kinds(trainer) == expected[job.stage]


@on_pool(Ranks("mpi", 4, stages=2), Ranks("torchrun", 4, stages=2))
def test_all_edges_can_be_sent_through_the_host(job, monkeypatch):
    monkeypatch.setenv("HVTRAIN_TRANSPORT", "host")
    pipeline = own_card(job) | {"schedule": "zbv"}
    trainer = assert_trains_like_one_device(LanguageModel(), text_loss_sum, pipeline, steps=2)
    assert channel_kinds(trainer) == {HostChannel}


@needs_the_stand_in
@on_four_stages
def test_mpi_carries_a_cards_memory_only_if_it_says_that_it_can(job, monkeypatch):
    monkeypatch.setenv("HVTRAIN_TRANSPORT", "mpi")
    if mpi.denies_cuda():
        with pytest.raises(hvtrain.InputError, match="CUDA-aware MPI"):
            hvtrain.Pipeline(mlp(), **own_card(job))
    monkeypatch.setattr(mpi, "denies_cuda", lambda: False)  # the stand-in's memory is the host's
    assert_trains_like_one_device(LanguageModel(), text_loss_sum, own_card(job), steps=2)


@needs_the_stand_in
@on_pool(Ranks("torchrun", 2, stages=2))
def test_the_stand_in_refuses_unequal_sizes(job):
    [card] = map(torch.device, own_card(job)["devices"])
    wire = NcclWire(dist.PrefixStore("sizes", job.mesh.open_store()), card, sends=job.rank == 0)
    transfer = wire.send if job.rank == 0 else wire.receive
    with pytest.raises(dist.DistBackendError, match="differ in kind or size"):
        transfer(torch.zeros(8 + job.rank, dtype=torch.uint8, device=card))

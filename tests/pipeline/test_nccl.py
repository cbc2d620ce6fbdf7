"""The device-to-device channel on real ranks, over a stand-in for NCCL and over real MPI."""

import logging.handlers
import os
from concurrent.futures import wait
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hvtrain
from hvtrain.devices.choose import make_workers
from hvtrain.pipeline.channels.device import DeviceChannel
from hvtrain.pipeline.schedule import SCHEDULES
from tests import nccl
from tests.faults import assert_fault, break_backward, fault_of, numbered_batch
from tests.launch import launch, on_ranks
from tests.toys import (
    LanguageModel,
    Oracle,
    assert_trains_like_one_device,
    make_trainer,
    mlp,
    text_loss_sum,
    vector_batch,
)


def the_stand_in_keeps_nccls_rules(job):
    store = dist.PrefixStore("rules", job.mesh.open_store())
    if job.rank < 2:
        (worker,) = make_workers(["cpu"])
        communicator = nccl.Communicator(store, job.rank, 2, timedelta(seconds=60))
        stream = worker.device.new_stream(for_copies=True)
    if job.rank == 0:
        with worker.device.use(stream):
            communicator.send([torch.ones(8, dtype=torch.uint8)], 1, 0).wait()
        assert wait([kernel.future for kernel in nccl.unfinished], timeout=0.2).not_done
    job.barrier()
    if job.rank == 0:
        stream.synchronize()
    elif job.rank == 1:
        with worker.device.use(stream), pytest.raises(AssertionError, match="equal sizes"):
            communicator.recv([torch.ones(9, dtype=torch.uint8)], 0, 7).wait()
            stream.synchronize()
        nccl.unfinished.clear()


def blocking(model):
    """Every layer first waits for all that this rank has sent, forward and backward."""

    def hook(_module, _inputs, output):
        nccl.synchronize_device()
        if output.requires_grad:
            output.register_hook(nccl.synchronize_device)

    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(hook)
    return model


def every_schedule_matches_one_device():
    for schedule in SCHEDULES:
        pipeline = {"schedule": schedule, "microbatches": 5, "recompute": schedule == "gpipe"}
        model = blocking(LanguageModel(blocks=6, tied=True))
        assert_trains_like_one_device(model, text_loss_sum, pipeline, steps=2)


def fail_once(error, calls):
    countdown = iter(range(calls, -1, -1))

    def happen(*_):
        if next(countdown, None) == 0:
            raise error

    return happen


def every_schedule_survives_an_aborted_pass(job):
    """Each rank runs out of memory at another place: early, in the steady state, or late."""
    for schedule in SCHEDULES:
        for victim in range(job.stages):
            model = blocking(mlp(6))
            oracle = Oracle(model)
            trainer = make_trainer(model, pipeline={"schedule": schedule, "microbatches": 5})
            happen = fail_once(torch.OutOfMemoryError("full"), (1, 4, 2)[victim])
            if job.rank == victim:
                weight = [*trainer.pipe.parameters()][-2]
                with_weight = next(m for m in model.modules() if getattr(m, "weight", 0) is weight)
                weight.register_hook(happen) if victim else with_weight.register_forward_hook(
                    happen
                )
            batches = [vector_batch(replica, 10) for replica in range(job.replicas)]
            assert not trainer.step(*batches[job.replica]).skipped
            oracle.step(*batches)
            oracle.assert_same_gradients(trainer.pipe)
            assert trainer._stepper.state_dict()["shrink"][0] == 2


def survives_no_room_for_a_receive(job):
    model = blocking(mlp(6))
    oracle, trainer = Oracle(model), make_trainer(model, pipeline={"schedule": "zbv"})
    new_buffer, happen = DeviceChannel.new_buffer, fail_once(torch.OutOfMemoryError("full"), 1)

    def cramped(channel, size):
        if job.rank == 0 and channel.device.current_stream() is channel.stream:
            happen()
        return new_buffer(channel, size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DeviceChannel, "new_buffer", cramped)
        trainer.step(*vector_batch(0))
    oracle.step(vector_batch(0))
    oracle.assert_same_gradients(trainer.pipe)
    assert trainer._stepper.state_dict()["shrink"][0] == 2


def faults_are_reported_and_leave_the_lines_usable(job):
    model, last = blocking(mlp(6)), job.size - 1
    trainer = make_trainer(model, pipeline={"schedule": "interleaved"})
    for counts in ((2, 5), (5, 2), (0, 3)):
        batch = numbered_batch(0, counts[job.rank == last])
        assert_fault(fault_of(trainer.step, batch), "collective-mismatch")
    with break_backward(model[5][0], rank=last, microbatch=1):
        assert_fault(
            fault_of(trainer.step, numbered_batch(0, 3)), "nonfinite-backward", module="5.0"
        )
    report = fault_of(trainer.evaluate, [vector_batch(0)] * 3, lambda *_: {"x": 1 / 0})
    assert report["phase"] == "evaluation"
    assert not trainer.step(*vector_batch(0)).skipped


def an_edge_that_fails_its_trial_goes_through_the_host(job):
    def refuse(communicator, store, *rest):
        if "(0, 1)" in names[-1]:
            raise RuntimeError("Duplicate GPU detected")
        start(communicator, store, *rest)

    def garble(communicator, tensors, *rest):
        return send(communicator, [tensors[0] // 2 if job.stage == 1 else tensors[0]], *rest)

    start, send, prefixed = nccl.Communicator.__init__, nccl.Communicator.send, dist.PrefixStore
    for name, fault, reason in (("__init__", refuse, "Duplicate"), ("send", garble, "changed")):
        names, logged = [], logging.handlers.BufferingHandler(99)
        logging.getLogger("hvtrain").addHandler(logged)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(nccl.Communicator, name, fault)
            patch.setattr(dist, "PrefixStore", lambda *a, n=names: n.append(a[0]) or prefixed(*a))
            assert_trains_like_one_device(LanguageModel(), text_loss_sum, {}, steps=1)
        warnings = [record.getMessage() for record in logged.buffer]
        assert bool(warnings) == (job.rank == 0)
        assert all("by way of the host" in text and reason in text for text in warnings)


def over_the_stand_in(stages):
    job, patch = hvtrain.init(stages=int(stages)), pytest.MonkeyPatch()
    nccl.install(patch)
    allreduce = job.mesh.backend.allreduce

    def alone(*arguments):
        assert not nccl.unfinished, "an allreduce began beside a transfer"
        return allreduce(*arguments)

    patch.setattr(job.mesh.backend, "allreduce", alone)
    the_stand_in_keeps_nccls_rules(job)
    every_schedule_matches_one_device()
    every_schedule_survives_an_aborted_pass(job)
    survives_no_room_for_a_receive(job)
    faults_are_reported_and_leave_the_lines_usable(job)
    an_edge_that_fails_its_trial_goes_through_the_host(job)
    assert (transfers := nccl.Communicator.transfers) > 200
    make_trainer(mlp(6), pipeline={"through_host": [(0, 1), (job.stages - 2, job.stages - 1)]})
    for transport in ("host", "mpi") if job.mesh.backend.has_mpi else ("host",):
        patch.setenv("HVTRAIN_TRANSPORT", transport)
        assert_trains_like_one_device(LanguageModel(), text_loss_sum, {"schedule": "zbv"}, steps=2)
    assert nccl.Communicator.transfers == transfers
    patch.undo()
    for transport in ("nccl", "tcp", *(["mpi"] * (not job.mesh.backend.has_mpi))):
        os.environ["HVTRAIN_TRANSPORT"] = transport
        with pytest.raises(hvtrain.InputError, match="HVTRAIN_TRANSPORT"):
            hvtrain.Pipeline(mlp())
    print("all checks passed")


@pytest.mark.parametrize(
    ("launcher", "ranks", "stages"),
    [
        ("mpi", 3, 3),
        pytest.param("torchrun", 2, 2, marks=pytest.mark.exhaustive),
        pytest.param("gloo", 4, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_no_schedule_deadlocks_under_nccls_rules(launcher, ranks, stages):
    ended = launch(launcher, ranks, *on_ranks(over_the_stand_in, stages))
    assert ended.output.count("all checks passed") == ranks

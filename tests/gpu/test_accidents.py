"""Faults that only a card or NCCL can make, each of which ends its job."""

import ctypes
import json
import sys
from pathlib import Path

import pytest
import torch

import hvtrain
from hvtrain.control.processes import delay_aborts
from hvtrain.pipeline.channels import connect
from tests.cuda import standin
from tests.cuda.standin import NcclFault
from tests.faults import assert_fault
from tests.gpu.cards import hang, needs_the_stand_in, own_card, report_of_a_failed_job
from tests.launch import launch, launcher_command, on_ranks
from tests.toys import (
    VOCABULARY,
    LanguageModel,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    vector_batch,
)

pytestmark = pytest.mark.gpu

HANG_SECONDS = 4
# PyTorch's thread then aborts a process 2 s after a network error, and not 60.
QUICK_ABORT = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}


def warmed_up(job, model, folder, batch, loss_fn=torch.nn.functional.mse_loss, **options):
    """After its first steps, which are slow, and two of which are proven. The next is step 3."""
    pipeline = own_card(job) | {"microbatches": 4}
    trainer = make_trainer(model, loss_fn, pipeline, output_dir=folder, timeout=200, **options)
    trainer.step(*batch)
    trainer.step(*batch)
    return trainer


def index_past_the_end(folder, stages, fault):
    job = hvtrain.init(stages=int(stages))
    inputs, target = text_batch(0)
    trainer = warmed_up(job, LanguageModel(tied=True), folder, (inputs, target), text_loss)
    if job.replica == job.replicas - 1:
        wrong = inputs["ids"] if fault == "token" else target
        wrong[-1, 0] = VOCABULARY
    trainer.step(inputs, target)


@pytest.mark.parametrize(
    ("launcher", "stages", "fault", "rank"),
    [
        ("torchrun", 2, "token", 0),
        ("mpi", 2, "label", 1),
        ("torchrun", 1, "label", 1),  # while the allreduce is under way
        ("mpi", 1, "label", 1),
    ],
)
def test_an_assertion_in_a_kernel_is_placed_on_its_rank(launcher, stages, fault, rank, tmp_path):
    report, _ = report_of_a_failed_job(launcher, 2, tmp_path, index_past_the_end, stages, fault)
    assert_fault(report, "device-error", ranks=[rank], step=3)


def many_kernels(_module, _inputs, output):
    """Enough to fill a stream's queue in two micro-batches, as a real stage's layers do."""
    for _ in range(600):
        output = output + 0
    return output


def hang_the_last_card(folder, stages, where):
    job = hvtrain.init(stages=int(stages))
    model = mlp(3)
    trainer = warmed_up(job, model, folder, vector_batch(0), shard_optimizer=True)
    trainer._timeout = HANG_SECONDS
    if job.rank < job.size - 1:
        model[job.stage][0].register_forward_hook(many_kernels)
    elif where == "forward":
        model[2][0].register_forward_hook(hang)
    else:
        trainer.optimizer.register_step_post_hook(hang)
    trainer.step(*vector_batch(0))


@pytest.mark.parametrize(
    ("launcher", "ranks", "stages", "phase"),
    [
        ("torchrun", 3, 3, "forward"),
        ("mpi", 2, 1, "forward"),
        ("torchrun", 2, 1, "optimizer"),
    ],
)
def test_a_hung_card_is_named_and_its_neighbours_are_not(launcher, ranks, stages, phase, tmp_path):
    report, _ = report_of_a_failed_job(launcher, ranks, tmp_path, hang_the_last_card, stages, phase)
    assert_fault(report, "hang", ranks=[ranks - 1], step=3, phase=phase)
    if phase == "forward":
        assert (report["stage"], report["microbatch"]) == (stages - 1, 0)


def cut_the_link(folder, stages, fault):
    job = hvtrain.init(stages=int(stages))
    model = mlp()
    # Without fingerprints, nothing else would notice that a transfer was lost.
    trainer = warmed_up(job, model, folder, vector_batch(job.replica), trace="off")
    trainer.optimizer.register_step_pre_hook(lambda *_: Path(folder, "updated").touch())
    if job.stages == 1:
        standin.set_nccl_fault(NcclFault[fault])
    elif job.rank == 1:
        last_transfer = iter([NcclFault.NONE] * 3 + [NcclFault[fault]])
        model[-1][0].weight.register_hook(lambda _: standin.set_nccl_fault(next(last_transfer)))
    trainer.step(*vector_batch(job.replica))


@needs_the_stand_in
@pytest.mark.parametrize(
    ("launcher", "stages", "fault", "handling", "cause"),
    [
        ("torchrun", 1, "LINK_FAILS_IN_FLIGHT", "1", "there was a network error"),
        ("mpi", 1, "LINK_HAS_FAILED", "3", "there was a network error"),
        # PyTorch aborts the communicator, which frees the card as if the data had come.
        ("torchrun", 2, "LINK_FAILS_IN_FLIGHT", "1", "communicator was aborted"),
        # It aborts only the process, whose training thread is stuck until then.
        ("mpi", 2, "LINK_FAILS_IN_FLIGHT", "3", "is being aborted"),
    ],
    ids=["allreduce", "Horovod's allreduce", "transfer that seems done", "all ranks aborted"],
)
def test_a_network_error_is_reported_and_its_step_not_applied(
    launcher, stages, fault, handling, cause, tmp_path
):
    env = QUICK_ABORT | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": handling}
    report, _ = report_of_a_failed_job(launcher, 2, tmp_path, cut_the_link, stages, fault, env=env)
    assert_fault(report, "network-error", step=3)
    assert cause in json.dumps(report)
    assert not (tmp_path / "updated").exists()


def look_only_after_the_abort(folder):
    job = hvtrain.init()
    delay_aborts()
    [card] = own_card(job)["devices"]
    gradient = torch.ones(4, device=card)
    job.mesh.world.allreduce(gradient, "sound")()
    standin.set_nccl_fault(NcclFault.LINK_FAILS_IN_FLIGHT)
    wait = job.mesh.world.allreduce(gradient, "lost")
    torch.cuda.synchronize(card)  # only the abort lets this return
    with pytest.raises(torch.distributed.DistBackendError, match="was aborted"):
        wait()
    Path(folder, f"raised-{job.rank}").touch()
    job.barrier()


@needs_the_stand_in
def test_an_allreduce_whose_failure_pytorch_met_first_is_not_taken_for_done(tmp_path):
    command = on_ranks(look_only_after_the_abort, tmp_path)
    env = QUICK_ABORT | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    ended = launch("torchrun", 2, *command, env=env, check=False)
    assert list(tmp_path.glob("raised-*")), ended.output


def lose_the_link_once(folder):
    job = hvtrain.init()
    trainer = make_trainer(mlp(), pipeline=own_card(job), output_dir=folder, save_every=1)
    is_first_try = not trainer.resume()

    def on_step(result):
        if is_first_try and result.step == 2:
            standin.set_nccl_fault(NcclFault.LINK_HAS_FAILED)

    trainer.fit([vector_batch(job.replica)], 4, on_step)


@needs_the_stand_in
def test_a_job_is_restarted_after_a_network_error(tmp_path):
    job = [*launcher_command("mpi", 2), *on_ranks(lose_the_link_once, tmp_path)]
    ended = launch("alone", 1, "-m", "hvtrain", "restart", tmp_path, "--", *job)
    assert "restarting after network-error at step 3" in ended.output
    assert (tmp_path / "checkpoints/step-00000004").is_dir()


def abort_from_a_native_thread(folder):
    def abort_and_wait(*_):
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)
        libc.sleep(60)

    job = hvtrain.init()
    model = mlp()
    trainer = warmed_up(job, model, folder, vector_batch(0))
    model[0][0].register_forward_hook(abort_and_wait)
    trainer.step(*vector_batch(0))


def test_an_abort_of_every_rank_outside_any_transfer_is_not_blamed_on_the_network(tmp_path):
    report, _ = report_of_a_failed_job("torchrun", 2, tmp_path, abort_from_a_native_thread)
    assert_fault(report, "rank-lost", step=3, phase="forward")


def fail_to_connect_at_one_end():
    job = hvtrain.init(stages=2)
    connect._OTHER_END_SECONDS = 1
    if job.rank == 1:
        standin.set_nccl_fault(NcclFault.CANNOT_CONNECT)
    try:
        hvtrain.Pipeline(mlp(), **own_card(job))
    except hvtrain.TrainingFault as fault:
        print(f"report: {json.dumps(fault.report)}\n", end="", flush=True)
        sys.exit(1)


@needs_the_stand_in
def test_nccl_failing_at_one_end_ends_the_job_with_its_error():
    ended = launch("torchrun", 2, *on_ranks(fail_to_connect_at_one_end), check=False, timeout=100)
    assert "rank 1 cannot reach rank 0 by NCCL" in ended.output
    report = json.loads(ended.output.partition("report: ")[2].partition("\n")[0])
    assert_fault(report, "network-error", ranks=[1], phase="set-up")
    assert "unhandled system error" in report["message"]

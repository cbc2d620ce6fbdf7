"""What a step costs beside the model's own work, and how the core can be extended."""

import ctypes
import json
import re
import subprocess
import threading
import time
from _thread import start_new_thread

import pytest
import torch
from torch import nn

import hvtrain
from benchmarks.operations import OperationCounter
from hvtrain.control.exceptions import is_device_error, is_out_of_memory
from hvtrain.control.processes import delay_aborts
from hvtrain.faults import checks
from hvtrain.training.replicas import require_own_gpus
from tests.faults import assert_fault, fault_of
from tests.launch import ROOT, launch, on_ranks
from tests.pool import Ranks, on_pool
from tests.toys import WIDTH, make_trainer, mlp, vector_batch

UNCHECKED = {"HVTRAIN_CHECK_STREAMS": "0"}
on_two_replicas = on_pool(Ranks("torchrun", 2))


class Hoard(nn.Linear):
    """It has tensors that the model does no work on."""

    def __init__(self, count):
        super().__init__(WIDTH, WIDTH)
        self.spare = nn.ParameterList(torch.ones(4) for _ in range(count))
        for number in range(count):
            self.register_buffer(f"buffer{number}", torch.ones(3))


def operations_in_a_step(tensors):
    model = nn.Sequential(Hoard(tensors), Hoard(tensors))
    options = {"opt_level": "O2", "grad_norm": 1e-3, "loss_scale": 8}
    trainer = make_trainer(model, **options)
    trainer.fit([vector_batch(0)], steps=2)  # the third step has no proof
    with OperationCounter() as counter:
        assert not trainer.step(*vector_batch(0)).skipped
    return counter.counts


@on_two_replicas
def test_checks_do_not_grow_with_the_tensors(job, monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    assert operations_in_a_step(2) == operations_in_a_step(60)


@on_two_replicas
def test_replicas_on_one_gpu_are_refused(job):
    require_own_gpus(job.mesh, [job.mesh.world], [f"GPU-{job.rank}"])
    with pytest.raises(hvtrain.InputError, match=r"Ranks 0 and 1 must sum .* share a GPU"):
        require_own_gpus(job.mesh, [job.mesh.world], ["GPU-0"])


@on_two_replicas
def test_a_wrong_trial_sum_is_refused(job):
    allreduce = job.mesh.backend.allreduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job.mesh.backend, "allreduce", lambda t, *a: allreduce(t.add_(job.rank), *a))
        assert_fault(fault_of(make_trainer, mlp()), "transfer-corrupt", phase="set-up")


def stuck_in_autograds_thread():
    time.sleep(3600)


def hang_in_the_backward_pass():
    job = hvtrain.init()

    def hang(*_):
        start_new_thread(stuck_in_autograds_thread, ())
        time.sleep(3600)

    trainer = make_trainer(model := mlp(), timeout=2)
    if job.rank == 1:
        model[0][0].weight.register_hook(hang)
    trainer.step(*vector_batch(0))


def test_a_hang_shows_autograds_thread():
    ended = launch("torchrun", 2, *on_ranks(hang_in_the_backward_pass), check=False, env=UNCHECKED)
    assert re.search(r"hang: step 1, rank 1(.|\n)*stuck_in_autograds_thread", ended.output)


class WithOwnLoss(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return {"loss": logits.float().square().mean(), "logits": logits}


@pytest.mark.parametrize("opt_level", ["bf16", "O2"])
def test_logits_are_widened_again_only_if_the_loss_function_uses_them(opt_level):
    def casts(loss_fn):
        pipeline = {"devices": ["cpu"]}
        torch.manual_seed(0)
        model = WithOwnLoss(WIDTH, WIDTH)
        trainer = make_trainer(model, loss_fn, pipeline, opt_level=opt_level, loss_scale=1)
        with OperationCounter() as counter:
            result = trainer.step(*vector_batch(0))
        return counter.counts["_to_copy"], result.loss, result.grad_norm

    def from_logits(output, _):
        with torch.no_grad():
            assert output["logits"].dtype == torch.float32
        return output["logits"].square().mean()

    own, recomputed = casts(lambda output, _: output["loss"]), casts(from_logits)
    assert recomputed == (own[0] + 1, *own[1:])


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_every_librarys_failure_to_allocate_is_out_of_memory(error):
    assert (is_out_of_memory(error), is_device_error(error)) == (True, False)


def meet_a_device_error_in_two_threads(folder):
    def fail(*_):
        threading.Thread(target=ctypes.CDLL(None).abort, daemon=True).start()
        time.sleep(0.5)
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    delay_aborts()
    (model := mlp())[0].register_forward_hook(fail)
    make_trainer(model, output_dir=folder).step(*vector_batch(0))


def test_a_library_thread_that_aborts_leaves_time_to_report_the_device_error(tmp_path):
    launch("alone", 1, *on_ranks(meet_a_device_error_in_two_threads, tmp_path), check=False)
    assert [path.name for path in tmp_path.glob("faults/*")] == ["step-00000001-device-error.json"]


def test_recurrent_layers_are_flattened_after_their_cast(monkeypatch):
    seen = []
    monkeypatch.setattr(nn.GRU, "flatten_parameters", lambda m: seen.append(m.weight_hh_l0.dtype))
    make_trainer(nn.GRU(2, 2), pipeline={"devices": ["cpu"]}, opt_level="O2")
    assert seen[-1] == torch.float16


def test_the_manuals_new_check_is_one_file_and_runs_under_trainer_and_watch(tmp_path, monkeypatch):
    page = (ROOT / "docs/architecture.md").read_text()
    [source] = (s for s in re.findall(r"```python\n(.*?)```", page, re.S) if "CHECK =" in s)
    (tmp_path / "huge_weights.py").write_text(source)
    monkeypatch.setattr(checks, "__path__", [*checks.__path__, str(tmp_path)])
    (model := mlp())[1][0].bias.data[0] = 1e7
    assert_fault(fault_of(make_trainer(model).step, *vector_batch(0)), "huge-weight", ranks=[0])
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(hvtrain.TrainingFault, match="huge-weight"), hvtrain.watch(model, optimizer):
        model(vector_batch(0)[0]).sum().backward()
        optimizer.step()


def test_few_private_names_of_other_libraries_are_used():
    ruff = pytest.importorskip("ruff.__main__").find_ruff_bin()
    options = ["--select=SLF001", "--ignore-noqa", "--no-cache", "--output-format=json"]
    ended = subprocess.run([ruff, "check", *options, *hvtrain.__path__], capture_output=True)
    assert len(json.loads(ended.stdout)) <= 25

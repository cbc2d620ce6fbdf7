"""The runtime on real streams. These need only torch, numpy, psutil, safetensors and pytest.

A copy within one card carries no hidden barrier, so several stages on `cuda:0` are a strict test.
"""

import warnings

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.devices.cuda import CudaDevice
from hvtrain.devices.worker import Link
from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.trace.fingerprint import Fingerprinter
from tests.cuda import standin
from tests.cuda.races import take_races
from tests.faults import assert_fault, break_backward, break_forward, fault_of, numbered_batch
from tests.gpu.cards import (
    ONE_CARD,
    needs_two_cards,
    slowed,
    stall,
)
from tests.launch import launch, on_ranks
from tests.toys import (
    LanguageModel,
    Oracle,
    Unmodified,
    assert_close,
    assert_trains_like_one_device,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    text_loss_sum,
    vector_batch,
)

pytestmark = pytest.mark.gpu

on_each_layout = pytest.mark.parametrize(
    "devices",
    [
        pytest.param(ONE_CARD, id="one card"),
        pytest.param(["cuda:0", "cuda:1"], id="two cards", marks=needs_two_cards),
    ],
)


@pytest.fixture
def slow_copies(monkeypatch):
    copy_from = CudaDevice.copy_from

    def late(device, tensor, source):
        stall(tensor)
        return copy_from(device, tensor, source)

    monkeypatch.setattr(CudaDevice, "copy_from", late)


@on_each_layout
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_slow_stages_train_like_one_device(devices, schedule, recompute):
    pipeline = {"devices": devices, "schedule": schedule, "recompute": recompute}
    assert_trains_like_one_device(slowed(LanguageModel(tied=True)), text_loss_sum, pipeline, 2)


@on_each_layout
@pytest.mark.parametrize("kind", [LanguageModel, Unmodified])
def test_slow_copies_train_like_one_device(devices, kind, slow_copies):
    assert_trains_like_one_device(kind(tied=True), text_loss, {"devices": devices}, 3, grad_norm=1)


def test_a_missing_wait_is_reported_as_a_race(slow_copies, monkeypatch):
    """Also shows that the two tests above can fail."""
    trainer = make_trainer(mlp(), pipeline={"devices": ONE_CARD})
    trainer.step(*vector_batch(0))  # a first launch of a kernel, or allocation, may synchronise
    monkeypatch.setattr(Link, "receive", lambda _, in_flight: in_flight.tensors)
    if standin.IS_IN_USE:  # whose data is never stale
        trainer.step(*vector_batch(1))
        assert take_races()
    else:
        assert fault_of(trainer.step, *vector_batch(1))["kind"] == "stream-race"


@on_each_layout
def test_a_step_reads_each_device_once(devices):
    trainer = make_trainer(mlp(), pipeline={"devices": devices}, grad_norm=1.0)
    batch = [tensor.cuda() for tensor in vector_batch(0)]
    trainer.step(*batch)
    trainer.step(*batch)  # these two prove the split
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(w.message) for w in caught) == len(set(devices))


@on_each_layout
@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3", "bf16"])
def test_mixed_precision_follows_float32(devices, opt_level):
    model = LanguageModel(tied=True)
    oracle = Oracle(model, text_loss)
    trainer = make_trainer(model, text_loss, {"devices": devices}, opt_level=opt_level)
    applied = 0
    for step in range(12):
        if not trainer.step(*text_batch(step)).skipped:
            oracle.step(text_batch(step))
            applied += 1
    assert applied >= 6
    found = {name: value.float() for name, value in trainer.pipe.state_dict().items()}
    assert_close(found, dict(oracle.model.state_dict()), tolerance=0.05)


@on_each_layout
@pytest.mark.parametrize("kind", [LanguageModel, Unmodified])
def test_dropout_is_the_same_under_recomputation_and_after_a_resume(devices, kind, tmp_path):
    def train(steps, recompute):
        pipeline = {"devices": devices, "recompute": recompute}
        trainer = make_trainer(kind(dropout=0.5), text_loss, pipeline)
        for step in range(steps):
            trainer.step(*text_batch(step))
        return trainer

    expected = train(4, False).pipe.state_dict()
    train(2, True).save(tmp_path / "half")
    resumed = train(0, True)
    resumed.load(tmp_path / "half")
    for step in (2, 3):
        resumed.step(*text_batch(step))
    assert_close(resumed.pipe.state_dict(), expected)


@on_each_layout
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_nan_is_located(devices, phase):
    model = slowed(mlp())
    (break_forward if phase == "forward" else break_backward)(model[2][0], microbatch=2)
    trainer = make_trainer(model, pipeline={"devices": devices})
    report = fault_of(trainer.step, numbered_batch(0, 4))
    assert_fault(report, f"nonfinite-{phase}", stage=1, microbatch=2, module="2.0")


def test_tensors_on_the_host_serve_as_a_loss_and_are_refused_between_stages():
    pipeline = {"devices": ONE_CARD}
    trainer = make_trainer(mlp(), lambda *_: torch.tensor(2.0), pipeline)
    assert trainer.step(*vector_batch(0)).loss == 2
    model = mlp()
    model[1].register_forward_hook(lambda _module, _inputs, output: output.cpu())
    with pytest.raises(hvtrain.InputError, match="is on the CPU"):
        make_trainer(model, pipeline=pipeline | {"split": ["2"]}).step(*vector_batch(0))


def test_the_allocators_own_out_of_memory_error_is_survived():
    def greedy(_module, _inputs, output):
        if len(output) > 2:
            torch.empty(2**46, dtype=torch.uint8, device=output.device)

    model = mlp()
    oracle = Oracle(model)
    model[3].register_forward_hook(greedy)
    trainer = make_trainer(model, pipeline={"devices": ONE_CARD, "microbatches": 2})
    assert not trainer.step(*vector_batch(0)).skipped
    oracle.step(vector_batch(0))
    oracle.assert_same_weights(trainer.pipe)


@pytest.mark.parametrize("size", [1, 7, 4096, 2**22 + 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
def test_fingerprints_equal_the_hosts(size, dtype):
    tensor = torch.randn(size, generator=torch.Generator().manual_seed(0)).relu().mul(9).to(dtype)
    assert Fingerprinter()(tensor.cuda()).item() == Fingerprinter()(tensor).item()


def train_every_schedule():
    for schedule in SCHEDULES:
        pipeline = {"devices": ONE_CARD, "schedule": schedule}
        assert_trains_like_one_device(LanguageModel(tied=True), text_loss, pipeline, 2)


def test_pytorchs_stream_sanitizer_finds_no_race():
    launch("alone", 1, *on_ranks(train_every_schedule), env={"TORCH_CUDA_SANITIZER": "1"})


class Wide(nn.Linear):
    """Its activations take about as much memory as its weight."""

    def forward(self, x):
        spread = x[:, None].expand(-1, self.out_features, -1)
        return super().forward(x) + spread.tanh().mean(1)


def test_the_update_reuses_the_memory_of_the_activations():
    model = nn.Sequential(*(Wide(1024, 1024) for _ in range(8)))
    trainer = make_trainer(model, pipeline={"devices": ["cuda:0"]}, optimizer=torch.optim.AdamW)
    batch = torch.zeros(2, 1024)
    trainer.step(batch, batch)
    torch.cuda.empty_cache()
    reserved = []

    def measure(*_):
        reserved.append(torch.cuda.memory_reserved(0))

    trainer.optimizer.register_step_pre_hook(measure)
    trainer.optimizer.register_step_post_hook(measure)
    trainer.step(batch, batch)
    assert reserved[1] == reserved[0]


def test_by_default_a_pipeline_takes_every_card():
    pipe = hvtrain.Pipeline(mlp(8))
    assert [device.index for device in pipe.devices] == list(range(torch.cuda.device_count()))
    assert hvtrain.Pipeline(mlp(), ["cuda"]).devices == [torch.device("cuda:0")]


@pytest.mark.parametrize(
    ("devices", "message"), [(["cuda:0", "cpu"], "must be all CUDA"), ([99], "does not exist")]
)
def test_devices_that_cannot_work_are_refused(devices, message):
    with pytest.raises(hvtrain.InputError, match=message):
        hvtrain.Pipeline(mlp(), devices)

"""The paths that only make an update faster: flash attention, and the compiled layer."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode

import hvtrain
from hvtrain.uniter.commands.preflight import open_data
from hvtrain.uniter.commands.train import build_trainer
from hvtrain.uniter.data.batch import row_layout
from hvtrain.uniter.model import attention
from hvtrain.uniter.model.attention import attend, flash_attention, flash_works, padded_attention
from tests.gpu.cards import REAL_CARD
from tests.uniter.flash import flash_on_cpu
from tests.uniter.small_data import task_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    monkeypatch.setattr(attention, "FLASH_DEVICES", ("cpu", "cuda"))
    flash_works.cache_clear()
    attention._warn_once.cache_clear()
    yield
    flash_works.cache_clear()


def layout_of(lengths, device="cpu"):
    arrays = row_layout(lengths)
    return {name: torch.as_tensor(a).to(device) for name, a in arrays.items()} | {"picks": None}


def updates(data, device="cpu", steps=2, schedule="1f1b", recompute=False, **flags):
    """The losses of a few VQA updates through two stages, and the gradients of the last."""
    task = task_of(data, "vqa", pipeline_microbatches=2, learning_rate=1e-4, **flags)
    loader = open_data(task).loader
    pipe = hvtrain.Pipeline(
        task.build_model(), [device] * 2, schedule=schedule, recompute=recompute
    )
    trainer, losses = build_trainer(pipe, task, loader), []
    trainer.fit(loader, steps, lambda result: losses.append(result.loss))
    gradients = [p.grad.flatten().float() for p in pipe.parameters() if p.grad is not None]
    return torch.tensor(losses), torch.cat(gradients)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_sound_kernel_proves_itself_and_draws_no_random_number(device, dtype, dropout, caplog):
    device = torch.empty(0, device=device).device
    before = torch.get_device_module(device).get_rng_state() if device.type == "cuda" else None
    on_host = torch.get_rng_state()
    with flash_on_cpu(), torch.no_grad():
        assert flash_works(device, dtype, 64, dropout), caplog.text
    assert torch.equal(on_host, torch.get_rng_state())
    assert before is None or torch.equal(before, torch.cuda.get_rng_state())


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("missing", "_flash_attention_forward"),
        ("output", "its output differs"),
        ("another mask", "its gradient differs"),
        ("no dropout", "it drops 0% of the weights"),
    ],
)
def test_a_missing_or_wrong_kernel_gives_one_warning_and_the_plain_path(flaw, reason, caplog):
    qkv, layout = torch.randn(9, 3, 2, 16).half(), layout_of([4, 5])
    with flash_on_cpu(flaw):
        for seed in range(3):
            torch.manual_seed(seed)
            found = attend(qkv, layout, 0.1)
            torch.manual_seed(seed)
            assert torch.equal(found, padded_attention(qkv, layout, 0.1))
    [warning] = caplog.messages
    assert reason in warning


@pytest.mark.parametrize("device", DEVICES)
def test_training_through_the_kernel_gives_the_padded_paths_results(device, data, monkeypatch):
    with flash_on_cpu() as calls:
        losses, gradients = updates(data, device, opt_level="bf16", dropout=0)
    assert flash_works.cache_info().hits >= 7  # 2 updates of 2 micro-batches through 2 layers
    assert device == "cuda" or min(calls[-8:]) < 200  # not only the trial's 256 positions
    monkeypatch.setattr(attention, "FLASH_DEVICES", ())
    padded_losses, padded_gradients = updates(data, device, opt_level="bf16", dropout=0)
    torch.testing.assert_close(losses, padded_losses, rtol=0.01, atol=0)
    assert (gradients - padded_gradients).norm() < 0.05 * padded_gradients.norm()


def test_the_kernels_arguments_pass_pytorchs_checks_on_fake_tensors():
    with FakeTensorMode(allow_non_fake_inputs=True):
        qkv = torch.empty(9, 3, 12, 64, dtype=torch.float16, requires_grad=True)
        output = flash_attention(qkv, layout_of([4, 5]), 0.1)
        [gradient] = torch.autograd.grad(output.sum(), qkv)
    assert (output.shape, gradient.shape) == ((9, 12, 64), qkv.shape)


@pytest.mark.parametrize("device", ["cpu", REAL_CARD])
def test_the_compiled_layer_is_built_once_whatever_the_lengths(device, data, monkeypatch):
    # Trying out each of the processor's vector instructions takes longer than the layer does.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    torch.compiler.reset()
    counters.clear()
    layers = task_of(data, "vqa", compile=True).build_model().to(device).uniter.layers
    # The model's own sizes come first: a compiler may take equal numbers for one.
    for lengths in ([16], [24], [2], [3, 9, 20], [1], [50] * 100, np.full(1500, 40)):
        states = torch.randn(sum(lengths), 16, device=device, requires_grad=True)
        results = []
        for compiled in (True, False):
            torch.manual_seed(0)
            encoding = states, layout_of(lengths, device)
            for layer in layers:
                layer.compiled = compiled
                encoding = layer(encoding)
            results.append((encoding[0], torch.autograd.grad(encoding[0][:, 0].sum(), states)))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("placement", [{}, {"schedule": "zero-bubble"}, {"recompute": True}])
def test_compiled_training_gives_the_same_results(placement, data):
    compiled = updates(data, compile=True, **placement)
    torch.testing.assert_close(compiled, updates(data, **placement), rtol=1e-3, atol=1e-4)


def test_a_fault_in_a_compiled_layer_is_still_located(data):
    task = task_of(data, "vqa", compile=True)
    model, loader = task.build_model(), open_data(task).loader
    torch.nn.init.constant_(model.uniter.layers[1].intermediate.dense.weight[0, ::2], 3e38)
    with pytest.raises(hvtrain.TrainingFault) as raised:
        build_trainer(hvtrain.Pipeline(model), task, loader).fit(loader, 1)
    assert raised.value.report["module"] == "uniter.encoder.layer.1.intermediate.dense"

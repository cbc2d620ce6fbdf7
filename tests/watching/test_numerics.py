import json
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hvtrain
from hvtrain.watching import passes
from tests.toys import WIDTH, LanguageModel, mlp, sgd, text_batch, text_loss, vector_batch
from tests.watching.loops import (
    Apply,
    assert_report,
    batches,
    fault_in,
    log_of_negative,
    root_of_zero,
    train,
    train_scaled,
    trapped,
)

SCALERS = ["GradScaler", "O1", "O2"]


def spoilt(part):
    def data(step, count):
        for index, batch in enumerate(batches(step, count)):
            if (step, index) == (2, 1):
                batch[part][3, 2] = torch.nan
            yield batch

    return data


def test_a_nan_in_the_input_is_bad_input_and_the_evidence_is_kept(tmp_path):
    report = fault_in(mlp(), count=3, data=spoilt(0), output_dir=tmp_path)
    assert_report(report, "bad-input", step=2, ranks=[0], microbatch=1, module=None)
    assert report["evidence"]["input"] == "inputs[0]"
    assert "on_fault" not in report["advice"]
    assert json.loads(next(tmp_path.glob("faults/*.json")).read_text()) == report
    assert [entry["step"] for entry in report["evidence"]["history"]["0"]] == [1, 2]
    saved = torch.load(tmp_path / "faults" / report["evidence"]["batch"]["0"])["tensors"]
    assert [name[:12] for name, t in saved.items() if t.isnan().any()] == ["microbatch 1"]


def test_a_nan_in_the_target_is_bad_input():
    report = fault_in(mlp(), count=2, data=spoilt(1))
    assert_report(report, "bad-input", step=2, microbatch=1)
    assert "target" in report["message"]


@pytest.mark.parametrize(
    ("trap", "phase"), [(log_of_negative, "forward"), (root_of_zero, "backward")]
)
def test_the_module_and_micro_batch_are_named_before_the_weights_are_spoilt(trap, phase):
    model = trapped(trap)
    report = fault_in(model, count=4, marked=(3, 2))
    assert_report(report, f"nonfinite-{phase}", step=3, microbatch=2, module="2.2", phase=phase)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_replay_has_the_same_dropout_and_leaves_no_mark():
    def build():
        torch.manual_seed(1)
        rare = Apply(lambda x: x / (x[0, :3] != 0).any())
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), rare)

    model = build()
    report = fault_in(model, steps=100)
    assert_report(report, "nonfinite-forward", module="3")
    state, plain = torch.get_rng_state(), build()
    train(plain, sgd(plain.parameters()), report["step"])
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(model[1].running_mean, plain[1].running_mean)


def test_an_input_that_the_model_edits_in_place_is_replayed_as_it_was():
    model = nn.Sequential(Apply(lambda x: x.log_()), nn.Linear(WIDTH, WIDTH))
    assert_report(fault_in(model), "nonfinite-forward", module="0")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fault_under_activation_checkpointing_is_found(reentrant):
    inner = nn.Sequential(nn.Linear(WIDTH, WIDTH), Apply(root_of_zero))
    wrapper = Apply(lambda x: checkpoint(inner, x, use_reentrant=reentrant))
    wrapper.inner = inner
    report = fault_in(nn.Sequential(nn.Linear(WIDTH, WIDTH), wrapper))
    assert_report(report, "nonfinite-backward", step=1)
    assert "Sqrt" in report["message"]


def test_a_model_that_returns_its_loss_beside_the_logits_is_blamed_for_it():
    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.criterion = mlp(), Apply(lambda x: root_of_zero(x).mean())

        def forward(self, x):
            logits = self.body(x)
            return {"loss": self.criterion(logits), "logits": logits}

    report = fault_in(WithLoss(), loss_fn=lambda output, _: output["loss"])
    assert_report(report, "nonfinite-backward", module="criterion")


def test_masks_are_not_blamed_for_a_fault_in_a_model_that_has_them():
    def data(step, count):
        yield text_batch(step)

    model = LanguageModel()
    model.blocks[2].mlp.append(Apply(root_of_zero))
    report = fault_in(model, lambda m, o: train(lambda x: m(**x), o, loss_fn=text_loss, data=data))
    assert_report(report, "nonfinite-backward", module="blocks.2.mlp.4")


@pytest.mark.parametrize(
    ("trap", "phase"), [(log_of_negative, "forward"), (root_of_zero, "backward")]
)
def test_a_fault_in_the_loss_function_is_not_laid_on_the_model(trap, phase):
    report = fault_in(mlp(), loss_fn=lambda output, _: trap(output).mean())
    assert_report(report, f"nonfinite-{phase}", module=None, microbatch=0)
    assert "loss function" in report["advice"]


def test_a_penalty_on_the_weights_names_the_parameter_and_no_race():
    model = mlp()
    nn.init.zeros_(model[1][0].bias)
    report = fault_in(model, loss_fn=lambda y, _: y.mean() + model[1][0].bias.abs().sqrt().sum())
    assert_report(report, "nonfinite-backward", module="1.0.bias")


def test_a_gradient_spoilt_after_backward_is_told_from_a_race():
    def loop(model, optimizer):
        model(vector_batch(0)[0]).sum().backward()
        model[1][0].weight.grad /= 0
        optimizer.step()

    assert_report(
        fault_in(mlp(), loop), "nonfinite-backward", module="1.0.weight", phase="reduction"
    )


def test_a_nan_that_does_not_recur_is_unrepeatable():
    poison = iter([1.0, torch.nan])
    model = mlp().append(Apply(lambda x: x * next(poison, 1.0)))
    report = fault_in(model)
    assert_report(report, "unrepeatable-result", step=2)


def test_a_micro_batch_that_was_not_kept_is_still_named(monkeypatch):
    monkeypatch.setattr(passes, "BYTES_KEPT", 1000)
    report = fault_in(trapped(root_of_zero), count=6, marked=(1, 1))
    assert_report(report, "nonfinite-backward", microbatch=1)
    assert "too large to keep" in report["message"]


def test_an_error_in_the_replay_does_not_hide_the_fault():
    once = iter([torch.nan])
    report = fault_in(mlp().append(Apply(lambda x: x * next(once))))
    assert_report(report, "nonfinite-forward", step=1)
    assert "StopIteration" in report["message"]


def zero_gradient_adam():
    model = mlp()
    model[3][0].bias.register_hook(torch.zeros_like)
    return model, torch.optim.Adam(model.parameters(), eps=0)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_nonfinite_update_is_named_even_if_it_is_the_last(steps):
    model, optimizer = zero_gradient_adam()
    report = fault_in(model, optimizer=optimizer, steps=steps)
    assert_report(report, "nonfinite-update", step=1, module="3.0.bias")


def test_a_nonfinite_update_never_reaches_a_checkpoint(tmp_path):
    def loop(model, optimizer):
        train(model, optimizer, steps=1)
        torch.save(model.state_dict(), tmp_path / "model.pt")

    model, optimizer = zero_gradient_adam()
    assert_report(fault_in(model, loop, optimizer), "nonfinite-update", module="3.0.bias")
    assert not (tmp_path / "model.pt").exists()


def test_a_buffer_that_turns_nonfinite_is_named_and_a_mask_is_not():
    model = mlp()
    model[0].register_buffer("mask", torch.full((2,), -torch.inf))
    model[2].register_buffer("peak", torch.tensor(1e10))
    model[2].register_forward_hook(lambda module, *_: module.peak.mul_(1e10) is None or None)
    assert_report(fault_in(model), "nonfinite-update", step=3, module="2.peak")


@pytest.mark.parametrize("kind", SCALERS)
def test_routine_overflow_is_no_alarm_and_changes_no_bit(kind, caplog):
    watched, plain = mlp(), mlp()
    with caplog.at_level(logging.INFO, "hvtrain"):
        scale = train_scaled(kind, watched, 20)
    assert scale == train_scaled(kind, plain, 20, watched=False)
    assert 2**8 < scale <= 2**22
    assert caplog.text.count("gradient overflow") == 28 - int(scale).bit_length() + 1
    assert all(map(torch.equal, watched.parameters(), plain.parameters()))


@pytest.mark.parametrize("kind", SCALERS)
@pytest.mark.parametrize("module", ["4", None])
def test_a_nan_that_no_scale_cures_is_named_in_the_third_step(kind, module):
    model = mlp().append(Apply(root_of_zero)) if module else mlp()
    loss_fn = functional.mse_loss if module else lambda y, _: root_of_zero(y).mean()
    with pytest.raises(hvtrain.TrainingFault) as caught:
        train_scaled(kind, model, 20, loss_fn)
    assert_report(caught.value.report, "nonfinite-backward", step=3, module=module)


@pytest.mark.parametrize("kind", SCALERS)
def test_a_float16_overflow_in_the_forward_pass_is_a_fault_at_once(kind):
    with pytest.raises(hvtrain.TrainingFault, match="loss scaling cannot cure") as caught:
        train_scaled(kind, mlp().append(Apply(lambda x: (x + 20).exp())), 5)
    assert_report(caught.value.report, "nonfinite-forward", step=1, module="4")

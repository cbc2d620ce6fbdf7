import logging

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.optim.scaler import LossScaler
from tests.toys import (
    WIDTH,
    LanguageModel,
    Oracle,
    assert_identical,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    vector_batch,
)


def test_the_dynamic_scale_follows_apex():
    scaler = LossScaler(min_loss_scale=2**15, max_loss_scale=2**16)
    assert [(scaler.update(True), scaler.scale) for _ in range(2)] == [(True, 2**15)] * 2
    for _ in range(1999):
        scaler.update(False)
    assert scaler.state_dict() == {"loss_scale": 2**15, "unskipped": 1999}
    for _ in range(2001):
        scaler.update(False)
    assert scaler.state_dict() == {"loss_scale": 2**16, "unskipped": 0}
    static = LossScaler("128.0")
    assert (static.update(True), static.scale) == (False, 128)
    with pytest.raises(hvtrain.InputError, match="loss_scale"):
        LossScaler("auto")


@pytest.mark.parametrize(
    ("level", "weights", "batch_norm", "updated", "computed", "scale"),
    [
        ("O0", torch.float32, torch.float32, torch.float32, torch.float32, 1),
        ("O1", torch.float32, torch.float32, torch.float32, torch.float16, 2**16),
        ("O2", torch.float16, torch.float32, torch.float32, torch.float16, 2**16),
        ("O3", torch.float16, torch.float16, torch.float16, torch.float16, 1),
        ("bf16", torch.float32, torch.float32, torch.float32, torch.bfloat16, 1),
    ],
)
def test_each_level_casts_what_apex_does(level, weights, batch_norm, updated, computed, scale):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))
    seen = set()
    model[2].register_forward_hook(lambda _, __, output: seen.add(output.dtype))

    def loss_fn(output, target):
        assert output.dtype == target.dtype == torch.float32
        return (output - target).square().mean()

    trainer = make_trainer(model, loss_fn, opt_level=level)
    assert trainer.step(*vector_batch(0, 16)).loss_scale == scale
    assert (model[0].weight.dtype, model[1].weight.dtype, seen) == (weights, batch_norm, {computed})
    assert trainer.optimizer.param_groups[0]["params"][0].dtype == updated
    assert {v.dtype for v in trainer.pipe.state_dict().values()} == {torch.float32, torch.int64}


@pytest.mark.parametrize("level", ["O1", "O2", "O3", "bf16"])
def test_each_level_stays_close_to_float32(level):
    model = LanguageModel(tied=True)
    oracle = Oracle(model, text_loss, grad_norm=1.0)
    trainer = make_trainer(model, text_loss, opt_level=level, grad_norm=1.0)
    for step in range(8):
        result = trainer.step(*text_batch(step))
        if not result.skipped:
            expected = oracle.step(text_batch(step))
            assert (result.loss, result.grad_norm) == pytest.approx(expected, rel=0.03)
    assert not result.skipped
    oracle.assert_same_weights(trainer.pipe, tolerance=5e-3)


def test_masters_keep_updates_that_float16_would_round_away():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Identity())
    nn.init.constant_(model[0].weight, 1.0001)
    trainer = make_trainer(
        model,
        lambda output, _: output.mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e-5),
        opt_level="O2",
        loss_scale=128,
    )
    for _ in range(5):
        trainer.step(torch.ones(2, 1))
    assert trainer.pipe.state_dict()["0.weight"].item() == pytest.approx(1.00005, abs=1e-6)
    assert model[0].weight.item() == 1


def test_an_overflow_is_one_calm_line_and_leaves_no_mark(caplog, tmp_path):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), *mlp(2))
    pipeline = {"split": ["2"]}
    trainer = make_trainer(model, pipeline=pipeline, opt_level="O2", output_dir=tmp_path)
    trainer.scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 1, 0.5)
    before, (inputs, target) = trainer.pipe.state_dict(), vector_batch(0, 16)
    caplog.clear()
    with caplog.at_level(logging.INFO, "hvtrain"):
        results = [trainer.step(inputs, target * 1e3) for _ in range(7)]
    assert [(r.skipped, r.loss_scale) for r in results] == [(True, 2**n) for n in range(16, 9, -1)]
    assert caplog.messages[0] == (
        "step 1, rank 0, stage 1: gradient overflow; skipped, loss scale now 32768"
    )
    assert [record.levelname for record in caplog.records] == ["INFO"] * 7
    assert_identical(trainer.pipe.state_dict(), before)
    assert not trainer.optimizer.state
    assert trainer.scheduler.last_epoch == 7
    assert not (tmp_path / "faults").exists()


def test_each_loss_id_has_its_own_scale():
    trainer = make_trainer(mlp(), opt_level="O2")
    inputs, target = vector_batch(0)
    assert trainer.step(hvtrain.Microbatches([(inputs, target * 1e4)], loss_id=1)).skipped
    scales = [trainer.step(hvtrain.Microbatches([(inputs, target)], loss_id=n)) for n in (0, 1)]
    assert [result.loss_scale for result in scales] == [2**16, 2**15]


def test_a_large_count_does_not_use_up_the_float16_range():
    def loss_fn(output, target):
        return (output - target).square().sum() * 1000, output.numel() * 1000

    result = make_trainer(mlp(), loss_fn, opt_level="O2").step(*vector_batch(0))
    expected = Oracle(mlp()).step(vector_batch(0))
    assert (result.loss, result.grad_norm) == pytest.approx(expected, rel=0.01)
    assert not result.skipped

"""Layer sequences in one process, against plain PyTorch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hvtrain
from hvtrain.devices.checker import checking
from hvtrain.pipeline.schedule import SCHEDULES
from tests.toys import (
    WIDTH,
    LanguageModel,
    Oracle,
    Unmodified,
    assert_close,
    assert_identical,
    assert_trains_like_one_device,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    text_loss_sum,
    vector_batch,
)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_ten_updates_match_one_device(stages, schedule):
    pipeline = {"devices": ["cpu"] * stages, "schedule": schedule, "microbatches": 3}
    assert_trains_like_one_device(LanguageModel(), text_loss, pipeline, grad_norm=1.0)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    workers=st.integers(1, 4),
    microbatches=st.integers(1, 9),
    schedule=st.sampled_from(list(SCHEDULES)),
    recompute=st.sampled_from([False, True, [0]]),
    tied=st.booleans(),
    unmodified=st.booleans(),
    loss_fn=st.sampled_from([text_loss, text_loss_sum]),
)
def test_any_combination_matches_one_device(
    workers, microbatches, schedule, recompute, tied, unmodified, loss_fn
):
    kind = Unmodified if unmodified and schedule in ("gpipe", "1f1b") else LanguageModel
    model = kind(blocks=6 if schedule == "interleaved" else 3, tied=tied)
    pipeline = {"microbatches": microbatches, "schedule": schedule, "recompute": recompute}
    assert_trains_like_one_device(model, loss_fn, pipeline | {"devices": ["cpu"] * workers}, 2)


def train_with_dropout(kind, schedule, recompute, seed=0, **options):
    model = kind(dropout=0.5)
    prefix = "inner." if kind is Unmodified else ""
    pipeline = {
        "devices": ["cpu"] * (4 // SCHEDULES[schedule].stages_per_worker),
        "split": [f"{prefix}blocks.{index}" for index in (1, 2, 3)],
        "microbatches": 3,
        "schedule": schedule,
        "recompute": recompute,
    }
    trainer = make_trainer(model, text_loss, pipeline, seed=seed, **options)
    for step in range(2):
        trainer.step(*text_batch(step))
    return {name.removeprefix(prefix): v for name, v in trainer.pipe.state_dict().items()}


@pytest.mark.parametrize("opt_level", ["O0", "bf16"])
def test_dropout_is_the_same_under_every_schedule_and_under_recomputation(opt_level):
    expected = train_with_dropout(LanguageModel, "gpipe", False, opt_level=opt_level)
    for schedule in SCHEDULES:
        for recompute in (False, True):
            found = train_with_dropout(LanguageModel, schedule, recompute, opt_level=opt_level)
            assert_identical(found, expected)
    plain = train_with_dropout(Unmodified, "gpipe", False, opt_level=opt_level)
    assert_identical(train_with_dropout(Unmodified, "1f1b", True, opt_level=opt_level), plain)
    assert_close(plain, expected, tolerance=1e-6 if opt_level == "O0" else 1e-3)
    reseeded = train_with_dropout(LanguageModel, "gpipe", False, seed=1, opt_level=opt_level)
    assert not torch.equal(reseeded["head.decoder.bias"], expected["head.decoder.bias"])


def test_a_step_leaves_the_callers_randomness_alone():
    trainer = make_trainer(Unmodified(dropout=0.5), text_loss)
    before = torch.get_rng_state()
    trainer.step(*text_batch(0))
    assert torch.equal(torch.get_rng_state(), before)


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapped])
def test_recomputation_updates_statistics_once_and_sees_them_as_they_were(wrap):
    def run(recompute):
        torch.manual_seed(0)
        normed = nn.utils.parametrizations.spectral_norm
        blocks = [
            nn.Sequential(normed(nn.Linear(WIDTH, WIDTH)), nn.BatchNorm1d(WIDTH)) for _ in range(2)
        ]
        calls = []
        blocks[0][0].register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
        pipeline = {"microbatches": 3, "recompute": recompute, "schedule": "gpipe"}
        trainer = make_trainer(wrap(nn.Sequential(*blocks)), pipeline=pipeline)
        trainer.step(*vector_batch(0, 12))
        assert (blocks[0][1].num_batches_tracked, sum(calls)) == (3, 6 if recompute else 3)
        return trainer.pipe.state_dict()

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("recompute", [False, True])
def test_stages_may_edit_their_inputs_in_place(recompute):
    edit = lambda: nn.LeakyReLU(0.5, inplace=True)  # noqa: E731
    model = nn.Sequential(edit(), nn.Linear(WIDTH, WIDTH), edit(), nn.Linear(WIDTH, WIDTH))
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline={"split": ["2"], "recompute": recompute})
    inputs, target = vector_batch(0)
    trainer.step(inputs, target)
    assert torch.equal(inputs, vector_batch(0)[0])
    oracle.step((inputs.clone(), target))
    oracle.assert_same_gradients(trainer.pipe)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_frozen_stages_send_no_gradient_and_can_be_thawed(schedule):
    model = mlp()
    model[:3].requires_grad_(False)
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline={"schedule": schedule, "devices": ["cpu"] * 4})
    for step in range(2):
        trainer.step(*vector_batch(step))
        oracle.step(vector_batch(step))
        oracle.assert_same_gradients(trainer.pipe)
        model.requires_grad_(True)
        oracle.model.requires_grad_(True)


class Awkward(nn.Module):
    """Uses one weight twice, edits a gradient with a hook, and holds attention."""

    def __init__(self):
        super().__init__()
        self.twice, self.once = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, x):
        hooked = self.once(self.twice(self.twice(x).tanh()))
        hooked.register_hook(lambda gradient: None if gradient is None else gradient * 3)
        tokens = torch.stack([hooked, x], dim=1)
        return self.attention(tokens, tokens, tokens)[0].sum(1)


def test_the_split_backward_pass_handles_shared_weights_and_hooks():
    model = nn.Sequential(Awkward(), Awkward(), Awkward())
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline={"schedule": "zero-bubble", "devices": ["cpu"] * 3})
    trainer.step(*vector_batch(0))
    oracle.step(vector_batch(0))
    oracle.assert_same_gradients(trainer.pipe)


def test_a_module_with_statistics_may_serve_two_stages():
    shared = nn.BatchNorm1d(WIDTH)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), shared, nn.Linear(WIDTH, WIDTH), shared)
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline={"split": ["2"], "microbatches": 1})
    for step in range(2):
        trainer.step(*vector_batch(step))
        oracle.step(vector_batch(step))
    oracle.assert_same_weights(trainer.pipe)


@pytest.mark.parametrize("kind", [LanguageModel, Unmodified])
def test_every_operand_is_on_its_stages_device_and_each_device_is_read_once(kind, caplog):
    trainer = make_trainer(kind(tied=True), text_loss_sum, {"devices": ["cpu"] * 3}, opt_level="O2")
    trainer.step(*text_batch(0))
    batch = text_batch(1)
    trainer._stepper.scaling.scalers[0].scale = 8.0
    with checking(strict=True):
        trainer.step(*batch)  # with a proof, which reads as often as it likes
    assert "could not prove" not in caplog.text
    with checking(strict=True) as checker:
        assert not trainer.step(*batch).skipped
    assert sorted(checker.host_reads) == ["cpu:0", "cpu:1", "cpu:2"]


@pytest.mark.parametrize("kind", [LanguageModel, Unmodified])
def test_calling_the_pipeline_gives_the_models_output(kind):
    model, (inputs, _) = kind(tied=True), text_batch(0)
    expected = model(**inputs)
    output = hvtrain.Pipeline(model, devices=["cpu"] * 3, microbatches=4)(inputs)
    assert_close(output, expected)
    assert not output.requires_grad

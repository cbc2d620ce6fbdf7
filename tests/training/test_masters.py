"""Weights stored in half precision learn as float32 ones do, and buffers keep their bits."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import hvtrain
from hvtrain import amp
from tests.pool import Ranks, on_pool
from tests.toys import (
    WIDTH,
    LanguageModel,
    assert_close,
    assert_identical,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    vector_batch,
)

RATE = 1e-5  # far below half the spacing of bfloat16 at the size of these weights
WHOLE = {"devices": ["cpu"], "microbatches": 1}


def adam(parameters):
    return torch.optim.Adam(parameters, RATE)


def wide_mse(output, target):
    return mse_loss(output.float(), target)


def half_batch(seed, dtype=torch.bfloat16):
    inputs, target = vector_batch(seed)
    return inputs.to(dtype), target


def updates(after, before):
    return torch.cat([(after[name].float() - before[name].float()).flatten() for name in before])


def float32_updates(model, batches, loss_fn=mse_loss):
    plain = copy.deepcopy(model).float()
    optimizer = adam(plain.parameters())
    for step in batches:
        optimizer.zero_grad()
        for inputs, target in step:
            output = plain(**inputs) if isinstance(inputs, dict) else plain(inputs.float())
            (loss_fn(output, target) / len(step)).backward()
        optimizer.step()
    return updates(plain.state_dict(), model.state_dict())


def assert_near(found, expected):
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "bf16"])
def test_small_updates_add_up(level, dtype):
    model = mlp(2).to(dtype)
    before = copy.deepcopy(model.state_dict())
    expected = float32_updates(model, [[half_batch(0, dtype)]] * 4)
    scale = {"loss_scale": 256} if level in ("O1", "O2") else {}
    trainer = make_trainer(model, wide_mse, optimizer=adam, opt_level=level, **scale)
    trainer.fit([half_batch(0, dtype)], steps=4)
    assert_near(updates(trainer.pipe.state_dict(), before), expected)


@pytest.mark.parametrize("size", [1e-7, 1e3])
def test_a_float16_model_loses_no_gradient_and_no_step(size):
    model = mlp(2).half()
    plain = copy.deepcopy(model).float()
    inputs, target = half_batch(0, torch.float16)
    (size * mse_loss(plain(inputs.float()), target)).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), torch.inf).item()
    trainer = make_trainer(model, lambda *pair: size * wide_mse(*pair))
    result = trainer.step(inputs, target)
    assert not result.skipped
    assert result.grad_norm == pytest.approx(norm, rel=0.01)


def test_O3_has_no_masters():
    model = mlp(2).bfloat16()
    trainer = make_trainer(model, opt_level="O3")
    assert set(trainer.optimizer.param_groups[0]["params"]) == set(model.parameters())


@on_pool(Ranks("torchrun", 4, stages=2))
@pytest.mark.parametrize(("level", "sharded"), [("O0", False), ("bf16", True)])
def test_tied_weights_learn_on_several_ranks(job, level, sharded):
    model = LanguageModel(blocks=1, tied=True).bfloat16()
    before = copy.deepcopy(model.state_dict())
    batches = [text_batch(replica) for replica in range(job.replicas)]
    expected = float32_updates(model, [batches] * 3, text_loss)
    options = {"opt_level": level, "shard_optimizer": sharded}
    trainer = make_trainer(model, text_loss, optimizer=adam, **options)
    trainer.fit([batches[job.replica]], steps=3)
    found = updates(trainer.pipe.state_dict(), before)
    assert (found - expected).norm() < 0.25 * expected.norm()  # Adam magnifies the tiniest errors


@on_pool(Ranks("torchrun", 2))
@pytest.mark.parametrize("sharded", [False, True])
def test_a_frozen_weight_gets_its_master_when_thawed_and_resumes_with_it(job, tmp_path, sharded):
    def make():
        model = mlp(2).bfloat16()
        model[0].requires_grad_(False)
        return make_trainer(model, wide_mse, optimizer=adam, shard_optimizer=sharded)

    unbroken, batch = make(), half_batch(job.replica)
    unbroken.step(*batch)
    stored = unbroken.pipe.state_dict()["0.0.weight"]
    assert stored.dtype == torch.bfloat16
    unbroken.pipe.model.requires_grad_(True)
    unbroken.step(*batch)
    moved = unbroken.pipe.state_dict()["0.0.weight"] - stored
    assert_close(moved.abs() / RATE, torch.ones(WIDTH, WIDTH), "Adam's first step", 0.01)
    unbroken.save(tmp_path / "saved")
    resumed = make()
    resumed.load(tmp_path / "saved")
    for trainer in (unbroken, resumed):
        trainer.step(*batch)
    assert_identical(resumed.pipe.state_dict(), unbroken.pipe.state_dict())


def test_a_checkpoint_without_masters_resumes_with_them(tmp_path):
    def adagrad(parameters):
        return torch.optim.Adagrad(parameters, initial_accumulator_value=0.1)

    old = make_trainer(mlp(2).half(), optimizer=adagrad, opt_level="O3")
    old.step(*vector_batch(0))
    old.save(tmp_path / "saved")
    new = make_trainer(mlp(2).half(), wide_mse, optimizer=adagrad)
    new.load(tmp_path / "saved")
    assert_identical(new.pipe.state_dict(), old.pipe.state_dict())
    for trainer in (old, new):
        trainer.step(*half_batch(1, torch.float16))
    assert_close(new.pipe.state_dict(), old.pipe.state_dict(), tolerance=1e-3)
    assert {state["sum"].dtype for state in new.optimizer.state.values()} == {torch.float32}


@on_pool(Ranks("torchrun", 2))
@pytest.mark.parametrize("sharded", [False, True])
def test_an_edit_of_the_model_is_kept(job, sharded):
    model = mlp(2).bfloat16()
    trainer = make_trainer(model, wide_mse, optimizer=adam, shard_optimizer=sharded)
    for value in (2.0, 3.0):  # before the first step, and after it
        expected = trainer.pipe.state_dict()["1.0.weight"]
        expected[0, 0] = model[1][0].weight.data[0, 0] = value
        assert torch.equal(trainer.pipe.state_dict()["1.0.weight"], expected)
        trainer.step(*half_batch(job.replica))
        assert_close(trainer.pipe.state_dict()["1.0.weight"], expected, tolerance=2 * RATE)


def test_a_later_trainer_goes_on_with_the_same_masters():
    unbroken, first = (make_trainer(mlp(2).bfloat16(), wide_mse, optimizer=adam) for _ in range(2))
    unbroken.fit([half_batch(0)], steps=2)
    first.step(*half_batch(0))
    hvtrain.Trainer(first.pipe, None)
    hvtrain.Trainer(first.pipe, first.optimizer, wide_mse).step(*half_batch(0))
    assert_identical(first.pipe.state_dict(), unbroken.pipe.state_dict())


@pytest.mark.parametrize("lora", [False, True])
def test_an_export_holds_what_was_learnt(tmp_path, lora):
    import peft
    import transformers

    from tests import zoo

    kind, given, tuned = transformers.AutoModelForCausalLM, tmp_path / "given", tmp_path / "tuned"
    zoo.llama().bfloat16().save_pretrained(given)

    def with_lora(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=2), autocast_adapter_dtype=False)

    pipe = hvtrain.Pipeline.from_pretrained(kind, given, prepare=with_lora if lora else None)
    trainer = hvtrain.Trainer(pipe, adam(pipe.parameters()), opt_level="bf16")
    trainer.fit([zoo.tokens(0)], steps=2)
    pipe.save_pretrained(tuned)
    masters = [p for p in trainer.optimizer.param_groups[0]["params"] if p.dtype == torch.float32]
    assert len(masters) == sum(parameter.requires_grad for parameter in pipe.parameters())
    if lora:
        loaded = peft.PeftModel.from_pretrained(kind.from_pretrained(given).float(), tuned)
    else:
        loaded = kind.from_pretrained(tuned)
        assert json.loads((tuned / "config.json").read_text())["dtype"] == "float32"
    assert_identical(loaded.state_dict(), pipe.state_dict())


@pytest.mark.parametrize("scales", [True, False])
def test_amp_keeps_masters_for_a_half_model(scales):
    model = mlp(2).bfloat16()
    before = copy.deepcopy(model.state_dict())
    inputs, target = half_batch(0)
    expected = float32_updates(model, [[(inputs, target)]] * 4)
    model, optimizer = amp.initialize(model, adam(model.parameters()), opt_level="bf16")
    for _ in range(4):
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), target)
        if scales:
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        else:
            loss.backward()
        optimizer.step()
    assert_near(updates(model.state_dict(), before), expected)


def test_a_trainer_refuses_amp_before_and_after_it_is_made():
    trainer = make_trainer(mlp(2))
    amp.initialize(trainer.pipe.model, trainer.optimizer, opt_level="bf16")
    with pytest.raises(hvtrain.InputError, match="give the Trainer the opt_level"):
        trainer.step(*vector_batch(0))
    with pytest.raises(hvtrain.InputError, match="give the Trainer the opt_level"):
        hvtrain.Trainer(trainer.pipe, trainer.optimizer, mse_loss)


class Positional(nn.Module):
    """Its buffers meet half-precision tensors in a sum, a product, a norm and attention."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("frequencies", 10_000 ** -(torch.arange(WIDTH) / WIDTH))
        self.register_buffer("basis", torch.randn(WIDTH, WIDTH) / 3)
        self.norm = nn.LayerNorm(WIDTH)
        self.first = nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))
        self.last = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        positions = 8192 - torch.arange(len(x), dtype=self.frequencies.dtype)
        cosine = torch.outer(positions, self.frequencies).cos()
        keys = self.norm(self.first(x) + cosine)
        mixed = nn.functional.scaled_dot_product_attention(keys * cosine, keys, x @ self.basis)
        return self.last(mixed) + cosine


@pytest.mark.parametrize("level", ["O2", "O3"])
@pytest.mark.parametrize("through", ["Trainer", "amp"])
def test_buffers_keep_their_precision(level, through):
    plain, model = Positional(), Positional()
    inputs, target = vector_batch(0)
    expected = mse_loss(plain(inputs), target)
    expected.backward()
    if through == "amp":
        output = amp.initialize(model, opt_level=level, verbosity=0)(inputs)
        loss = mse_loss(output, target)
        loss.backward()
        loss = loss.item()
    else:
        trainer = make_trainer(model, pipeline=WHOLE, opt_level=level, loss_scale=1)
        loss = trainer.step(inputs, target).loss
    assert torch.equal(model.frequencies, plain.frequencies)
    assert_close(loss, expected.item(), "loss", 2e-3)
    for (name, found), own in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_close(found.grad.float(), own.grad, name, 2e-3)

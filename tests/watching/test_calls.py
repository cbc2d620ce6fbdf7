"""Losses that come from several calls: of one model, of its parts, or of two models."""

import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

import hvtrain
from tests.toys import WIDTH, assert_identical, mlp, sgd, vector_batch
from tests.watching.loops import (
    MARK,
    Apply,
    assert_report,
    fault_in,
    log_of_negative,
    root_of_zero,
    train,
    trapped,
)

TRAPS = [(log_of_negative, "forward"), (root_of_zero, "backward")]
COMPARISONS = {
    "difference": lambda a, b: functional.softplus(a - b).mean(),
    "target": functional.mse_loss,
    "detached target": lambda a, b: functional.mse_loss(a, b.detach()),
}


def compare_two(model, optimizer, compare, call, value):
    pair = vector_batch(0)
    pair[call][0, 0] = value
    compare(model(pair[0]), model(pair[1])).backward()
    optimizer.step()


@pytest.mark.parametrize("call", [0, 1])
@pytest.mark.parametrize("name", COMPARISONS)
def test_of_two_calls_the_one_that_got_or_made_the_nan_is_named(name, call):
    where = {"compare": COMPARISONS[name], "call": call}
    report = fault_in(mlp(), compare_two, value=torch.nan, **where)
    assert_report(report, "bad-input", microbatch=call)
    assert report["evidence"]["input"] == "inputs[0]"
    report = fault_in(trapped(log_of_negative), compare_two, value=MARK, **where)
    assert_report(report, "nonfinite-forward", microbatch=call, module="2.2")


@pytest.mark.parametrize(("trap", "phase"), TRAPS)
def test_a_call_that_feeds_another_is_named(trap, phase):
    report = fault_in(trapped(trap), lambda m, o: train(lambda x: m(m(x)), o, marked=(2, 0)))
    assert_report(report, f"nonfinite-{phase}", step=2, microbatch=0, module="2.2")


def adversarial_step(maker, critic, critic_first, watch_maker=True):
    making, judging = sgd(maker.parameters()), sgd(critic.parameters())
    noise, real = vector_batch(0)
    with (
        pytest.raises(hvtrain.TrainingFault) as caught,
        hvtrain.watch(maker, making) if watch_maker else nullcontext(),
        hvtrain.watch(critic, judging),
    ):
        fake = maker(noise)
        if critic_first:
            (critic(fake.detach()) - critic(real)).mean().backward()
            judging.step()
        critic(fake).mean().backward()
        making.step()
    return caught.value.report


@pytest.mark.parametrize("critic_first", [True, False])
@pytest.mark.parametrize(("trap", "phase"), TRAPS)
def test_a_nan_born_in_the_generator_is_laid_on_it(trap, phase, critic_first):
    report = adversarial_step(mlp(2).append(Apply(trap)), mlp(), critic_first)
    assert_report(report, f"nonfinite-{phase}", module="2")
    assert ("another watch block" in report["message"]) == (critic_first and phase == "forward")


@pytest.mark.parametrize(("trap", "phase"), TRAPS)
def test_a_nan_born_in_the_critic_is_not_laid_on_the_generators_loss(trap, phase):
    report = adversarial_step(mlp(2), mlp().append(Apply(trap)), critic_first=False)
    assert_report(report, f"nonfinite-{phase}", module="4")
    assert "another watch block" in report["message"]


def test_a_nan_from_an_unwatched_generator_is_laid_on_the_call_that_got_it():
    maker = mlp(2).append(Apply(log_of_negative))
    report = adversarial_step(maker, mlp(), critic_first=True, watch_maker=False)
    assert_report(report, "bad-input", microbatch=0)
    assert "another model" in report["advice"]


class InParts(nn.Module):
    """It has no `forward`."""

    def __init__(self, encoder, between=torch.relu):
        super().__init__()
        self.encoder, self.between = encoder, between
        self.heads = nn.ModuleList([nn.Dropout(), nn.Linear(WIDTH, WIDTH)])

    def predict(self, x):
        return self.heads[1](self.heads[0](self.between(self.encoder(x))))


def train_in_parts(model, optimizer, **options):
    train(model.predict, optimizer, count=2, **options)


def test_a_loop_that_calls_parts_keeps_its_bits_and_its_copies_are_free_of_watch():
    ends = []
    for watched in (False, True):
        model = InParts(mlp())
        optimizer = sgd(model.parameters())
        with hvtrain.watch(model, optimizer) if watched else nullcontext():
            train_in_parts(model, optimizer)
            assert b"hvtrain" not in pickle.dumps(model)
            assert not model.encoder[0]._forward_hooks
        ends.append(model.state_dict())
    assert_identical(*ends)


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize(("trap", "phase"), TRAPS)
def test_a_nan_born_in_a_part_is_named(trap, phase, step):
    report = fault_in(InParts(trapped(trap)), train_in_parts, marked=(step, 1))
    assert_report(report, f"nonfinite-{phase}", step=step, microbatch=1, module="encoder.2.2")


def test_a_nan_born_in_a_frozen_part_or_in_one_without_weights_is_named():
    model = InParts(trapped(log_of_negative).requires_grad_(False))
    report = fault_in(model, train_in_parts, marked=(2, 0))
    assert_report(report, "nonfinite-forward", module="encoder.2.2")
    report = fault_in(InParts(mlp(), Apply(root_of_zero)), train_in_parts)
    assert_report(report, "nonfinite-backward", module="between")


def test_a_nan_born_between_parts_is_laid_on_the_code_between_them():
    report = fault_in(InParts(mlp(), log_of_negative), train_in_parts)
    assert_report(report, "bad-input", module="heads.0")
    assert "computed by the code before this call" in report["message"]
    report = fault_in(InParts(mlp(), root_of_zero), train_in_parts)
    assert_report(report, "nonfinite-backward", module=None)
    assert "the output of 'encoder'" in report["message"]


def test_a_nan_in_a_part_that_does_not_recur_is_not_laid_on_the_next_parts_input():
    poison = iter([torch.nan])
    model = InParts(mlp().append(Apply(lambda x: x * next(poison, 1.0))))
    assert_report(fault_in(model, train_in_parts), "unrepeatable-result", step=1)


@pytest.mark.parametrize("broken", [False, True])
def test_under_a_loss_scale_a_parts_overflow_is_told_from_its_nan(broken):
    model = InParts(mlp().append(Apply(root_of_zero if broken else torch.clone)))
    optimizer, scaler = sgd(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**28)
    with (
        pytest.raises(hvtrain.TrainingFault, match=r"encoder\.4. made")
        if broken
        else nullcontext(),
        hvtrain.watch(model, optimizer),
    ):
        for step in range(15):
            inputs, target = vector_batch(step)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = functional.mse_loss(model.predict(inputs), target)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert 2**12 < scaler.get_scale() < 2**24


def test_parts_under_the_compiler_and_vmap_keep_their_bits():
    ends = []
    for watched in (False, True):
        model = InParts(mlp())
        optimizer = sgd(model.parameters())
        compiled = torch.compile(model.predict, backend="eager", fullgraph=True)
        with hvtrain.watch(model, optimizer) if watched else nullcontext():
            train(lambda x, f=compiled, g=model.encoder: f(x) + torch.vmap(g)(x), optimizer)
        ends.append(model.state_dict())
    assert_identical(*ends)

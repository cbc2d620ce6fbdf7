"""Healthy models that look faulty get no blame, and what is skipped or repeated leaves no mark."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import hvtrain
from hvtrain import amp
from tests.faults import assert_fault, fault_of, unchecked
from tests.toys import WIDTH, assert_identical, make_trainer, mlp, sgd, vector_batch
from tests.training.test_findings import UNTIMED, adamw, batches, either, with_trainer, with_watch

WHOLE = {"devices": ["cpu"], "microbatches": 1, "prove": False}


@pytest.fixture(autouse=True)
def as_users_run():
    with unchecked():
        yield


def run(train, model, loader, **options):
    if train is with_trainer:
        options["pipeline"] = WHOLE
    return train(model, loader, **options)


class Averaged(nn.Module):
    """Its statistics are edited by an operation that returns nothing."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        torch._foreach_add_([self.centre], [x.detach().mean(0) - self.centre.clone()], alpha=0.1)
        return x - self.centre.clone()


@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm1d(WIDTH), Averaged])
@pytest.mark.parametrize("factor", [torch.inf, torch.nan])
def test_a_value_that_spoils_statistics_is_placed_and_skipped(norm, factor):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), norm(), nn.Linear(WIDTH, WIDTH))
    pipeline = {"split": ["1"], "microbatches": 2, "prove": False}
    trainer = make_trainer(model, pipeline=pipeline, on_fault="skip")
    trainer.step(*vector_batch(0))
    before = trainer.pipe.state_dict()
    model[0].register_forward_hook(lambda _, __, output: output * factor)
    assert trainer.step(*vector_batch(1)).skipped
    assert_fault(trainer.findings[0], "nonfinite-forward", module="0", microbatch=0)
    assert_identical(trainer.pipe.state_dict(), before)


def test_a_batch_that_overflows_only_the_statistics_is_skipped():
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))
    trainer = make_trainer(model, pipeline=WHOLE, on_fault="skip")
    before = trainer.pipe.state_dict()
    inputs, target = vector_batch(0)
    assert trainer.step(inputs * 1e25, target).skipped
    assert_fault(trainer.findings[0], "nonfinite-update", module="0.running_var")
    assert_identical(trainer.pipe.state_dict(), before)


class Noisy(nn.Module):
    """Its thirtieth draw is `extreme`."""

    def __init__(self, draw, extreme):
        super().__init__()
        self.body, self.draw, self.extreme = mlp(1), draw, extreme
        self.is_extreme = (number == 30 for number in itertools.count(1))

    def forward(self, x):
        level = 1 + self.draw()
        return self.body(x) * (self.extreme if next(self.is_extreme) else level)


def from_torch():
    generator = torch.Generator().manual_seed(0)
    return lambda: torch.rand((), generator=generator)


def from_numpy():
    generator = np.random.default_rng(0)
    return lambda: generator.random()


def out_of_reach():
    """As a library's own stream is."""
    return map(random.Random.random, itertools.repeat(random.Random(0))).__next__


@either
@pytest.mark.parametrize("source", [from_torch, from_numpy, out_of_reach])
def test_a_models_own_noise_is_not_blamed_on_the_card(train, source):
    steps = 30 if source is out_of_reach else 33  # such a stream cannot be put back
    model, plain = Noisy(source(), 100), Noisy(source(), 100)
    findings = run(train, model, batches(steps))
    assert [(found["kind"], found["step"]) for found in findings] == [("spike", 30)]
    optimizer = sgd(plain.parameters())
    for inputs, target in batches(steps):
        optimizer.zero_grad()
        mse_loss(plain(inputs), target).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@either
def test_nor_is_a_nan_that_it_has_drawn(train):
    report = fault_of(run, train, Noisy(from_torch(), torch.nan), batches(30))
    assert_fault(report, "nonfinite-forward", step=30)
    assert "random numbers of its own" in report["message"]


@pytest.mark.parametrize("library", [random, np.random])
def test_watch_replays_with_the_randomness_of_python_and_numpy(library):
    library.seed(0)
    third = [library.random() for _ in range(3)][-1]
    library.seed(0)
    model = mlp(2)
    model[0].register_forward_hook(lambda _, __, output: output / (library.random() - third))
    report = fault_of(with_watch, model, batches(3))
    assert report["step"] == 3
    assert report["evidence"]["origin"]["operation"] == "div"


class Critic(nn.Module):
    """A constant cancels out of its result, so its last bias has no gradient."""

    def __init__(self, prepare):
        super().__init__()
        self.first, self.score = nn.Linear(WIDTH, WIDTH), prepare(nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return self.score(self.first(x).tanh()) - self.score(x + 1)


def with_a_frozen_weight(layer):
    layer.weight.requires_grad_(False)
    return layer


class Mixture(nn.Module):
    """It runs every expert, and gives the last one's output the weight `share`."""

    def __init__(self, share):
        super().__init__()
        self.experts = nn.ModuleList(mlp(2, seed) for seed in range(3))
        self.shares = [0.5, 0.5, share]

    def forward(self, x):
        return sum(e(x) * share for e, share in zip(self.experts, self.shares, strict=True))


HEALTHY = {
    "spectral norm": lambda: Critic(nn.utils.parametrizations.spectral_norm),
    "frozen weight": lambda: Critic(with_a_frozen_weight),
    "masked expert": lambda: Mixture(0),
    "unlikely expert": lambda: Mixture(1e-12),
}


@either
@pytest.mark.parametrize("build", HEALTHY.values(), ids=HEALTHY)
def test_a_parameter_that_needs_no_gradient_is_not_stalled(train, build):
    assert run(train, build(), batches(85), optimizer=adamw) == []


class DeadLayer(Mixture):
    def forward(self, x):
        for layer, share in zip(self.experts, self.shares, strict=True):
            x = x + layer(x) * share
        return x


@either
def test_a_dead_layer_in_a_list_still_is(train):
    [finding] = run(train, DeadLayer(0), batches(85), optimizer=adamw)
    assert_fault(finding, "parameter-stalled", module="experts.2.0.0.weight")
    assert len(finding["evidence"]["parameters"]) == 4


def clip(model, limit=1.0):
    nn.utils.clip_grad_norm_(model.parameters(), limit)


def divide(model):
    for parameter in model.parameters():
        parameter.grad /= 64


# What a loop does between `backward` and `scaler.step`, and whether that is wrong.
LOOPS = {
    "clip": (lambda model, unscale: clip(model), True),
    "clip, unscale": (lambda model, unscale: (clip(model), unscale()), True),
    "by value": (lambda model, unscale: nn.utils.clip_grad_value_(model.parameters(), 1), True),
    "unscale, clip": (lambda model, unscale: (unscale(), clip(model, 1e-4)), False),
    "clip to a scaled limit": (lambda model, unscale: clip(model, 0.05 * 2**16), False),
    "divide": (lambda model, unscale: divide(model), False),
}


@pytest.mark.parametrize(("between", "is_wrong"), LOOPS.values(), ids=LOOPS)
def test_clipping_before_unscaling_is_named(between, is_wrong):
    model, scaler = mlp(2), torch.amp.GradScaler("cpu")
    optimizer = adamw(model.parameters())
    with hvtrain.watch(model, optimizer, on_finding=UNTIMED) as watched:
        for inputs, target in batches(8):
            optimizer.zero_grad()
            scaler.scale(mse_loss(model(inputs), target)).backward()
            between(model, lambda: scaler.unscale_(optimizer))
            scaler.step(optimizer)
            scaler.update()
    assert [found["kind"] for found in watched.findings] == ["clipped-while-scaled"] * is_wrong
    assert all("scaler.unscale_" in found["advice"] for found in watched.findings)


@pytest.mark.parametrize("is_inside", [True, False])
def test_so_is_clipping_inside_scale_loss(is_inside):
    model = mlp(2)
    optimizer = adamw(model.parameters())
    amp.initialize(model, optimizer, opt_level="O0", loss_scale=128)
    with hvtrain.watch(model, optimizer, on_finding=UNTIMED) as watched:
        for inputs, target in batches(8):
            optimizer.zero_grad()
            with amp.scale_loss(mse_loss(model(inputs), target), optimizer) as scaled:
                scaled.backward()
                if is_inside:
                    clip(model)
            clip(model)
            optimizer.step()
    assert [found["kind"] for found in watched.findings] == ["clipped-while-scaled"] * is_inside

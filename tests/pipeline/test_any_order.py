"""A forward pass whose calls come in another order on each stage, as in a loop over a set."""

import importlib
import random

import pytest
import torch
from torch import nn

import hvtrain
from tests.pool import Ranks, on_pool
from tests.toys import WIDTH, Oracle, assert_close, make_trainer, vector_batch

KINDS = ("local", "global", "sparse")
SHUFFLER = random.Random()


def kinds():
    """Like a set's, but it changes with each call, so that one process can stand for many."""
    return SHUFFLER.sample(KINDS, len(KINDS))


class Scale(nn.Module):
    def forward(self, x, kind):
        return x * len(kind) / 5 + ord(kind[0]) / 100


class Model(nn.Module):
    """`prepare` makes a table for each kind, and the layers of all stages use them."""

    def __init__(self, prepare):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleDict({kind: nn.Linear(WIDTH, WIDTH) for kind in KINDS})
        self.scale = Scale()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.constants = {kind: torch.randn(WIDTH) for kind in KINDS}
        self.prepare = prepare

    def forward(self, x):
        tables = self.prepare(self, x)
        for layer, kind in zip(self.layers, KINDS, strict=True):
            x = layer(x).tanh() * tables[kind]
            # This loop lies within each stage in turn.
            x = x + sum((x / ord(other[0])).sin() for other in kinds())
        return x


def by_module(model, x):
    return {kind: model.branches[kind](x) for kind in kinds()}


def by_argument(model, x):
    return {kind: model.scale(x, kind) for kind in kinds()}


def by_constant(model, x):
    return {kind: x * model.constants[kind] for kind in kinds()}


def by_list(model, x):
    return {kind: x * torch.tensor(model.constants[kind].tolist()) for kind in kinds()}


def by_closure_under_vmap(model, x):
    def table(shift):
        return torch.vmap(lambda row: row + shift)(x)

    return {kind: table(KINDS.index(kind)) for kind in kinds()}


def after_a_common_start(model, x):
    tables = {}
    for kind in kinds():
        table = torch.zeros(x.shape)
        view = table[:, :4]
        view.copy_(model.branches[kind](x.cos())[:, 4:])
        tables[kind] = table
    return tables


def through_one_scratch_tensor(model, x):
    scratch, tables = torch.empty(x.shape), {}
    for kind in kinds():
        scratch.copy_(model.scale(x, kind))
        tables[kind] = scratch * 2
    return tables


def with_noise_that_cancels(model, x):
    parts = {}
    for kind in kinds():
        noise = torch.randn(x.shape)
        parts[kind] = noise.neg(), noise + model.branches[kind](x)
    return {kind: negative + noisy for kind, (negative, noisy) in parts.items()}


def in_nested_loops(model, x):
    pairs = {(a, b): model.branches[a](model.scale(x, b)) for a in kinds() for b in kinds()}
    return {kind: pairs[kind, KINDS[0]] - pairs[KINDS[1], kind] for kind in KINDS}


def summed(model, x):
    return dict.fromkeys(KINDS, sum(0.5 * model.branches[kind](x) for kind in kinds()))


def summed_in_place(model, x):
    total = 0
    for kind in kinds():
        total += model.branches[kind](x)
    return dict.fromkeys(KINDS, total)


def stacked_and_averaged(model, x):
    return dict.fromkeys(KINDS, torch.stack([model.branches[k](x) for k in kinds()]).mean(dim=0))


def joined_and_averaged(model, x):
    joined = torch.cat([model.branches[kind](x) for kind in kinds()], dim=1)
    return dict.fromkeys(KINDS, joined.mean(1)[:, None])


LOOPS = [
    by_module,
    by_argument,
    by_constant,
    by_list,
    by_closure_under_vmap,
    after_a_common_start,
    through_one_scratch_tensor,
    with_noise_that_cancels,
    in_nested_loops,
    summed,
    summed_in_place,
    stacked_and_averaged,
    joined_and_averaged,
]


def train(model, steps, **pipeline):
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline=pipeline)
    for step in range(steps):
        batch = vector_batch(step)
        assert_close(trainer.step(*batch).loss, oracle.step(batch)[0], "loss")
        oracle.assert_same_gradients(trainer.pipe)
    return trainer


@pytest.mark.parametrize("prepare", LOOPS)
def test_three_stages_that_each_loop_in_their_own_order(prepare):
    SHUFFLER.seed(0)
    split = ["layers.1", "layers.2"]
    train(Model(prepare), 2, devices=["cpu"] * 3, split=split, schedule="zero-bubble")


@on_pool(Ranks("mpi", 2, stages=2))
@pytest.mark.parametrize("prepare", [by_module, by_constant, summed_in_place])
def test_ranks_that_each_loop_in_their_own_order(job, prepare):
    SHUFFLER.seed(job.rank)
    train(Model(prepare), 2, split=["layers.1"])


def chained(model, x):
    for kind in kinds():
        x = model.branches[kind](x)
    return dict.fromkeys(KINDS, x)


def joined(model, x):
    return dict.fromkeys(KINDS, torch.cat([model.branches[k](x) for k in kinds()], 1)[:, :WIDTH])


@pytest.mark.parametrize("prepare", [chained, joined])
def test_a_result_that_depends_on_the_order_is_refused(prepare):
    SHUFFLER.seed(0)
    pipeline = {"split": ["layers.1"], "schedule": "zero-bubble"}
    with pytest.raises(hvtrain.InputError, match=r"another path.*sorted"):
        make_trainer(Model(prepare), pipeline=pipeline).step(*vector_batch(0))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, gain, shift):
        self.lengths = {kind: len(kind) for kind in kinds()}
        return self.second(self.first(x)) * gain + shift


@on_pool(Ranks("mpi", 2, stages=2))
def test_inputs_and_attributes_whose_keys_are_in_another_order_on_each_rank(job):
    SHUFFLER.seed(job.rank)
    (x, target), (gain, shift) = vector_batch(0), vector_batch(1)
    named = [("gain", gain), ("shift", shift)]
    inputs = {"x": x} | dict(reversed(named) if job.rank else named)
    oracle = Oracle(model := TwoInputs())
    trainer = make_trainer(model)
    assert_close(trainer.step(inputs, target).loss, oracle.step((inputs, target))[0])
    oracle.assert_same_gradients(trainer.pipe)


class Tasks(nn.Module):
    """By parameters alone, the best cut would be between two of its heads."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.heads = nn.ModuleDict({kind: nn.Linear(WIDTH, WIDTH) for kind in KINDS})

    def forward(self, x):
        x = self.stem(x)
        return sum(self.heads[kind](x) for kind in kinds())


def test_the_balance_keeps_named_branches_in_one_stage():
    SHUFFLER.seed(0)
    assert train(Tasks(), 2, schedule="zero-bubble").pipe.split == ["heads.local"]


@on_pool(Ranks("mpi", 2, stages=2))
@pytest.mark.parametrize("name", ["gemma3", "modernbert"])
def test_rotary_tables_that_are_made_in_a_loop_over_a_set(job, name, monkeypatch):
    zoo = pytest.importorskip("tests.zoo")

    def opposite_orders(items):
        return sorted(set(items), reverse=job.rank == 1)

    source = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    monkeypatch.setattr(source, "set", opposite_orders, raising=False)
    build = getattr(zoo, name)
    zoo.assert_follows_a_plain_loop(build(), hvtrain.Pipeline(build()), zoo.tokens)

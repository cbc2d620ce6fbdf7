"""Break the cut on purpose. Each break must give a wrong result without the proof, and be caught
with it. The transfers are broken behind their fingerprints, so nothing else can notice."""

from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import hvtrain
from hvtrain.pipeline import cutting, outputs
from hvtrain.pipeline.channels.router import Router
from hvtrain.pipeline.layers import LayerStage
from hvtrain.pipeline.tied import TiedWeights
from hvtrain.pipeline.unmodified.log import Log
from hvtrain.training import losses
from hvtrain.training.divisors import Divisors
from tests.pool import Ranks, on_pool
from tests.proof.models import assert_trains_as_plain, random, split, trainer_of
from tests.toys import assert_close, assert_identical, mlp


class Model(nn.Module):
    """Two tensors cross the cut. Both stages use one buffer and one weight, and a number."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right, self.middle, self.last = (nn.Linear(8, 8) for _ in range(4))
        self.last.weight = self.left.weight
        self.register_buffer("table", random(8), persistent=False)

    def forward(self, x):
        left, right = self.left(x + self.table), self.right(x).cumsum(1)
        scale = self.right.bias.sum().item()
        return self.last(self.middle(left) * self.table * scale - right)


def loss_fn(logits, labels):
    return cross_entropy(logits.mT, labels)


X = random(8, 8, 8)
LABELS = random(8, 8, 8, seed=1).argmax(-1).masked_fill(torch.ones(8, 8).triu(1).bool(), -100)


def on_arrival(change):
    def mutate(monkeypatch):
        receive, history = Router.receive, []

        def broken(router, crossing):
            tensors, label = receive(router, crossing)
            if crossing.phase == "forward" and crossing.microbatch is not None:
                history[crossing.microbatch :] = [tensors]
                tensors = [tensor.detach().clone() for tensor in change(tensors, history)]
            return tensors, label

        monkeypatch.setattr(Router, "receive", broken)

    return mutate


def each(change):
    return on_arrival(lambda tensors, _: [change(t) if t.dim() == 3 else t for t in tensors])


def stale_copy(is_parameter):
    def mutate(monkeypatch):
        borrow = TiedWeights.borrow

        def broken(tied, tensor, stage):
            copy = borrow(tied, tensor, stage)
            if isinstance(tensor, nn.Parameter) == is_parameter:
                copy.data.copy_(0.99 * tensor.data)  # as it was some updates ago
            return copy

        monkeypatch.setattr(TiedWeights, "borrow", broken)

    return mutate


def another_number(monkeypatch):
    read = Log.read

    def broken(*arguments):
        result = read(*arguments)
        return 2 * result if type(result) is float else result

    monkeypatch.setattr(Log, "read", broken)


def layers(change):
    def mutate(monkeypatch):
        build = LayerStage.__init__

        def broken(stage, index, *rest):
            build(stage, index, *rest)
            stage._layers = change(stage._layers) if index else stage._layers

        monkeypatch.setattr(LayerStage, "__init__", broken)

    return mutate


def rows(change):
    def mutate(monkeypatch):
        take = cutting._rows
        monkeypatch.setattr(cutting, "_rows", lambda value, *rest: change(take, value, *rest))

    return mutate


def along_time(take, value, *rest):
    return take(value.transpose(0, 1), *rest).transpose(0, 1)


def shifted_labels(take, value, *rest):
    return take(value if value.is_floating_point() else value.roll(1, 0), *rest)


def first_rows(take, value, bounds, spans):
    return value[: len(take(value, bounds, spans))]


def weighted_by_examples(monkeypatch):
    monkeypatch.setattr(losses, "divisors_of", lambda _: Divisors(None, []))


CUT = {"split": ["middle"], "schedule": "zero-bubble", "microbatches": 4}
# The model, the break, and the module that the refusal must name.
BROKEN_MODELS = {
    "a dropped transfer": (Model, each(torch.zeros_like), "middle"),
    "swapped operands": (Model, on_arrival(lambda tensors, _: swapped(tensors)), "middle"),
    "the micro-batch before": (Model, on_arrival(lambda _, seen: seen[-2:][0]), "middle"),
    "a transposed transfer": (Model, each(lambda tensor: tensor.mT.contiguous()), "middle"),
    "a rounded transfer": (Model, each(lambda tensor: tensor.bfloat16().float()), "middle"),
    "examples out of order": (Model, each(lambda tensor: tensor.flip(0)), "middle"),
    "a stale buffer": (Model, stale_copy(is_parameter=False), "last"),
    "a stale tied weight": (Model, stale_copy(is_parameter=True), "last"),
    "another number from the log": (Model, another_number, "last"),
    "a layer left out": (mlp, layers(lambda own: own[1:]), "2.1"),
    "a layer run twice": (mlp, layers(lambda own: own[:1] + own), "2.1"),
}
BROKEN_BATCHES = {
    "cut along time": rows(along_time),
    "labels of other examples": rows(shifted_labels),
    "the first examples again": rows(first_rows),
    "a token mean weighted by examples": weighted_by_examples,
}


def swapped(tensors):
    return [*tensors[:-2], tensors[-1], tensors[-2]]


def options_for(build):
    return CUT if build is Model else {"microbatches": 4}


def assert_wrong_without_the_proof(build):
    with pytest.raises(AssertionError):
        pipeline = options_for(build) | {"prove": False}
        assert_trains_as_plain(build(), loss_fn, [(X, LABELS)], pipeline)


def assert_caught(name, monkeypatch):
    build, mutate, module = BROKEN_MODELS[name]
    mutate(monkeypatch)
    assert_wrong_without_the_proof(build)
    trainer = trainer_of(build(), loss_fn, options_for(build))
    message = f"does not compute what the whole one does.*differs is '{module}', on stage 1"
    for action in (
        trainer.step,
        lambda *pair: trainer.evaluate([pair]),
        lambda x, _: trainer.pipe(x),
    ):
        with pytest.raises(hvtrain.InputError, match=message):
            action(X, LABELS)
    assert_identical(trainer.pipe.state_dict(), build().state_dict())


@pytest.mark.parametrize("build", [Model, mlp])
def test_the_unbroken_cut_is_right(build):
    assert assert_trains_as_plain(build(), loss_fn, [(X, LABELS)], options_for(build)) == []


@pytest.mark.parametrize("name", BROKEN_MODELS)
def test_a_broken_model_is_refused_by_name(name, monkeypatch):
    assert_caught(name, monkeypatch)


@pytest.mark.parametrize("name", ["swapped operands", "another number from the log"])
@on_pool(Ranks("mpi", 2, stages=2))
def test_a_broken_model_is_refused_on_every_rank(job, name, monkeypatch):
    assert_caught(name, monkeypatch)


@pytest.mark.parametrize("name", BROKEN_BATCHES)
def test_a_broken_batch_is_put_right(name, monkeypatch):
    BROKEN_BATCHES[name](monkeypatch)
    assert_wrong_without_the_proof(Model)
    assert len(assert_trains_as_plain(Model(), loss_fn, [(X, LABELS)], {"split": ["middle"]})) == 1


def test_outputs_joined_out_of_order_are_put_right(monkeypatch):
    join = outputs._join
    monkeypatch.setattr(outputs, "_join", lambda parts, examples: join(parts[::-1], examples))
    assert not split(mlp(), prove=False)(X).allclose(mlp()(X))
    assert_close(split(mlp())(X), mlp()(X).detach())


def test_a_break_that_begins_later_is_caught_when_the_step_has_doubled(monkeypatch):
    trainer = trainer_of(Model(), loss_fn, CUT)
    trainer.fit([(X, LABELS)], steps=5)
    each(lambda tensor: tensor.flip(0))(monkeypatch)
    with suppress(hvtrain.InputError):
        trainer.fit([(X, LABELS)], steps=20)
    assert trainer.steps_done == 7

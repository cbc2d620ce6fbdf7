"""What a forward pass keeps beside its tensors, and results that must not depend on layout."""

import copy
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.pipeline.schedule import SCHEDULES
from tests.pool import Ranks, on_pool
from tests.toys import WIDTH, Oracle, assert_close, make_trainer, vector_batch

zoo = pytest.importorskip("tests.zoo")
transformers = pytest.importorskip("transformers")

TWO_RANKS = Ranks("mpi", 2, stages=2)
CLOCK = {"step": 0, "calls": 0}
POSITION = 0


def train(model, steps=3, **pipeline):
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline=pipeline)
    for step in range(steps):
        CLOCK["step"], batch = step, vector_batch(step)
        assert_close(trainer.step(*batch).loss, oracle.step(batch)[0], "loss")
        oracle.assert_same_gradients(trainer.pipe)


@on_pool(TWO_RANKS)
def test_a_selected_hidden_state_is_that_layers(job):
    def loss_fn(output, _):
        return sum(state.square().mean() for state in output.hidden_states if state is not None)

    oracle = Oracle(model := zoo.llama().model, loss_fn)
    trainer = make_trainer(model, loss_fn, {"split": ["layers.2"]})
    for selection in (3, 3, [1, 3], True, 2):
        inputs = {"input_ids": zoo.tokens(0)["input_ids"], "output_hidden_states": selection}
        found = trainer.step(inputs, torch.ones(6)).loss
        assert_close(found, oracle.step((inputs, torch.ones(6)))[0], f"loss of {selection}")
        oracle.assert_same_gradients(trainer.pipe)


class Stack(nn.Module):
    def __init__(self, layer=nn.Linear):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(layer(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


class Tapped(Stack):
    """Hooks keep the third layer's output, and a None for each of the others."""

    def forward(self, x):
        taps = []

        def tap(_module, _inputs, output):
            taps.append(output if len(taps) == 2 else None)

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(tap))
            return super().forward(x) + taps[2]


class Weighted(Stack):
    """Hooks share a counter, and scale each layer by its position."""

    def forward(self, x):
        position = 0

        def scale(_module, _inputs, output):
            nonlocal position
            position += 1
            return output * position

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(scale))
            return super().forward(x)


class Numbering(nn.Linear):
    def forward(self, x):
        global POSITION
        POSITION += 1
        return super().forward(x) * POSITION


class Numbered(Stack):
    def __init__(self):
        super().__init__(Numbering)

    def forward(self, x):
        global POSITION
        POSITION = 0
        return super().forward(x)


@on_pool(TWO_RANKS)
@pytest.mark.parametrize("kind", [Tapped, Weighted, Numbered])
def test_layers_that_are_counted_as_they_run(job, kind):
    train(kind(), split=["layers.2"])


@on_pool(TWO_RANKS)
def test_hooks_that_only_one_rank_has(job):
    model, largest = Stack(), []
    if job.rank == 0:
        for layer in model.layers:
            layer.register_forward_hook(lambda _, __, out: largest.append(out.max().item()))
    train(model, split=["layers.2"])
    assert bool(largest) == (job.rank == 0)


class StoresLate(nn.Linear):
    penalty = 0

    def forward(self, x):
        if CLOCK["step"] >= 2:
            self.penalty = self.weight.square().mean()
        return super().forward(x)


class AppendsLate(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.penalties = []

    def forward(self, x):
        if CLOCK["step"] >= 2:
            self.penalties.append(self.weight.square().mean())
        return super().forward(x)


class Penalised(Stack):
    def forward(self, x):
        x = super().forward(x)
        for layer in self.layers:
            x = x + vars(layer).pop("penalty", 0) + sum(getattr(layer, "penalties", []))
            getattr(layer, "penalties", []).clear()
        return x


@on_pool(TWO_RANKS)
def test_a_loss_that_is_stored_only_after_a_warm_up(job):
    train(Penalised(StoresLate), steps=4, split=["layers.2"])


@on_pool(TWO_RANKS)
def test_a_loss_that_is_appended_only_after_a_warm_up_is_refused(job):
    with pytest.raises(hvtrain.InputError, match=r"'layers\.0' has begun to keep a tensor"):
        train(Penalised(AppendsLate), split=["layers.2"])


class Disturbed(Stack):
    """It asks `source` for a factor before the cut, and again after it."""

    def __init__(self, source):
        super().__init__()
        self.source = source

    def forward(self, x):
        return super().forward(x * self.source()) * self.source()


def global_counter():
    def count():
        CLOCK["calls"] += 1
        return CLOCK["calls"]

    CLOCK["calls"] = 0
    return count


def torch_generator():
    generator = torch.Generator().manual_seed(0)
    return lambda: torch.rand(WIDTH, generator=generator)


def numpy_generator():
    generator = np.random.default_rng(0)
    return lambda: torch.from_numpy(generator.random(WIDTH, "f"))


@on_pool(TWO_RANKS)
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (global_counter, r"called mul\(tensor 0, \d+\) where that called mul\(tensor 0, \d+\)"),
        (torch_generator, r"rand draws from a torch\.Generator"),
        (numpy_generator, "called a constant"),
    ],
)
def test_state_that_comes_to_differ_between_stages_is_refused_before_an_update(
    job, source, message
):
    trainer = make_trainer(Disturbed(source()), pipeline={"split": ["layers.2"]})
    with pytest.raises(hvtrain.InputError, match=message):
        trainer.step(*vector_batch(0))
    assert_close(trainer.pipe.state_dict(), Stack().state_dict(), tolerance=0)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.first = kind(WIDTH, WIDTH, batch_first=True)
        self.second = kind(WIDTH, WIDTH // 2, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        sequence, _ = self.first(x[:, None].expand(-1, 3, -1))
        return self.second(sequence)[0][:, -1]


@on_pool(TWO_RANKS)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_on_each_rank(job, kind):
    train(Recurrent(kind), split=["second"])


@pytest.mark.parametrize(("stages", "schedule"), [(1, "1f1b"), (2, "1f1b"), (2, "zero-bubble")])
def test_packed_documents_do_not_see_each_other(stages, schedule):
    documents = zoo.tokens(0, rows=3)["input_ids"]
    packed = transformers.DataCollatorWithFlattening()(
        [{"input_ids": d.tolist()} for d in documents]
    )
    plain, pipe = zoo.llama(), hvtrain.Pipeline(zoo.llama(), ["cpu"] * stages, schedule=schedule)
    plain(documents, labels=documents).loss.backward()
    hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters(), 0.0)).step(dict(packed))
    for name, parameter in pipe.named_parameters():
        assert_close(parameter.grad, plain.get_parameter(name).grad, name)
    assert pipe.model.config.use_cache


class SpendsItsGradients(torch.autograd.Function):
    """Like a fused loss, it scales what it has stored in place, so it can run only once."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(
            weight.sum(0).expand_as(x).clone(), x.sum(0).expand_as(weight).clone()
        )
        return (x @ weight.T).sum()

    @staticmethod
    def backward(ctx, gradient):
        return tuple(stored.data.mul_(gradient) for stored in ctx.saved_tensors)


class Fused(Stack):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return SpendsItsGradients.apply(super().forward(x), self.head.weight) / len(x)


@pytest.mark.parametrize("schedule", ["zero-bubble", "zbv"])
def test_a_custom_functions_backward_runs_once(schedule):
    plain, inputs = Fused(), vector_batch(0)[0]
    split = ["layers.1", "layers.2", "layers.3"][-(2 * SCHEDULES[schedule].stages_per_worker - 1) :]
    pipe = hvtrain.Pipeline(copy.deepcopy(plain), ["cpu"] * 2, split, 4, schedule)
    hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters(), 0.0)).step(inputs)
    plain(inputs).backward()
    for name, parameter in pipe.named_parameters():
        assert_close(parameter.grad, plain.get_parameter(name).grad, name)

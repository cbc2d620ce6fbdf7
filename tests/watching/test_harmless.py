"""A healthy loop is the same with and without `watch`."""

import copy
import gc
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

import hvtrain
from tests.toys import (
    WIDTH,
    LanguageModel,
    assert_identical,
    mlp,
    sgd,
    text_batch,
    text_loss,
    vector_batch,
)
from tests.watching.loops import assert_report, fault_in, log_of_negative, train, trapped


def language_loop(watched):
    model = LanguageModel(tied=True, dropout=0.3)
    optimizer = torch.optim.AdamW(model.parameters())
    with hvtrain.watch(model, optimizer) if watched else nullcontext():
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for step in range(6):
            for part in range(2):
                inputs, target = text_batch(2 * step + part)
                with torch.autocast("cpu", torch.bfloat16, enabled=step % 2 == 1):
                    text_loss(model(**inputs), target).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            model.zero_grad()
            with torch.no_grad():
                model(**inputs)
    return model.state_dict() | {"random": torch.get_rng_state()}


def closure_loop(watched):
    model, (inputs, target) = mlp(), vector_batch(0)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = functional.mse_loss(model(inputs), target)
        loss.backward()
        return loss

    with hvtrain.watch(model, optimizer) if watched else nullcontext():
        optimizer.step(closure)
        optimizer.step(closure=closure)
    return model.state_dict()


def adversarial_loop(watched):
    """Two watched models, chained passes, sparse gradients and a gradient penalty."""
    critic = mlp(seed=1)
    maker = nn.Sequential(nn.Embedding(5, WIDTH, sparse=True), nn.Linear(WIDTH, WIDTH))
    making, judging = torch.optim.SGD(maker.parameters(), 0.1), sgd(critic.parameters())
    with (
        hvtrain.watch(maker, making) if watched else nullcontext(),
        hvtrain.watch(critic, judging) if watched else nullcontext(),
    ):
        for _ in range(3):
            fake = maker(torch.arange(4))
            judging.zero_grad()
            sample = fake.detach().requires_grad_()
            score = critic(critic(sample)).sum()
            (slope,) = torch.autograd.grad(score, sample, create_graph=True)
            (score + slope.square().sum()).backward()
            judging.step()
            making.zero_grad()
            critic(fake).backward(torch.ones(4, WIDTH))
            making.step()
    return nn.ModuleList([maker, critic]).state_dict()


def jagged_loop(watched):
    layer = mlp(1)[0][0]
    optimizer = sgd(layer.parameters())
    rows = torch.nested.nested_tensor(list(vector_batch(0)[0].split(3)), layout=torch.jagged)
    with hvtrain.watch(layer, optimizer) if watched else nullcontext():
        layer(rows).values().sum().backward()
        optimizer.step()
    return layer.state_dict()


@pytest.mark.parametrize("loop", [language_loop, closure_loop, adversarial_loop, jagged_loop])
def test_no_bit_changes(loop):
    assert_identical(loop(watched=True), loop(watched=False))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_copies_of_the_model_are_free_of_watch():
    model, inputs = mlp(), vector_batch(0)[0]
    optimizer = sgd(model.parameters())
    with hvtrain.watch(model, optimizer):
        train(model, optimizer)
        pickled = pickle.dumps(model)
        copies = [copy.deepcopy(model), pickle.loads(pickled), torch.jit.trace(model, inputs)]
    assert b"hvtrain" not in pickled
    for twin in copies:
        assert torch.equal(twin(inputs), model(inputs))
        assert_identical(twin.state_dict(), model.state_dict())


class Masked(nn.Linear):
    """Has -inf in a parameter, and in a buffer that it builds on first use."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.forbidden = nn.Parameter(torch.eye(WIDTH)[0].mul(-1).log1p())
        self.register_buffer("mask", torch.empty(0))

    def forward(self, x):
        self.mask = torch.eye(WIDTH)[1].mul(-1).log1p()
        return (super().forward(x) + self.forbidden + self.mask).softmax(1)


def test_masks_in_parameters_and_rebuilt_buffers_raise_no_alarm():
    model = Masked()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)  # weight decay turns -inf into NaN
    with hvtrain.watch(model, optimizer):
        train(model, optimizer)
        assert model.state_dict()["forbidden"][0] == -torch.inf
    model.forbidden.data[2] = torch.nan
    assert_report(fault_in(model), "nonfinite-update", step=0, module="forbidden")


def hooks_and_patches(model, optimizer):
    owners = [*model.modules(), optimizer]
    hooks = [len(v) for o in owners for key, v in vars(o).items() if "hook" in key and v]
    patched = (torch.autograd, torch.Tensor, torch.amp.GradScaler, torch.distributed)
    functions = [{k: v for k, v in vars(owner).items() if callable(v)} for owner in patched]
    return hooks, functions, [set(vars(owner)) for owner in owners]


@pytest.mark.parametrize("marked", [None, (2, 0)])
def test_nothing_is_left_behind_even_after_a_fault(marked):
    model = trapped(log_of_negative)
    optimizer = sgd(model.parameters())
    before, parameters = hooks_and_patches(model, optimizer), list(map(id, model.parameters()))
    expected = pytest.raises(hvtrain.TrainingFault) if marked else nullcontext()
    with expected, hvtrain.watch(model, optimizer):
        train(model, optimizer, marked=marked)
    assert hooks_and_patches(model, optimizer) == before
    assert list(map(id, model.parameters())) == parameters


def test_the_users_own_exception_passes_through():
    model = mlp()
    with pytest.raises(KeyError), hvtrain.watch(model, sgd(model.parameters())):
        raise KeyError


def test_memory_is_bounded():
    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    model = mlp(1)
    optimizer = sgd(model.parameters())
    with hvtrain.watch(model, optimizer):
        counts = []
        for _ in range(2):
            train(model, optimizer, steps=50)
            for step in range(300):  # a validation that forgot no_grad
                output = weakref.ref(model(vector_batch(step)[0]))
            assert output() is None
            counts.append(live_tensors())
    assert counts[0] == counts[1]


def test_a_compiled_model_is_diagnosed_under_its_own_names():
    model = torch.compile(mlp().append(nn.Threshold(5, torch.nan)), backend="eager")
    assert_report(fault_in(model), "nonfinite-forward", module="4")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_bad_arguments_are_refused_with_the_remedy():
    model = mlp()
    optimizer, lazy = sgd(model.parameters()), nn.LazyLinear(2)
    cases = {
        "torch.nn.Module first": (optimizer, model),
        "model's optimizer": (model, None),
        "built from model.parameters": (mlp(), optimizer),
        "positive number": (model, optimizer, None, 0),
        "TorchScript": (torch.jit.script(model), optimizer),
        "DDP or fully_shard": (type("FullyShardedDataParallel", (nn.Module,), {})(), optimizer),
        "one forward pass": (lazy, sgd(lazy.parameters())),
    }
    for remedy, arguments in cases.items():
        with pytest.raises(hvtrain.InputError, match=remedy), hvtrain.watch(*arguments):
            pass

"""Scripts in apex's style, against plain PyTorch."""

import copy
import io
import types
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from hvtrain import InputError, amp
from hvtrain.amp import interface
from tests.by_hand import simulate
from tests.toys import WIDTH, assert_close, assert_identical, mlp, sgd, vector_batch

HALF, FULL = torch.float16, torch.float32
TOLERANCES = {"O0": 1e-6, "O1": 2e-3, "O2": 2e-3, "O3": 5e-3, "bf16": 1e-2}


def prepare(model=None, **options):
    model = model or mlp()
    return amp.initialize(model, sgd(model.parameters()), verbosity=0, **options)


def backward(model, optimizer, seed=0, factor=1.0, **options):
    inputs, target = vector_batch(seed)
    loss = functional.mse_loss(model(inputs), target) * factor
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def train(model, optimizer, steps, delay=False):
    for step in steps:
        optimizer.zero_grad()
        backward(model, optimizer, 2 * step, delay_unscale=delay)
        backward(model, optimizer, 2 * step + 1)
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.2)
        optimizer.step()


def plain_weights(steps):
    model = mlp()
    optimizer = sgd(model.parameters())
    for step in steps:
        optimizer.zero_grad()
        for inputs, target in map(vector_batch, (2 * step, 2 * step + 1)):
            functional.mse_loss(model(inputs), target).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    return model.state_dict()


def scale(loss_id=0):
    return amp.state_dict()[f"loss_scaler{loss_id}"]["loss_scale"]


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("level", TOLERANCES)
def test_each_level_accumulates_clips_and_trains_like_float32(level, delay):
    model, optimizer = prepare(opt_level=level)
    train(model, optimizer, range(20), delay)
    assert_close(model.state_dict(), plain_weights(range(20)), level, TOLERANCES[level])


@pytest.mark.parametrize(
    ("options", "weight", "computed", "batch_norm", "updated", "first_scale"),
    [
        ({"opt_level": "O0"}, FULL, FULL, FULL, FULL, 1),
        ({}, FULL, HALF, FULL, FULL, 2**16),
        ({"opt_level": "O2"}, HALF, HALF, FULL, FULL, 2**16),
        ({"opt_level": "O3"}, HALF, HALF, HALF, HALF, 1),
        ({"opt_level": "O3", "keep_batchnorm_fp32": "True"}, HALF, HALF, FULL, HALF, 1),
        (
            {"opt_level": "O2", "master_weights": False, "loss_scale": "128.0"},
            HALF,
            HALF,
            FULL,
            HALF,
            128,
        ),
        ({"patch_torch_functions": False, "max_loss_scale": 8}, FULL, FULL, FULL, FULL, 8),
    ],
)
def test_types_and_scales(options, weight, computed, batch_norm, updated, first_scale):
    model, optimizer = prepare(nn.Sequential(nn.Linear(WIDTH, 2), nn.BatchNorm1d(2)), **options)
    seen = []
    model[0].register_forward_hook(lambda *call: seen.append(call[2].dtype))
    assert model(vector_batch(0)[0]).dtype == FULL
    assert (model[0].weight.dtype, seen, model[1].weight.dtype) == (weight, [computed], batch_norm)
    assert (next(amp.master_params(optimizer)).dtype, scale()) == (updated, first_scale)
    assert {value.dtype for value in model.state_dict().values()} == {FULL, torch.int64}


def test_what_goes_in_comes_out():
    first, second = mlp(), mlp()
    optimizers = [sgd(first.parameters()), sgd(second.parameters())]
    assert amp.initialize([first, second], optimizers) == ([first, second], optimizers)
    alone = mlp()
    assert amp.initialize(alone, opt_level="O2", cast_model_outputs=torch.float64) is alone
    assert alone(vector_batch(0)[0]).dtype == torch.float64


def test_disabled_it_changes_no_bit():
    model, optimizer = prepare(opt_level="O2", enabled=False)
    train(model, optimizer, range(3))
    assert_identical(model.state_dict(), plain_weights(range(3)))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_halves_the_scale_once_and_skips_one_step(level):
    model, optimizer = prepare(opt_level=level, min_loss_scale=2**15)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    before = copy.deepcopy(model.state_dict())
    backward(model, optimizer, factor=1e6)
    backward(model, optimizer)
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 2**15, "unskipped": 1}}
    with warnings.catch_warnings(action="error"):
        optimizer.step()
        scheduler.step()
    assert_identical(model.state_dict(), before)
    assert all(tensor.grad is None for tensor in amp.master_params(optimizer))
    backward(model, optimizer)
    optimizer.step()
    assert not torch.equal(model.state_dict()["0.0.weight"], before["0.0.weight"])
    backward(model, optimizer, factor=1e6)
    assert scale() == 2**15


def test_each_loss_has_its_own_scale_which_doubles_after_2000_clean_passes():
    model, optimizer = prepare(opt_level="O2", num_losses=2)
    states = [{"loss_scale": 64.0, "unskipped": 1999}, {"loss_scale": 4.0, "unskipped": 0}]
    amp.load_state_dict({f"loss_scaler{index}": state for index, state in enumerate(states)})
    backward(model, optimizer, 0, loss_id=1, delay_unscale=True)
    backward(model, optimizer, 1, loss_id=0)
    assert (scale(0), scale(1)) == (128, 4)
    plain = mlp()
    for inputs, target in map(vector_batch, (0, 1)):
        functional.mse_loss(plain(inputs), target).backward()
    gradients = [tensor.grad for tensor in amp.master_params(optimizer)]
    assert_close(gradients, [p.grad for p in plain.parameters()], tolerance=1e-3)


@pytest.mark.parametrize(
    ("first", "each"), [({"loss_scale": 128}, {}), ({}, {"delay_overflow_check": True})]
)
def test_a_static_scale_and_a_delayed_check_never_skip(first, each):
    model, optimizer = prepare(opt_level="O2", **first)
    before = scale()
    backward(model, optimizer, factor=1e9, **each)
    optimizer.step()
    assert scale() == before
    assert not model[0][0].weight.isfinite().all()


def test_resuming_under_o2_keeps_the_masters_bits():
    model, optimizer = prepare(opt_level="O2")
    train(model, optimizer, range(3))
    torch.save([model.state_dict(), optimizer.state_dict(), amp.state_dict()], file := io.BytesIO())
    train(model, optimizer, range(3, 6))
    resumed, optimizer = prepare(mlp(seed=5), opt_level="O2")
    file.seek(0)
    for target, state in zip((resumed, optimizer, amp), torch.load(file), strict=True):
        target.load_state_dict(state)
    train(resumed, optimizer, range(3, 6))
    assert_identical(resumed.state_dict(), model.state_dict())


def test_a_deep_copy_of_the_model_computes_with_its_own_weights():
    model, _ = prepare(opt_level="O2")
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin[3][0].weight)
    inputs = vector_batch(0)[0]
    assert not torch.equal(twin(inputs), model(inputs))
    assert not twin.state_dict()["3.0.weight"].any()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_replica_for_data_parallel_computes_with_its_own_weights(level):
    model, _ = prepare(nn.Linear(WIDTH, 2), opt_level=level)
    replica = model._replicate_for_data_parallel()  # the rest of `replicate` needs CUDA
    replica.weight, replica.bias = model.weight * 2, model.bias * 2
    inputs = vector_batch(0)[0]
    assert torch.equal(replica(inputs), model(inputs) * 2)


def test_a_group_added_later_gets_masters():
    model = mlp()
    _, optimizer = amp.initialize(model, sgd(model[0].parameters()), opt_level="O2")
    optimizer.add_param_group({"params": model[1].parameters()})
    before = model[1][0].weight.clone()
    train(model, optimizer, range(2))
    assert {tensor.dtype for tensor in amp.master_params(optimizer)} == {FULL}
    assert not torch.equal(model[1][0].weight, before)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_on_one_device_skips_the_step_on_both(level):
    with simulate(2):
        model = mlp()
        for index, layer in enumerate(model):
            layer.to(device := f"cpu:{index // 2}")
            layer.register_forward_pre_hook(lambda _, args, device=device: args[0].to(device))
        model, optimizer = prepare(model, opt_level=level)
        with model[0][0].weight.register_hook(lambda gradient: gradient * torch.inf):
            backward(model, optimizer)
        optimizer.step()
        assert scale() == 2**15
        for step in range(5):
            optimizer.zero_grad()
            backward(model, optimizer, step)
            optimizer.step()
    whole, optimizer = prepare(opt_level=level, max_loss_scale=2**15)
    for step in range(5):
        optimizer.zero_grad()
        backward(whole, optimizer, step)
        optimizer.step()
    assert_identical(model.state_dict(), whole.state_dict())


def test_functions_are_cast_as_registered_under_o1_alone():
    def types_of(*tensors):
        return [tensor.dtype for tensor in tensors]

    library = types.SimpleNamespace(half=types_of, full=types_of, widest=types_of, mm=torch.mm)
    amp.register_half_function(library, "half")
    amp.register_float_function(library, "full")
    amp.register_float_function(library, "mm")
    amp.register_promote_function(library, "widest")
    half, full, whole = torch.ones(1, 1).half(), torch.ones(1), torch.ones(1).long()
    model, _ = prepare(opt_level="O1")
    assert library.half(full, whole) == [HALF, torch.int64]
    assert library.full(half) == [FULL]
    assert (library.widest(half, full), library.widest(half)) == ([FULL, FULL], [HALF])
    with torch.autocast("cpu", HALF):
        assert library.mm(half, half).dtype == FULL
    with amp.disable_casts():
        assert library.half(full) == [FULL]
        assert torch.equal(model(vector_batch(0)[0]), mlp()(vector_batch(0)[0]))
    prepare(opt_level="O2")
    assert library.half(full) == [FULL]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"opt_level": "02"}, "Did you mean|not one of"),
        ({"loss_scale": "big"}, "'dynamic' or a positive number"),
        ({"keep_batchnorm_fp32": "yes"}, "True or False"),
        ({"cast_model_type": HALF}, "use 'O2'"),
        ({"master_weights": True}, "need no masters"),
        ({"cast_model_outputs": "float"}, "floating type"),
        ({"min_loss_scale": 2**30}, "the smaller first"),
        ({"num_losses": 0}, "whole number"),
    ],
)
def test_bad_options_are_refused(options, remedy):
    with pytest.raises(InputError, match=remedy):
        prepare(**options)


def test_misuse_is_refused(monkeypatch):
    model, optimizer = prepare(opt_level="O2")
    with pytest.raises(InputError, match="Call it once"):
        amp.initialize(model, optimizer)
    with pytest.raises(InputError, match="has not been through"):
        backward(model, sgd(model.parameters()))
    with pytest.raises(InputError, match="num_losses"):
        backward(model, optimizer, loss_id=1)
    with pytest.raises(InputError, match="closure"):
        optimizer.step(lambda: None)
    with pytest.raises(InputError, match="not a loss scaler"):
        amp.load_state_dict({"weights": {}})
    with pytest.warns(UserWarning, match="0 loss scaler"):
        amp.load_state_dict({})
    backward(model, optimizer, delay_unscale=True)
    with pytest.raises(InputError, match="still scaled"):
        optimizer.step()
    monkeypatch.setattr(interface, "_state", None)
    with pytest.raises(InputError, match=r"Call amp\.initialize"):
        amp.state_dict()

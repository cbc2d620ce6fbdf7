"""Loops as users write them, and faults to put into them from outside."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

import hvtrain
from hvtrain import amp
from tests.toys import mlp, sgd, vector_batch

MARK = 7.5  # an input value that sets off a `Trap`


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def trapped(function):
    """An MLP whose module '2.2' applies `function` to batches that begin with MARK."""
    model, armed = mlp(), []
    model[0].register_forward_pre_hook(lambda _, args: armed.append(args[0][0, 0] == MARK))
    model[2].append(Apply(lambda x: function(x) if armed.pop() else x))
    return model


def log_of_negative(x):
    return torch.log(x - 5)


def root_of_zero(x):
    return x + (x * x * 0).sum().sqrt()


def batches(step, count=1, rank=0, marked=None):
    for index in range(count):
        inputs, target = vector_batch(1000 * rank + 10 * step + index)
        if marked == (step, index):
            inputs[0, 0] = MARK
        yield inputs, target


def train(model, optimizer, steps=4, count=1, loss_fn=functional.mse_loss, data=batches, **where):
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        for inputs, target in data(step, count, **where):
            loss_fn(model(inputs), target).backward()
        optimizer.step()


def train_scaled(kind, model, steps, loss_fn=functional.mse_loss, watched=True, **options):
    """Under a GradScaler or an opt level, from a scale that overflows. Returns the last scale."""
    optimizer = sgd(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**28, enabled=kind == "GradScaler")
    if kind != "GradScaler":
        amp.initialize(model, optimizer, opt_level=kind, verbosity=0)
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0**28, "unskipped": 0}})
    with hvtrain.watch(model, optimizer, **options) if watched else nullcontext():
        for step in range(steps):
            inputs, target = vector_batch(step)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=kind == "GradScaler"):
                loss = loss_fn(model(inputs), target)
            if kind == "GradScaler":
                scaler.scale(loss).backward()
            else:
                with amp.scale_loss(loss, optimizer) as scaled:
                    scaled.backward()
            scaler.step(optimizer)
            scaler.update()
    if kind == "GradScaler":
        return scaler.get_scale()
    return amp.state_dict()["loss_scaler0"]["loss_scale"]


def fault_in(model, loop=train, optimizer=None, output_dir=None, **options):
    optimizer = optimizer or sgd(model.parameters())
    with (
        pytest.raises(hvtrain.TrainingFault) as caught,
        hvtrain.watch(model, optimizer, output_dir),
    ):
        loop(model, optimizer, **options)
    return caught.value.report


def assert_report(report, kind, **fields):
    expected = {"kind": kind} | fields
    assert {key: report[key] for key in expected} == expected, report["message"]

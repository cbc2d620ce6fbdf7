"""What the proof's tests share: plain PyTorch's step as the oracle, and what hvtrain has said."""

import copy
import logging
from contextlib import contextmanager

import torch
from torch import nn

import hvtrain
from hvtrain.job import current_job
from hvtrain.pipeline.batches import call
from tests.toys import assert_close


@contextmanager
def warnings_said():
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("hvtrain").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("hvtrain").removeHandler(handler)


def split(model, **options):
    """On two stages, whether those are ranks or not."""
    return hvtrain.Pipeline(model, ["cpu"] * (2 if current_job().stages == 1 else 1), **options)


def trainer_of(model, loss_fn=None, pipeline=None, **options):
    pipe = split(model, **pipeline or {})
    return hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters(), lr=0.1), loss_fn, **options)


def assert_trains_as_plain(model, loss_fn, batches, pipeline=None, plain_loss=None, **options):
    """Every loss, gradient and buffer. Returns the warnings."""
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    with warnings_said() as said:
        trainer = trainer_of(model, loss_fn, pipeline, **options)
        for inputs, target in batches:
            result = trainer.step(inputs, target)
            optimizer.zero_grad()
            output = call(plain, inputs)
            loss = (plain_loss or loss_fn or own_loss)(output, target)
            loss.backward()
            optimizer.step()
            assert_close(result.loss, loss.item(), "the loss")
            expected = dict(plain.named_parameters())
            for name, parameter in trainer.pipe.named_parameters():
                if expected[name].grad is not None:
                    assert_close(parameter.grad, expected[name].grad, name)
    assert_close(dict(trainer.pipe.state_dict()), dict(plain.state_dict()), "the weights")
    return said


def own_loss(output, _):
    return output["loss"] if isinstance(output, dict) else output


class TwoLayers(nn.Module):
    """Its `forward` is the function that it is given, which gets the model first."""

    def __init__(self, forward, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, width)
        self.function = forward

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Experts(nn.Module):
    """With `gap`, the router's scores are that close, so that rounding decides between them."""

    def __init__(self, gap=1.0, balance=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.router = nn.Linear(8, 8), nn.Linear(8, 4, bias=False)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.balance = balance
        with torch.no_grad():
            self.router.weight.lerp_(self.router.weight[:1].clone(), 1 - gap)

    def forward(self, x, y):
        hidden = self.first(x)
        scores = self.router(hidden).softmax(-1)
        weight, chosen = scores.topk(1)
        every = torch.stack([expert(hidden) for expert in self.experts], 1)
        output = weight * every.gather(1, chosen[..., None].expand(-1, 1, 8))[:, 0]
        load = nn.functional.one_hot(chosen[:, 0], 4).float().mean(0)
        loss = nn.functional.mse_loss(output, y) + self.balance * (load * scores.mean(0)).sum()
        return {"loss": loss, "output": output}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

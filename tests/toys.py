"""Small models and batches, and the oracle: plain PyTorch on one device."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import hvtrain
from hvtrain.job import current_job

WIDTH, VOCABULARY = 8, 11


class Extras(NamedTuple):
    mask: torch.Tensor  # holds -inf, and needs no gradient
    skip: torch.Tensor
    note: str


@dataclass
class Carried:
    hidden: torch.Tensor
    extras: Extras
    rest: dict


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(16, WIDTH)

    def forward(self, ids, position_ids):
        hidden = self.tokens(ids) + self.positions(position_ids)
        length = ids.shape[1]
        mask = torch.full((length, length), -torch.inf, device=ids.device).triu(1)
        rest = {"ids": ids, "none": None, "unused": hidden * 2, "flags": [ids > 3]}
        return Carried(hidden, Extras(mask, hidden.tanh(), "text"), rest)


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(dropout), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, carried):
        normed = self.norm(carried.hidden)
        scores = self.query(normed) @ normed.mT + carried.extras.mask.to(normed.dtype)
        hidden = carried.hidden + self.mlp(scores.softmax(-1) @ normed)
        return Carried(hidden, carried.extras, carried.rest)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, carried):
        return self.decoder(carried.hidden + carried.extras.skip)


class LanguageModel(nn.Module):
    """A layer sequence with a mask, a long skip and a nested value between its layers."""

    def __init__(self, blocks=4, tied=False, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = Embed()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(blocks))
        self.head = Head()
        if tied:
            self.head.decoder.weight = self.embed.tokens.weight

    def pipeline_layers(self):
        return [self.embed, *self.blocks, self.head]

    def forward(self, ids, position_ids):
        value = self.embed(ids, position_ids)
        for block in self.blocks:
            value = block(value)
        return self.head(value)


class Unmodified(nn.Module):
    """The same model, with nothing to say that it is a sequence."""

    def __init__(self, **options):
        super().__init__()
        self.inner = LanguageModel(**options)

    def forward(self, **inputs):
        return self.inner(**inputs)


def text_batch(seed, examples=7, length=5):
    generator = torch.Generator().manual_seed(seed)
    ids, target = torch.randint(VOCABULARY, (2, examples, length), generator=generator)
    return {"ids": ids, "position_ids": torch.arange(length)[None]}, target


def text_loss(logits, target):
    return functional.cross_entropy(logits.mT, target)


def text_loss_sum(logits, target):
    """Token 0 is ignored, so the count differs between micro-batches."""
    total = functional.cross_entropy(logits.mT, target, ignore_index=0, reduction="sum")
    return total, (target != 0).sum()


def mlp(layers=4, seed=0):
    torch.manual_seed(seed)
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*blocks)


def vector_batch(seed, examples=8):
    return tuple(torch.randn(2, examples, WIDTH, generator=torch.Generator().manual_seed(seed)))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.02, momentum=0.9, weight_decay=0.01)


def make_trainer(model, loss_fn=functional.mse_loss, pipeline=None, optimizer=sgd, **options):
    pipeline = pipeline or {}
    if "devices" not in pipeline:
        in_process = current_job().stages == 1
        pipeline = pipeline | {"devices": ["cpu"] * (2 if in_process else 1)}
    pipe = hvtrain.Pipeline(model, **pipeline)
    return hvtrain.Trainer(pipe, optimizer(list(pipe.parameters())), loss_fn, **options)


class Oracle:
    """Make it before the pipeline: it copies the model."""

    def __init__(self, model, loss_fn=functional.mse_loss, grad_norm=None):
        self.model = copy.deepcopy(model)
        self.optimizer = sgd(self.model.parameters())
        self.loss_fn, self.grad_norm = loss_fn, grad_norm

    def step(self, *batches):
        """One update on all the batches together."""
        self.optimizer.zero_grad()
        total = count = 0
        for inputs, target in batches:
            output = self.model(**inputs) if isinstance(inputs, dict) else self.model(inputs)
            loss = self.loss_fn(output, target)
            loss, n = loss if isinstance(loss, tuple) else (loss * len(target), len(target))
            total, count = total + loss, count + n
        (total / count).backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.grad_norm or torch.inf)
        self.optimizer.step()
        return (total / count).item(), norm.item()

    def assert_same_gradients(self, pipe, tolerance=1e-5):
        expected = dict(self.model.named_parameters())
        for name, parameter in pipe.named_parameters():
            assert_close(parameter.grad, expected[name].grad, name, tolerance)

    def assert_same_weights(self, pipe, tolerance=1e-5):
        found, expected = pipe.state_dict(), self.model.state_dict()
        assert list(found) == list(expected)
        for name, value in expected.items():
            assert_close(found[name], value, name, tolerance)


def assert_close(found, expected, name="", tolerance=1e-5):
    torch.testing.assert_close(
        found,
        expected,
        rtol=tolerance,
        atol=tolerance,
        check_device=False,
        msg=lambda text: f"{name}: {text}",
    )


def assert_trains_like_one_device(model, loss_fn, pipeline, steps=10, **options):
    """Each replica's batch has its own size and length, and both change at every step."""
    job = current_job()
    oracle = Oracle(model, loss_fn, options.get("grad_norm"))
    trainer = make_trainer(model, loss_fn, pipeline, **options)
    for step in range(steps):
        batches = [
            text_batch(100 * step + replica, 1 + (3 * step + 4 * replica + 6) % 9, 3 + step % 4)
            for replica in range(job.replicas)
        ]
        result = trainer.step(*batches[job.replica])
        assert_close((result.loss, result.grad_norm), oracle.step(*batches), "loss and norm")
        oracle.assert_same_gradients(trainer.pipe)
    oracle.assert_same_weights(trainer.pipe)
    return trainer


def assert_identical(first, second):
    assert list(first) == list(second)
    for name in first:
        assert torch.equal(first[name], second[name]), name

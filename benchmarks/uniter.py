"""A UNITER VQA update at base width, as hvtrain does it and in the textbook form."""

import math
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import hvtrain
from benchmarks.workload import Step, own_device
from hvtrain.tree import map_tensors
from hvtrain.uniter.config.architecture import BERT_CASED_VOCABULARY, Architecture
from hvtrain.uniter.data.batch import Example, Row
from hvtrain.uniter.data.image_db import Regions
from hvtrain.uniter.data.prefetch import as_tensors
from hvtrain.uniter.data.sampler import BUCKET_SIZE, TokenBuckets
from hvtrain.uniter.model.network import Backbone, PooledHead, UniterModel, two_layer_scorer
from hvtrain.uniter.optim import AdamW
from hvtrain.uniter.tasks.answering import Answering
from hvtrain.uniter.tasks.vqa import VQA_V2_ANSWERS

SIZES = Architecture(vocab_size=BERT_CASED_VOCABULARY, num_hidden_layers=4)
BATCH_TOKENS, BATCHES = 5120, 16  # the budget is that of the original's VQA configs
RATE, BETAS, EPSILON, DECAY, GRAD_NORM = 1e-5, (0.9, 0.98), 1e-6, 0.01, 2.0


def _model() -> UniterModel:
    torch.manual_seed(0)
    backbone, width = Backbone(SIZES, dropout=0.0), SIZES.hidden_size
    scorer = two_layer_scorer(width, 2 * width, VQA_V2_ANSWERS)
    return UniterModel(backbone, PooledHead(backbone, "vqa_output", scorer))


def _batches() -> Iterator[list[Example]]:
    """About 10 tokens and 32 regions an example, grouped by the original's sampler."""
    rng = np.random.default_rng(0)
    tokens = rng.lognormal(math.log(9.5), 0.27, BUCKET_SIZE).clip(5, 62).astype(int)
    regions = rng.lognormal(math.log(30), 0.42, BUCKET_SIZE).clip(10, 100).astype(int)

    def example(key: int) -> Example:
        features = rng.random((regions[key], SIZES.img_dim)).astype(np.float16)
        seen = Regions(features, rng.random((regions[key], 7), np.float32))
        words = rng.integers(1, SIZES.vocab_size, tokens[key]).tolist()
        scores = (rng.random(VQA_V2_ANSWERS) < 1e-3).astype(np.float32)
        return Example(str(key), [Row(words, seen)], scores)

    for keys in TokenBuckets(BATCH_TOKENS, "BATCH_TOKENS")(tokens + regions, rng)[:BATCHES]:
        yield [example(key) for key in keys]


def ours(kind: str) -> Step:
    device, objective = own_device(kind), Answering(VQA_V2_ANSWERS)
    pipe = hvtrain.Pipeline(_model(), [device])
    optimizer = AdamW([{"params": pipe.parameters(), "weight_decay": DECAY}], RATE, BETAS, EPSILON)
    trainer = hvtrain.Trainer(pipe, optimizer, objective.loss, grad_norm=GRAD_NORM)
    packed = (as_tensors(objective.collate(batch), pin=kind == "cuda") for batch in _batches())
    batches = cycle([hvtrain.Microbatches([(b.inputs, b.target)], [1.0]) for b in packed])
    return lambda: trainer.step(next(batches)).loss


def textbook(kind: str) -> Step:
    device = own_device(kind)
    model = _model().to(device)
    pin = Tensor.pin_memory if kind == "cuda" else lambda tensor: tensor
    batches = cycle([map_tensors(pin, _padded(batch)) for batch in _batches()])
    moments: dict[Tensor, dict[str, Any]] = {}

    def step() -> Tensor:
        batch = map_tensors(lambda tensor: tensor.to(device, non_blocking=True), next(batches))
        model.zero_grad()
        scores = batch.pop("scores")
        logits = _padded_forward(model, **batch)
        loss = functional.binary_cross_entropy_with_logits(logits, scores) * scores.size(1)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), GRAD_NORM)
        for parameter in model.parameters():
            if parameter.grad is not None:
                _adamw(parameter, moments.setdefault(parameter, {}))
        return loss.detach()

    return step


def _padded(examples: list[Example]) -> dict[str, Tensor]:
    def stacked(parts: Any) -> Tensor:
        return pad_sequence([torch.as_tensor(part) for part in parts], batch_first=True)

    rows = [example.rows[0] for example in examples]
    text = max(len(row.tokens) for row in rows)
    # As in the original, the gap between a row's text and its regions is closed.
    order = [[*range(len(r.tokens)), *range(text, text + len(r.regions.boxes))] for r in rows]
    return {
        "tokens": stacked(row.tokens for row in rows),
        "features": stacked(row.regions.features for row in rows).float(),
        "boxes": stacked(row.regions.boxes for row in rows),
        "order": stacked(order),
        "mask": stacked([1.0] * len(positions) for positions in order),
        "scores": stacked(example.label for example in examples),
    }


def _padded_forward(
    model: Any, tokens: Tensor, features: Tensor, boxes: Tensor, order: Tensor, mask: Tensor
) -> Tensor:
    backbone, heads = model.uniter, SIZES.num_attention_heads
    positions = torch.arange(tokens.size(1), device=tokens.device)
    text = backbone.embeddings(tokens, positions, torch.zeros_like(tokens))
    region_type = backbone.embeddings.token_type_embeddings.weight[1]
    joint = torch.cat([text, backbone.img_embeddings(features, boxes, region_type, None)], 1)
    states = joint.gather(1, order[..., None].expand(-1, -1, joint.size(2)))
    bias = (mask[:, None, None, :] - 1) * 10000
    for layer in backbone.layers:
        attention = layer.attention["self"]
        query, key, value = (
            project(states).unflatten(2, (heads, -1)).transpose(1, 2)
            for project in (attention.query, attention.key, attention.value)
        )
        weights = (query @ key.mT / math.sqrt(query.size(-1)) + bias).softmax(-1)
        states = layer.attention["output"]((weights @ value).transpose(1, 2).flatten(2), states)
        states = layer.output(layer.intermediate(states), states)
    return model.vqa_output(backbone.pooler(states[:, 0]))


@torch.no_grad()
def _adamw(parameter: Any, state: dict[str, Any]) -> None:
    if not state:
        state.update(step=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
    (first, second), gradient = BETAS, parameter.grad
    state["step"] += 1
    state["mean"].mul_(first).add_(gradient, alpha=1 - first)
    state["square"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
    size = RATE * math.sqrt(1 - second ** state["step"]) / (1 - first ** state["step"])
    parameter.addcdiv_(state["mean"], state["square"].sqrt().add_(EPSILON), value=-size)
    parameter.add_(parameter, alpha=-RATE * DECAY)

"""A whole UNITER VQA update at base size, as hvtrain does it and in the textbook form.

On a GPU both run at opt level O2.
"""

import gc
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import hvtrain
from benchmarks.operations import OperationCounter
from benchmarks.workload import Step, own_device
from hvtrain import amp
from hvtrain.tree import map_tensors
from hvtrain.uniter.commands.runner import keep_freed_memory
from hvtrain.uniter.config.architecture import BERT_CASED_VOCABULARY, Architecture
from hvtrain.uniter.data.batch import Example, Row
from hvtrain.uniter.data.image_db import Regions
from hvtrain.uniter.data.prefetch import as_tensors
from hvtrain.uniter.data.sampler import BUCKET_SIZE, TokenBuckets
from hvtrain.uniter.model.network import Backbone, PooledHead, UniterModel, two_layer_scorer
from hvtrain.uniter.optim import AdamW
from hvtrain.uniter.tasks.answering import Answering
from hvtrain.uniter.tasks.vqa import VQA_V2_ANSWERS

SIZES = Architecture(vocab_size=BERT_CASED_VOCABULARY)
BATCH_TOKENS, BATCHES, DROPOUT = 5120, 5, 0.1  # as in the original's VQA config
UPDATES, OPT_LEVELS = 3, {"cpu": "O0", "cuda": "O2"}
RATE, BETAS, EPSILON, DECAY, GRAD_NORM = 1e-5, (0.9, 0.98), 1e-6, 0.01, 2.0


def _model() -> UniterModel:
    keep_freed_memory()  # as `hvtrain train` does; the textbook form gets it too
    torch.manual_seed(0)
    backbone, width = Backbone(SIZES, DROPOUT), SIZES.hidden_size
    scorer = two_layer_scorer(width, 2 * width, VQA_V2_ANSWERS)
    return UniterModel(backbone, PooledHead(backbone, "vqa_output", scorer))


def _updates() -> Iterator[list[list[Example]]]:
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

    batches = iter(TokenBuckets(BATCH_TOKENS, "BATCH_TOKENS")(tokens + regions, rng))
    for _ in range(UPDATES):
        yield [[example(key) for key in keys] for keys in islice(batches, BATCHES)]


def ours(kind: str) -> Step:
    device, objective = own_device(kind), Answering(VQA_V2_ANSWERS)
    pipe = hvtrain.Pipeline(_model(), [device])
    optimizer = AdamW([{"params": pipe.parameters(), "weight_decay": DECAY}], RATE, BETAS, EPSILON)
    trainer = hvtrain.Trainer(pipe, optimizer, objective.loss, OPT_LEVELS[kind], GRAD_NORM)
    joined = (_pinned(as_tensors(*objective.pack(batches)), kind) for batches in _updates())
    updates = cycle([hvtrain.Microbatches([update], [1.0]) for update in joined])
    return lambda: trainer.step(next(updates)).loss


def textbook(kind: str) -> Step:
    device = own_device(kind)
    model = _model().to(device)
    model.forward = partial(_padded_forward, model)
    optimizer = _OneByOneAdamW(model.parameters(), {})
    amp.initialize(model, optimizer, opt_level=OPT_LEVELS[kind], verbosity=0)
    updates = cycle([_pinned([*map(_padded, batches)], kind) for batches in _updates()])

    def step() -> Tensor:
        optimizer.zero_grad()
        losses = []
        for number, batch in enumerate(next(updates), start=1):
            batch = map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)
            scores = batch.pop("scores")
            loss = functional.binary_cross_entropy_with_logits(model(**batch), scores)
            losses.append(loss * scores.size(1))
            with amp.scale_loss(losses[-1], optimizer, delay_unscale=number < BATCHES) as scaled:
                scaled.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), GRAD_NORM)
        optimizer.step()
        return torch.stack(losses).detach().sum()

    return step


def footprint(kind: str) -> dict[str, dict[str, float]]:
    """What one update of each form asks of the host and, on a GPU, of the device."""
    return {"hvtrain": _footprint(ours, kind), "textbook": _footprint(textbook, kind)}


def _footprint(build: Callable[[str], Step], kind: str) -> dict[str, float]:
    gc.collect()  # the other form's model
    step = build(kind)
    for _ in range(20 if kind == "cuda" else 1):  # until the loss scale has settled
        step()
    with OperationCounter() as counter:
        step()
    if kind != "cuda":
        return {"operations": counter.total}
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize()
    launches = sum(event.device_type.name == "CUDA" for event in profile.events())
    peak = torch.cuda.max_memory_allocated() / 2**20
    return {"operations": counter.total, "launches": launches, "peak MiB": peak}


def _pinned(tree: Any, kind: str) -> Any:
    return map_tensors(Tensor.pin_memory, tree) if kind == "cuda" else tree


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
        weights = functional.dropout(weights, DROPOUT)
        states = layer.attention["output"]((weights @ value).transpose(1, 2).flatten(2), states)
        states = layer.output(layer.intermediate(states), states)
    return model.vqa_output(backbone.pooler(states[:, 0]))


class _OneByOneAdamW(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                _adamw(parameter, self.state[parameter])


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

"""The cost of tracing a plain loop, and of splitting a model that was not written for it."""

import contextlib

import torch

import hvtrain
from benchmarks.workload import (
    LAYERS,
    LENGTH,
    WIDTH,
    Step,
    make,
    own_device,
    plain_step,
    sgd,
    trainer_step,
)

EXAMPLES, MICROBATCHES = 32, 8
_open_for_good = contextlib.ExitStack()


def loop(kind: str, checks: str | None = None) -> Step:
    device = own_device(kind)
    model, inputs, target = make("transformer", EXAMPLES, device)
    optimizer = sgd(model.to(device).parameters())
    if checks == "watch":
        _open_for_good.enter_context(hvtrain.watch(model, optimizer))
    elif checks == "detect_anomaly":
        torch.autograd.set_detect_anomaly(True)
    elif checks == "module":
        return trainer_step(model, inputs, target, "module")
    return plain_step(model, optimizer, inputs, target)


def gpt2(kind: str, split: bool) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    device = own_device(kind)
    torch.manual_seed(0)
    sizes = {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": 4, "n_positions": LENGTH}
    config = GPT2Config(vocab_size=2048, use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    model = GPT2LMHeadModel(config).eval()  # no dropout, so that the results can be compared
    ids = torch.randint(2048, (EXAMPLES, LENGTH)).to(device)
    if split:
        pipe = hvtrain.Pipeline(model, [device] * 2, microbatches=MICROBATCHES)
        trainer = hvtrain.Trainer(pipe, sgd(pipe.parameters()), lambda output, _: output.loss)
        return lambda: trainer.step({"input_ids": ids, "labels": ids}).loss
    optimizer = sgd(model.to(device).parameters())

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        total = torch.zeros((), device=device)
        for part in ids.chunk(MICROBATCHES):
            loss = model(input_ids=part, labels=part).loss / MICROBATCHES
            loss.backward()
            total += loss.detach()
        optimizer.step()
        return total

    return step

"""Greedy generation with a real model: across two ranks, and by transformers in one process."""

import torch

import hvtrain
from benchmarks.workload import Step, own_device

_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPTIONS = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False}


def _prompts() -> torch.Tensor:
    return torch.randint(100, 1000, (4, 32), generator=torch.Generator().manual_seed(0))


def across_ranks(kind: str) -> Step:
    from transformers import AutoModelForCausalLM

    hvtrain.init(stages=2)
    pipe = hvtrain.Pipeline.from_pretrained(
        AutoModelForCausalLM, _NAME, model_options={"dtype": "float32"}, devices=[own_device(kind)]
    )
    return lambda: float(pipe.generate(_prompts(), **_OPTIONS).sum())  # in the place of a loss


def in_one_process(kind: str) -> Step:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(_NAME, dtype="float32").to(kind)
    return lambda: float(model.generate(_prompts().to(kind), **_OPTIONS).sum())

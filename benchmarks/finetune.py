"""A real model, tuned on real text on two ranks: hvtrain's defaults, and each peer at its best.

hvtrain gets padded batches. Unless it is to be `padded` too, a peer gets the same tokens in one
row, shared evenly between its ranks. All use PyTorch's fused AdamW.
"""

import ast
import os
import random
import sysconfig
from collections.abc import Iterator
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import torch
from torch import nn

import hvtrain
from benchmarks.workload import Step, join_torch, own_device
from hvtrain.pipeline.padding.groups import by_total

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = 16
LENGTH = 128
_EVEN_LENGTH = 48  # about the mean
_BATCHES = 32

Rows = list[list[int]]


def ours(kind: str, even: bool = False) -> Step:
    from transformers import AutoModelForCausalLM

    hvtrain.init(stages=2)
    pipe = hvtrain.Pipeline.from_pretrained(
        AutoModelForCausalLM,
        MODEL,
        model_options={"dtype": torch.float32},
        devices=[own_device(kind)],
    )
    trainer = hvtrain.Trainer(pipe, _adamw(pipe.parameters()))
    batches = _batches(even)
    return lambda: trainer.step(_padded(next(batches))).loss


def fsdp2(kind: str, padded: bool = False, even: bool = False) -> Step:
    from torch.distributed.fsdp import fully_shard

    rank, device = join_torch(kind)
    model = _model(device)
    mesh = torch.distributed.init_device_mesh(kind, (2,))
    for module in (*model.model.layers, model):
        # It then gathers each weight once a step, and not twice.
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return _plain_step(model, _losses(model, rank, device, padded, even))


def ddp(kind: str) -> Step:
    rank, device = join_torch(kind)
    model = nn.parallel.DistributedDataParallel(_model(device), gradient_as_bucket_view=True)
    return _plain_step(model, _losses(model, rank, device))


def zero2(kind: str) -> Step:
    os.environ["DS_ACCELERATOR"] = kind
    import deepspeed

    rank, device = join_torch(kind)
    model = _model(device)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": 2, "overlap_comm": kind == "cuda"},
    }
    optimizer = _adamw(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    losses = _losses(engine, rank, device)

    def step() -> torch.Tensor:
        engine.backward(loss := next(losses))
        engine.step()
        return loss.detach()

    return step


def _model(device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    return model.to(device).train()


def _adamw(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, 1e-5, fused=True)


def _plain_step(model: nn.Module, losses: Iterator[torch.Tensor]) -> Step:
    optimizer = _adamw(model.parameters())

    def step() -> torch.Tensor:
        (loss := next(losses)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _losses(
    model: Any, rank: int, device: torch.device, padded: bool = False, even: bool = False
) -> Iterator[torch.Tensor]:
    """This rank's, weighted so that the ranks' mean is the mean over the batch's tokens."""
    collate = _padded if padded else _flat
    for rows in _batches(even):
        own = rows[rank::2]
        if not padded:
            own = [rows[number] for number in by_total([len(row) for row in rows], 2)[rank]]
        inputs = {key: value.to(device) for key, value in collate(own).items()}
        labels = sum(len(row) - 1 for row in rows)
        yield model(**inputs, num_items_in_batch=labels / 2).loss


def _padded(rows: Rows) -> dict[str, torch.Tensor]:
    labels = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -100)
    mask = (labels != -100).long()
    return {"input_ids": labels * mask, "attention_mask": mask, "labels": labels}


def _flat(rows: Rows) -> dict[str, torch.Tensor]:
    from transformers import DataCollatorWithFlattening

    return DataCollatorWithFlattening()([{"input_ids": row} for row in rows])


def _batches(even: bool) -> Iterator[Rows]:
    """With `even`, the texts are joined and cut into rows of one length, which need no padding."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = tokenizer(_docstrings(), truncation=True, max_length=LENGTH)["input_ids"]
    if even:
        tokens = list(chain.from_iterable(rows))
        rows = [tokens[n : n + _EVEN_LENGTH] for n in range(0, len(tokens), _EVEN_LENGTH)]
    return cycle(rows[EXAMPLES * n : EXAMPLES * (n + 1)] for n in range(_BATCHES))


def _docstrings() -> list[str]:
    """Those of Python's own library, which are English of very different lengths."""
    texts = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[e-p]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                texts.append(text)
    return random.Random(0).sample(texts, 2 * EXAMPLES * _BATCHES)

"""A Llama of 150 million parameters on two tensor ranks: hvtrain's division, and transformers'."""

import tempfile
from typing import Any

import torch
from torch import Tensor

import hvtrain
from benchmarks.workload import Step, join_torch, own_device

_SIZES = {"vocab_size": 32000, "hidden_size": 768, "intermediate_size": 2048}
_SIZES |= {"num_hidden_layers": 14, "num_attention_heads": 12}
_BATCH = (2, 256)


def _llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **_SIZES))


def _batch(device: torch.device) -> dict[str, Tensor]:
    ids = torch.randint(_SIZES["vocab_size"], _BATCH, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.to(device), "labels": ids.to(device)}


def _sgd(model: Any) -> torch.optim.Optimizer:
    # One tensor at a time, since a list cannot hold both DTensors and plain ones.
    return torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)


def ours(kind: str) -> Step:
    hvtrain.init(tensor_parallel=2)
    device = own_device(kind)
    pipe = hvtrain.Pipeline(_llama(), [device])
    trainer = hvtrain.Trainer(pipe, _sgd(pipe))
    batch = _batch(device)
    return lambda: trainer.step(batch).loss


def peer(kind: str) -> Step:
    from transformers import LlamaForCausalLM
    from transformers.distributed import DistributedConfig

    with tempfile.TemporaryDirectory() as folder:
        _llama().save_pretrained(folder)  # before joining, after which only rank 0 would write
        _, device = join_torch(kind)
        config = DistributedConfig(tp_size=2)
        model = LlamaForCausalLM.from_pretrained(folder, distributed_config=config).train()
    optimizer = _sgd(model)
    batch = _batch(device)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step

"""A Llama with one rank per stage: what leaving it unmodified costs, and each rank's memory."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import hvtrain
from benchmarks.workload import Step, own_device, sgd

RANKS = 4
_RACED = {"vocab_size": 2048, "hidden_size": 512, "intermediate_size": 1408}
_RACED |= {"num_hidden_layers": 8, "num_attention_heads": 8}
_LARGE = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 2816}  # 400 million
_LARGE |= {"num_hidden_layers": 26, "num_attention_heads": 16}


def _llama(sizes: dict[str, int]) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **sizes))


class _Embed(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tokens, self.rotary = model.embed_tokens, model.rotary_emb

    def forward(self, ids: Tensor) -> Any:
        hidden = self.tokens(ids)
        return hidden, self.rotary(hidden, torch.arange(ids.size(1), device=ids.device)[None])


class _Block(nn.Module):
    def __init__(self, layer: nn.Module, *, is_last: bool) -> None:
        super().__init__()
        self.layer, self._is_last = layer, is_last

    def forward(self, carried: Any) -> Any:
        hidden = self.layer(carried[0], position_embeddings=carried[1])
        return hidden if self._is_last else (hidden, carried[1])


def _next_token_loss(output: Any, ids: Tensor) -> Tensor:
    logits = getattr(output, "logits", output)
    return nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())


def step(kind: str, unmodified: bool) -> Step:
    hvtrain.init(stages=2)
    model, split, device = _llama(_RACED), "model.layers.4", own_device(kind)
    if not unmodified:
        inner = model.model
        blocks = (_Block(layer, is_last=layer is inner.layers[-1]) for layer in inner.layers)
        model, split = nn.Sequential(_Embed(inner), *blocks, inner.norm, model.lm_head), "5"
    pipe = hvtrain.Pipeline(model, [device], [split], microbatches=4)
    trainer = hvtrain.Trainer(pipe, sgd(pipe.parameters()), _next_token_loss)
    ids = torch.randint(_RACED["vocab_size"], (4, 256)).to(device)
    return lambda: trainer.step(ids, ids).loss


def peak_memory(kind: str) -> dict[str, Any]:
    """Bytes above those of a process that has only imported and joined, from loading to saving."""
    horovodrun = [str(Path(sys.executable).with_name("horovodrun")), "-np", str(RANKS)]
    with tempfile.TemporaryDirectory() as folder:
        for launcher, job in (([], "make"), ([], "plain"), (horovodrun, "split")):
            command = [*launcher, sys.executable, "-m", __name__, job, folder, kind]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return {job: json.loads(Path(folder, job).read_bytes()) for job in ("plain", "split")}


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def _fine_tune(name: str, folder: Path, device: torch.device) -> None:
    from transformers import LlamaForCausalLM

    job = hvtrain.init(stages=RANKS if name == "split" else 1)
    ids = torch.randint(_LARGE["vocab_size"], (4, 32), generator=torch.Generator().manual_seed(0))
    batch, bare = {"input_ids": ids.to(device), "labels": ids.to(device)}, _peak(device)
    if name == "split":
        model = hvtrain.Pipeline.from_pretrained(
            LlamaForCausalLM, folder / "model", devices=[device]
        )
        hvtrain.Trainer(model, torch.optim.AdamW(model.parameters())).fit([batch], 2)
    else:
        model = LlamaForCausalLM.from_pretrained(folder / "model").to(device).train()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
    model.save_pretrained(folder / "tuned")
    peaks = job.gather(_peak(device) - bare)
    if job.rank == 0:
        (folder / name).write_text(json.dumps(peaks))


if __name__ == "__main__":
    if sys.argv[1] == "make":
        _llama(_LARGE).save_pretrained(Path(sys.argv[2], "model"), max_shard_size="500MB")
    else:
        _fine_tune(sys.argv[1], Path(sys.argv[2]), own_device(sys.argv[3]))

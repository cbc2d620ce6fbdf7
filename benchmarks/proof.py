"""What the proofs cost a Llama on two ranks: their share of 1,000 steps, and each rank's memory."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import hvtrain
from benchmarks.llama import _llama, _peak
from benchmarks.measures import Measure
from benchmarks.workload import own_device
from hvtrain.devices.patching import intercepted
from hvtrain.training.proving import Proving

STEPS = 1000
# Small, so that the steps take about two minutes.
_TIMED = {"vocab_size": 2048, "hidden_size": 192, "intermediate_size": 512}
_TIMED |= {"num_hidden_layers": 4, "num_attention_heads": 4}
# With a real vocabulary, since logits are the largest tensor of a step and of a proof.
_WEIGHED = {"vocab_size": 32000, "hidden_size": 512, "intermediate_size": 1408}
_WEIGHED |= {"num_hidden_layers": 8, "num_attention_heads": 8}


def proof_measures(kind: str) -> list[Measure]:
    in_proofs, in_all = max(_launch("time", kind))
    proved, unproved = _launch("proved", kind), _launch("unproved", kind)
    memory = max(ours / theirs for ours, theirs in zip(proved, unproved, strict=True))
    return [
        Measure("Time in proofs", f"all of {STEPS:,} steps", [in_proofs / in_all] * 2, 0.02),
        Measure("Peak memory, worst rank", "prove=False", [memory] * 2, 1.1),
    ]


def _launch(job: str, kind: str) -> list[Any]:
    """Each rank's figures."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures")
        subprocess.run([*torchrun, "-m", __name__, job, path, kind], check=True)
        return json.loads(path.read_bytes())


def _train(
    model: Any, device: torch.device, shape: tuple[int, int], steps: int, prove: bool
) -> float:
    """The seconds that the steps take."""
    pipe = hvtrain.Pipeline(model, [device], prove=prove)
    trainer = hvtrain.Trainer(pipe, torch.optim.AdamW(pipe.parameters(), lr=1e-4))
    batches = torch.randint(model.config.vocab_size, (steps, *shape))
    began = time.perf_counter()
    for ids in batches:
        trainer.step({"input_ids": ids, "labels": ids})
    return time.perf_counter() - began


def _seconds(device: torch.device) -> list[float]:
    """Those in the proofs and in all. A rank that waits for the other's proof is in it too."""
    spent = []

    def timed(original: Any, *arguments: Any) -> Any:
        began = time.perf_counter()
        result = original(*arguments)
        spent.append(time.perf_counter() - began)
        return result

    with intercepted(Proving, "prepare", timed), intercepted(Proving, "changes_the_step", timed):
        in_all = _train(_llama(_TIMED), device, (8, 32), STEPS, prove=True)
    return [sum(spent), in_all]


def _bytes(device: torch.device, prove: bool) -> int:
    """The peak above that of a process that has only imported and joined."""
    _llama(_TIMED)  # for its imports
    bare = _peak(device)
    _train(_llama(_WEIGHED), device, (8, 128), 4, prove)
    return _peak(device) - bare


if __name__ == "__main__":
    name, output, kind = sys.argv[1:]
    job = hvtrain.init(stages=2)
    device = own_device(kind)
    figures = job.gather(_seconds(device) if name == "time" else _bytes(device, name == "proved"))
    if job.rank == 0:
        print(f"{name}: {figures}", file=sys.stderr)
        Path(output).write_text(json.dumps(figures))

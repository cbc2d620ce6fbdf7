"""One rank runs out of memory in the backward pass of a long batch, and the job carries on.

    horovodrun -np 2 python examples/faults/out_of_memory.py [OUTPUT_DIR]

The verdict is `out-of-memory`, and is not fatal: all ranks try again in smaller micro-batches.
A hook imitates the full device.
"""

import sys

import torch
from torch import Tensor, nn

import hvtrain

ROOM = 64  # tokens in a micro-batch


def allocate(_module: nn.Module, gradients: tuple[Tensor, ...]) -> None:
    if gradients[0].shape[:2].numel() > ROOM:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


output_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/faults/out_of_memory"
job = hvtrain.init()
torch.manual_seed(job.rank)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
model[2].register_full_backward_pre_hook(allocate)
pipe = hvtrain.Pipeline(model, devices=["cpu", "cpu"], split=["2"], microbatches=2)
optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
trainer = hvtrain.Trainer(pipe, optimizer, nn.functional.mse_loss, output_dir=output_dir)

for step in (1, 2, 3):
    length = 32 if (step, job.rank) == (2, job.size - 1) else 16
    result = trainer.step(torch.randn(8, length, 8), torch.randn(8, length, 1))
    if job.rank == 0:
        print(f"step {result.step}: loss {result.loss:.3f}, skipped: {result.skipped}", flush=True)

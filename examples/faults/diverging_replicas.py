"""The ranks' gradient norms differ a little, because the loop reduces one micro-batch too early.

    horovodrun -np 2 python examples/faults/diverging_replicas.py [OUTPUT_DIR]

The verdict is `replica-divergence`, at step 3, the first that has a leftover micro-batch.
"""

import sys

import horovod.torch as hvd
import torch
from torch import nn

import hvtrain

ACCUMULATE = 2

output_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/faults/diverging_replicas"
hvd.init()
torch.manual_seed(hvd.rank())
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

try:
    with hvtrain.watch(model, optimizer, output_dir):
        for microbatches in (2, 2, 3, 2, 2):
            optimizer.zero_grad()
            for number in range(1, microbatches + 1):
                model(torch.randn(4, 8)).square().mean().backward()
                if number == ACCUMULATE:  # the mistake: it should be `number == microbatches`
                    for name, parameter in model.named_parameters():
                        hvd.allreduce_(parameter.grad, name=name)
            optimizer.step()
except hvtrain.TrainingFault as fault:
    sys.exit(str(fault))

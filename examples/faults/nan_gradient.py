"""Every rank's gradient norm is NaN, which looks like an overflow or a disagreement between ranks.

    horovodrun -np 2 python examples/faults/nan_gradient.py [OUTPUT_DIR]

The verdict is `nonfinite-backward`: on rank 1, module 'length' takes the square root of zero.
"""

import sys

import horovod.torch as hvd
import torch
from torch import Tensor, nn

import hvtrain
from hvtrain import amp


class Length(nn.Module):
    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"length": (x * x).sum(1).sqrt(), "vector": x}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.length = nn.Linear(8, 8, bias=False), Length()

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return self.length(self.project(x))


output_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/faults/nan_gradient"
hvd.init()
torch.manual_seed(hvd.rank())
model = Model()
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
model, optimizer = amp.initialize(model, optimizer, opt_level="O2", verbosity=0)

try:
    with hvtrain.watch(model, optimizer, output_dir):
        for _ in range(100):
            batch = torch.randn(4, 8)
            if hvd.rank() == 1:
                batch[-1] = 0  # a row of padding
            optimizer.zero_grad()
            with amp.scale_loss(model(batch)["length"].mean(), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
except hvtrain.TrainingFault as fault:
    sys.exit(str(fault))

"""A model that is fine on one device gives NaN on two, because the link between them is broken.

    python examples/faults/broken_link.py [OUTPUT_DIR]

The verdict is `transfer-corrupt`. The devices are simulated, and the fault is imitated.
"""

import sys

import torch
from torch import Tensor, nn

import hvtrain
from hvtrain.devices.simulated import SimulatedDevice

output_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/faults/broken_link"
healthy_copy = SimulatedDevice.copy_from


def broken_copy(target: SimulatedDevice, tensor: Tensor, source: SimulatedDevice) -> Tensor:
    """Peer-to-peer copies from the first device deliver garbage, as they can behind an IOMMU."""
    copy = healthy_copy(target, tensor, source)
    if source.name == "cpu:0":
        target.current_stream().synchronize()
        copy[0, 0] = torch.nan
    return copy


def train(**options: object) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    pipe = hvtrain.Pipeline(model, devices=["cpu", "cpu"], split=["2"], microbatches=2, **options)
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
    trainer = hvtrain.Trainer(pipe, optimizer, nn.functional.mse_loss, output_dir=output_dir)
    print(f"loss {trainer.step(torch.randn(8, 8), torch.randn(8, 1)).loss:.3f}")


SimulatedDevice.copy_from = broken_copy
print("With the link staged through the host, which is the remedy:")
train(through_host=[(0, 1)])
print("With the link as it is:", flush=True)
try:
    train()
except hvtrain.TrainingFault as fault:
    sys.exit(str(fault))

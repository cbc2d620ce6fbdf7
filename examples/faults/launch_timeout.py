"""A kernel times out, and the error surfaces later, at a call that has nothing to do with it.

    python examples/faults/launch_timeout.py [OUTPUT_DIR]

The verdict is `device-error`, at the forward pass of stage 1, micro-batch 2. The devices are
simulated, and the fault is imitated.
"""

import sys

import torch
from torch import nn

import hvtrain
from hvtrain.devices.streams import SimulatedEvent, SimulatedStream

output_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/faults/launch_timeout"
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
launches = []
model[2].register_forward_hook(lambda *_: launches.append(None))
record_event = SimulatedStream.record_event


def time_out() -> None:
    raise torch.AcceleratorError("CUDA error: the launch timed out and was terminated")


def record_on_a_failing_device(stream: SimulatedStream) -> SimulatedEvent:
    """The third launch never ends. The host hears of it only when it next waits for the device."""
    event = record_event(stream)
    if len(launches) >= 3:
        event.query, event.synchronize = lambda: False, time_out
    return event


SimulatedStream.record_event = record_on_a_failing_device
pipe = hvtrain.Pipeline(model, devices=["cpu", "cpu"], split=["2"], microbatches=4)
optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
trainer = hvtrain.Trainer(pipe, optimizer, nn.functional.mse_loss, output_dir=output_dir)
try:
    trainer.step(torch.randn(8, 8), torch.randn(8, 1))
except hvtrain.TrainingFault:
    sys.exit(1)  # the verdict has been logged

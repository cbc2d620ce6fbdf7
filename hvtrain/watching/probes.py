"""Where the user's tensors live, and measurements that stay there until the step's one read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvtrain.devices.base import Device, Stream
from hvtrain.devices.choose import device_of
from hvtrain.devices.foreach import grouped, norms_of
from hvtrain.internals import no_dispatch_modes, no_function_modes
from hvtrain.trace.boundaries import has_norm
from hvtrain.trace.readout import Readings, Readout
from hvtrain.weights.weight import local


class Stages:
    """A stage is one of the model's devices, in the order of its parameters."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.devices = list(dict.fromkeys(device_of(local(p)) for p in model.parameters()))

    def of_device(self, device: Device) -> int | None:
        spread = len(self.devices) > 1 and device in self.devices
        if spread:
            return self.devices.index(device)
        return None

    def of_module(self, name: str | None) -> int | None:
        """A module without parameters is where its nearest parent's all are, if on one device."""
        while name:
            own = (
                p for key, p in self._model.named_parameters() if f"{key}.".startswith(name + ".")
            )
            if devices := {device_of(local(parameter)) for parameter in own}:
                if len(devices) == 1:
                    return self.of_device(devices.pop())
                return None
            name = name.rpartition(".")[0]
        return None


@contextmanager
def unobserved() -> Iterator[None]:
    """Keeps a measurement from autograd, from the race checker and from the user's own modes."""
    with no_dispatch_modes(), no_function_modes(), torch.no_grad():
        yield


class Probe(NamedTuple):
    device: Device
    stream: Stream
    scalar: Tensor

    @classmethod
    def on(cls, device: Device, scalar: Tensor) -> "Probe":
        return cls(device, device.current_stream(), scalar)

    def read(self, readout: Readout) -> Readings:
        current = self.device.current_stream()
        if self.stream != current:  # it was taken on one of the user's streams
            current.wait_event(self.stream.record_event())
        return readout.add(self.device, [self.scalar])


def gradient_norms(parameters: Iterable[Tensor]) -> list[Probe]:
    """One norm for each device and type. It is not finite if any element is not."""
    gradients = (local(p.grad) for p in parameters if p.grad is not None and has_norm(p.grad))
    return [
        Probe.on(device_of(alike[0]), torch.linalg.vector_norm(norms_of(alike)))
        for alike in grouped(gradients)
    ]

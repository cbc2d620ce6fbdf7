"""Where the user's tensors live, and measurements that stay there until the step's one read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from hvtrain.devices.base import Device, Stream
from hvtrain.devices.cuda import CudaDevice
from hvtrain.devices.memory import allocation_of
from hvtrain.devices.simulated import SimulatedDevice
from hvtrain.trace.boundaries import has_range
from hvtrain.trace.readout import Readings, Readout

HOST = SimulatedDevice(0)
HOST.name = "cpu"
_gpu = cache(CudaDevice)


def home(tensor: Tensor) -> Device:
    if tensor.is_cuda:
        return _gpu(tensor.device.index)
    allocation = allocation_of(tensor)
    return HOST if allocation is None or allocation.device.name == "host" else allocation.device


class Stages:
    """A stage is one of the model's devices, in the order of its parameters."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.devices = list(dict.fromkeys(home(parameter) for parameter in model.parameters()))

    def of_device(self, device: Device) -> int | None:
        spread = len(self.devices) > 1 and device in self.devices
        return self.devices.index(device) if spread else None

    def of_module(self, name: str | None) -> int | None:
        """A module without parameters is where its nearest parent's all are, if on one device."""
        while name:
            own = (
                p for key, p in self._model.named_parameters() if f"{key}.".startswith(name + ".")
            )
            if devices := {home(parameter) for parameter in own}:
                return self.of_device(devices.pop()) if len(devices) == 1 else None
            name = name.rpartition(".")[0]
        return None


@contextmanager
def unobserved() -> Iterator[None]:
    """Keeps a measurement from autograd, from the race checker and from the user's own modes."""
    # Only the modes: a subclass such as a jagged tensor crashes without its own dispatch.
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with modes, torch._C.DisableTorchFunction(), torch.no_grad():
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
    alike: dict[tuple[Device, torch.dtype], list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and has_range(gradient):
            dense = gradient._values() if gradient.is_sparse else gradient
            alike[home(parameter), gradient.dtype].append(dense)
    probes = []
    for (device, dtype), gradients in alike.items():
        norms = torch._foreach_norm(gradients, 2, torch.promote_types(dtype, torch.float32))
        probes.append(Probe.on(device, torch.linalg.vector_norm(torch.stack(norms))))
    return probes

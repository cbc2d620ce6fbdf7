"""Simulated devices for a model that is placed by hand, with `.to("cpu:1")`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hvtrain.devices.checker import checking
from hvtrain.devices.memory import allocate, allocation_of
from hvtrain.devices.patching import intercepted
from hvtrain.devices.simulated import SimulatedDevice
from hvtrain.errors import InputError, require_count


@contextmanager
def simulate(count: int) -> Iterator[list[SimulatedDevice]]:
    """In this block `.to("cpu:N")` really moves a tensor or a module, under the race checker."""
    require_count("count", count)
    devices = [SimulatedDevice(index) for index in range(count)]
    with checking(), intercepted(Tensor, "to", partial(_to, devices)):
        yield devices


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Any, target: SimulatedDevice) -> Tensor:
        ctx.source = source
        return target.upload(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.source.upload(gradient) if ctx.source else gradient, None, None


def _to(
    devices: list[SimulatedDevice], to: Callable[..., Tensor], tensor: Tensor, *args: Any, **kw: Any
) -> Tensor:
    if kw.get("copy"):
        return to(tensor, *args, **kw)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kw)
    allocation = allocation_of(tensor)
    source = allocation.device if allocation else None
    if device is None or device.type != "cpu":
        return to(tensor, *args, **kw)
    tensor = to(tensor, dtype or tensor.dtype)
    if device.index is None:
        return _start_copy_to_host(tensor, source) if source and non_blocking else tensor
    if device.index >= len(devices):
        raise InputError(f"{device} does not exist; call simulate({device.index + 1}).")
    target = devices[device.index]
    return tensor if source is target else _Move.apply(tensor, source, target)


def _start_copy_to_host(tensor: Tensor, source: SimulatedDevice) -> Tensor:
    """The host is one more device here, whose stream waits for nothing."""
    host, copy = (
        SimulatedDevice(0),
        source.host_buffer(tensor.nbytes).view(tensor.dtype).view(tensor.shape),
    )
    source.copy_to_host(tensor.detach(), copy)
    host.name = host.current_stream().name = "host"
    allocation = allocate(copy, host, host.current_stream(), "copy")
    allocation.access(source.current_stream(), "a non-blocking copy to the host", write=True)
    return copy

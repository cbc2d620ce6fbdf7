"""A torch-function mode that brings every operand to one device before an operation runs."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TENSOR: Any = Tensor
_DEVICE = _TENSOR.device.__get__
_PROPERTIES = ("shape", "dtype", "ndim", "layout", "requires_grad", "is_cuda", "is_nested")
_METHODS = ("size", "dim", "numel", "is_floating_point", "is_complex", "__len__", "__hash__")
# These read no element, so they need no transfer.
_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES]
    + [getattr(Tensor, name) for name in _METHODS]
    + [torch.is_floating_point, torch.numel]
)


class Destination(Protocol):
    device: torch.device

    def localise(self, tensor: Tensor) -> Tensor: ...

    def adopt(self, result: Any) -> None:
        """Take note of what an operation returned."""


class Relocation(TorchFunctionMode):
    def __init__(self, destination: Destination) -> None:
        super().__init__()
        self.destination = destination

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return func(*args, **(kwargs or {}))
        destination = self.destination
        if func == _DEVICE:
            # In a survey the weights are still on the host, and are fetched as they are used.
            is_weight = isinstance(args[0], torch.nn.Parameter)
            return destination.device if is_weight else retarget(func(*args), destination.device)
        args = localise_all(args, destination)
        if kwargs:
            kwargs = {key: _localise(value, destination) for key, value in kwargs.items()}
            if isinstance(kwargs.get("device"), str):
                kwargs["device"] = retarget(torch.device(kwargs["device"]), destination.device)
            result = func(*args, **kwargs)
        else:
            result = func(*args)
        destination.adopt(result)
        return result


def localise_all(values: Any, destination: Destination) -> list[Any]:
    return [_localise(value, destination) for value in values]


def retarget(named: torch.device, current: torch.device) -> torch.device:
    """A model that remembers `x.device` from an earlier stage means "where I am running"."""
    return current if named.type == current.type else named


def _localise(value: Any, destination: Destination) -> Any:
    if isinstance(value, Tensor):
        return destination.localise(value)
    kind = type(value)
    if kind is tuple or kind is list:
        return kind(localise_all(value, destination))
    if kind is torch.device:
        return retarget(value, destination.device)
    if kind is slice:
        return slice(*localise_all((value.start, value.stop, value.step), destination))
    return value

"""A torch-function mode that brings every operand to one device before an operation runs."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hvtrain.tree import ATOMS

_TENSOR: Any = Tensor
DEVICE = _TENSOR.device.__get__
_PROPERTIES = ("shape", "dtype", "ndim", "layout", "requires_grad", "is_cuda", "is_nested")
_METHODS = ("size", "dim", "numel", "is_floating_point", "is_complex", "__len__", "__hash__")
# These read no element, so they need no transfer.
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES]
    + [getattr(Tensor, name) for name in _METHODS]
    + [torch.is_floating_point, torch.numel]
)
FREEZING = {Tensor.requires_grad_, _TENSOR.requires_grad.__set__, _TENSOR.is_leaf.__get__}
_ON_THE_GRAPH = frozenset({Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad})


class Destination(Protocol):
    device: torch.device

    def localise(self, tensor: Tensor) -> Tensor: ...

    def graph_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a call that is about a tensor's whole gradient, of which a copy gets only a part."""

    def adopt(self, result: Any) -> None:
        """Take note of what an operation returned."""


class Relocation(TorchFunctionMode):
    def __init__(self, destination: Destination) -> None:
        super().__init__()
        self.destination = destination

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA:
            return func(*args, **(kwargs or {}))
        if func in FREEZING and isinstance(args[0], torch.nn.Parameter):
            return func(*args, **(kwargs or {}))  # as peft does to all adapters; this is no use
        destination = self.destination
        if func == DEVICE:
            # In a profile the weights are still on the host, and are fetched as they are used.
            if isinstance(args[0], torch.nn.Parameter):
                return destination.device
            return retarget(func(*args), destination.device)
        if func in _ON_THE_GRAPH:
            return destination.graph_call(func, args, kwargs or {})
        args = _localise_all(args, destination)
        if kwargs:
            kwargs = dict(zip(kwargs, _localise_all(kwargs.values(), destination), strict=True))
            if isinstance(kwargs.get("device"), str):
                kwargs["device"] = retarget(torch.device(kwargs["device"]), destination.device)
            result = func(*args, **kwargs)
        else:
            result = func(*args)
        destination.adopt(result)
        return result


def retarget(named: torch.device, current: torch.device) -> torch.device:
    """A model that remembers `x.device` from an earlier stage means "where I am running"."""
    if named.type == current.type:
        return current
    return named


def _localise_all(values: Any, destination: Destination) -> list[Any]:
    # One loop with no call for each value, because this runs for every operation.
    local = list(values)
    for index, value in enumerate(local):
        if (kind := type(value)) in ATOMS:
            continue
        if isinstance(value, Tensor):
            local[index] = destination.localise(value)
        elif kind is tuple or kind is list:
            local[index] = kind(_localise_all(value, destination))
        elif kind is torch.device:
            local[index] = retarget(value, destination.device)
        elif kind is slice:
            local[index] = slice(*_localise_all((value.start, value.stop, value.step), destination))
    return local

"""Counts the floating-point operations of a forward pass: those of its matrix products."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hvtrain.internals import (
    ATTENTION_OPERATOR_PREFIX,
    LOOKUP_OPERATORS,
    PRODUCT_OPERATORS,
    TorchDispatchMode,
)
from hvtrain.tree import map_tensors


class OperationCounter(TorchDispatchMode):
    """With `skips`, a product on the CPU gives zeros, so that counting a large model is quick."""

    def __init__(self, *, skips: bool = False) -> None:
        super().__init__()
        self._skips = skips
        self.operations = 0
        self.lookups = 0  # of rows in a table, which cost next to nothing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        is_attention = name.startswith(ATTENTION_OPERATOR_PREFIX)
        if name in LOOKUP_OPERATORS:
            self.lookups += 1
        if not (is_attention or name == "convolution" or name in PRODUCT_OPERATORS):
            return func(*args, **kwargs)

        if self._skips and args[0].is_cpu and "out" not in kwargs:
            result = _zeros_from(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if is_attention:
            query, key = args[:2]
            self.operations += 4 * query.numel() * key.size(-2)
        elif name == "convolution":
            self.operations += 2 * result.numel() * args[1].shape[1:].numel()
        else:
            left = args[PRODUCT_OPERATORS[name]]
            self.operations += 2 * result.numel() * left.size(-1)
        return result


def _zeros_from(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    on_meta = map_tensors(partial(torch.empty_like, device="meta"), (args, kwargs))
    try:
        shaped = func(*on_meta[0], **on_meta[1])
    except RuntimeError:  # a kernel for the meta device may ask more than the CPU's does
        return func(*args, **kwargs)
    return map_tensors(_zeros_on_host, shaped)


def _zeros_on_host(shaped: Tensor) -> Tensor:
    return torch.zeros_like(shaped, device="cpu")

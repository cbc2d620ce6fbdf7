"""The one autograd function: a sum over the tensor ranks, in one of the two passes."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from hvtrain.internals import no_dispatch


class Summing(Protocol):
    """The tensor ranks, or what plays them in a trial."""

    size: int

    @property
    def place(self) -> int: ...

    def add_up(self, tensor: Tensor) -> None: ...


def summed(tensor: Tensor, *, group: Summing, in_backward: bool = False) -> Tensor:
    """The sum of each rank's `tensor`; or, `in_backward`, itself with its gradient summed.

    A mode sees this as one call, so a later stage that reads it from the log does not communicate.
    """
    if has_torch_function((tensor,)):
        return handle_torch_function(
            summed, (tensor,), tensor, group=group, in_backward=in_backward
        )
    return _Sum.apply(tensor, group, in_backward)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Summing, in_backward: bool) -> Tensor:
        ctx.group = group
        ctx.in_backward = in_backward
        if in_backward:
            return tensor.view_as(tensor)
        total = tensor.clone(memory_format=torch.contiguous_format)
        with no_dispatch():  # to a probe, the library's work is part of the copy above
            group.add_up(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        """Each of the two is the other's derivative."""
        if ctx.in_backward or torch.is_grad_enabled():
            gradient = _Sum.apply(gradient, ctx.group, not ctx.in_backward)
        return gradient, None, None

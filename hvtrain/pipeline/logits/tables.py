"""A large table's gradient, without a second tensor of its size for each micro-batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.devices.patching import intercepted
from hvtrain.internals import (
    current_function_mode,
    gradient_hooks,
    inside_functorch,
    will_compute_gradient,
)

LARGE_TABLE = 2**22  # elements


def can_add_in_place(weight: Tensor) -> bool:
    """Whether the backward pass that is running only adds the weight's gradient to its `.grad`."""
    if not (weight.requires_grad and weight.is_leaf) or weight.grad is None:
        return False
    if weight.grad.is_sparse or gradient_hooks(weight):
        return False
    return will_compute_gradient(weight, if_captured=False)


def no_gradient(weight: Tensor) -> Tensor:
    """For one that was added in place. Autograd must still get one, to call the weight's hooks."""
    return weight.new_zeros(()).expand_as(weight)


def has_large_table_on_cpu(model: nn.Module) -> bool:
    """A card fills a table's gradient in no time, and would add single rows in no fixed order."""
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return any(_is_large_on_cpu(table.weight) for table in tables)


def adding_rows() -> AbstractContextManager[Any]:
    """In this block, a look-up's backward pass touches only the rows that were looked up."""
    # `functional.embedding` calls this below any mode, so no mode sees a difference.
    return intercepted(torch, "embedding", _look_up)


def _is_large_on_cpu(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.numel() >= LARGE_TABLE


def _look_up(embedding: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if torch.compiler.is_compiling() or inside_functorch() or current_function_mode() is not None:
        return embedding(*args, **kwargs)
    if len(args) == 5 and not any(args[3:]):  # neither scaled by frequency, nor sparse already
        weight, ids, padding = args[:3]
        if _is_large_on_cpu(weight) and not ids.is_nested:
            return _Lookup.apply(embedding, weight, ids, padding)
    return embedding(*args, **kwargs)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, embedding: Any, weight: Tensor, ids: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight = weight
        ctx.padding = padding
        # Not a view, as the operator's result is, or the model could not edit it in place.
        return embedding(weight, ids, padding).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        [ids] = ctx.saved_tensors
        weight = ctx.weight
        if torch.is_grad_enabled() or not can_add_in_place(weight):
            settings = len(weight), ctx.padding, False, False
            return None, torch.ops.aten.embedding_backward(gradient, ids, *settings), None, None
        ids = ids.flatten()
        rows = gradient.reshape(len(ids), weight.size(1))
        weight.grad.index_add_(0, ids, rows.masked_fill(ids[:, None] == ctx.padding, 0))
        return None, no_gradient(weight), None, None

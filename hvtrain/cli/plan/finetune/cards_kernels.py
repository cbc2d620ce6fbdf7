"""Where a GPU keeps other tensors for the backward pass than a CPU, do as the GPU does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain.internals import efficient_attention
from hvtrain.pipeline.logits.cross_entropy import PART_ELEMENTS
from hvtrain.pipeline.logits.deferred import Deferred
from hvtrain.tree import flatten, map_tensors
from hvtrain.weights.levels import widen
from hvtrain.weights.quantised import layers_in_4bit

# Autocast runs these in float32 on a GPU, and leaves them alone on a CPU.
_IN_FLOAT32 = {
    *("layer_norm", "group_norm", "rms_norm", "softmax", "log_softmax", "softplus"),
    *("pow", "__pow__", "rsqrt", "exp", "log", "sum", "cumsum", "norm"),
}


@contextmanager
def cards_kernels(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(PART_ELEMENTS.update, cpu=PART_ELEMENTS["cpu"])
        PART_ELEMENTS["cpu"] = PART_ELEMENTS["cuda"]
        for layer in layers_in_4bit(model):
            vars(layer)["forward"] = partial(
                _in_4_bits, layer.quant_state.shape, layer.compute_dtype
            )
            stack.callback(vars(layer).pop, "forward")
        stack.enter_context(_Kernels())
        yield


class _Kernels(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if func is nn.functional.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask is of bytes
        is_widened = getattr(func, "__name__", "") in _IN_FLOAT32
        if is_widened and torch.is_autocast_enabled("cpu") and not _has_deferred(args):
            args, kwargs = map_tensors(widen, (args, kwargs))
        return func(*args, **kwargs)


def _has_deferred(args: Any) -> bool:
    return any(isinstance(tensor, Deferred) for tensor in flatten(args)[0])


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **_: Any
) -> Tensor:
    """The fused kernel that takes a mask. It keeps no scores."""
    dtype = query.dtype
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
    bias = None
    if attn_mask is not None:
        bias = attn_mask.to(dtype).expand(*query.shape[:3], key.size(2))
    if key.size(1) != query.size(1):
        key = key.repeat_interleave(query.size(1) // key.size(1), 1)
        value = value.repeat_interleave(query.size(1) // value.size(1), 1)
    return efficient_attention(query.to(dtype), key.to(dtype), value.to(dtype), bias, True)[0]


def _in_4_bits(shape: torch.Size, dtype: torch.dtype, hidden: Tensor) -> Tensor:
    return _Unpacked.apply(hidden.to(dtype), shape).to(hidden.dtype)


class _Unpacked(torch.autograd.Function):
    """bitsandbytes unpacks the whole weight for each product, and keeps only the packed one."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, shape: torch.Size) -> Tensor:
        ctx.shape = shape
        return hidden @ hidden.new_empty(shape).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient @ gradient.new_empty(ctx.shape), None

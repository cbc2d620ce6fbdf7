"""Tensors that take no memory, and a mode that runs a model on them and computes no number.

They are plain CPU tensors over pages that are never written. So autocast, deferred logits and the
model's own tests of its inputs treat them as in training, as they would not meta or fake tensors.
Token ids and masks are really computed, since a model's path depends on them.
"""

import mmap
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hvtrain.internals import TorchDispatchMode
from hvtrain.tree import flatten, map_tensors, unflatten

_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, with which a mapping may be larger than the memory
_MOST_COMPUTED = 2**22  # elements

# Called with a new tensor's bytes. What it returns is called when they are freed.
Listener = Callable[[int], Callable[[], None]]


def hollow_like(shaped: Tensor, listener: Listener | None = None) -> Tensor:
    size = shaped.untyped_storage().nbytes()
    if not size:
        return torch.empty_like(shaped, device="cpu")
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    if listener is not None:
        weakref.finalize(pages, listener(size))
    flat = torch.frombuffer(pages, dtype=shaped.dtype)
    # Not a view, which autograd would treat differently from an operator's result.
    return flat.new_empty(0).set_(flat.untyped_storage(), 0, shaped.shape, shaped.stride())


class Hollow(TorchDispatchMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        operands, structure = flatten((args, kwargs))
        shapes = [_on_meta(tensor) for tensor in operands]
        meta_args, meta_kwargs = unflatten(shapes, structure)
        if meta_kwargs.get("device") is not None:
            meta_kwargs["device"] = torch.device("meta")
        try:
            shaped = func(*meta_args, **meta_kwargs)
        except (RuntimeError, NotImplementedError):
            if not all(tensor.numel() <= _MOST_COMPUTED for tensor in operands):
                raise
            return func(*args, **kwargs)  # its result depends on values, as that of `nonzero` does
        results, _ = flatten(shaped)
        if not results or all(map(_is_worth_computing, (*operands, *results))):
            return func(*args, **kwargs)
        edited = {id(shape): operand for shape, operand in zip(shapes, operands, strict=True)}
        storages = {shape.untyped_storage() for shape in shapes}
        if any(r.untyped_storage() in storages and id(r) not in edited for r in results):
            return func(*args, **kwargs)  # a view that its schema does not declare
        return map_tensors(partial(self._result_for, edited), shaped)

    def _result_for(self, edited: dict[int, Tensor], shaped: Tensor) -> Tensor:
        if id(shaped) in edited:
            return edited[id(shaped)]
        return hollow_like(shaped, self._listener)


class HollowIn4Bits(TorchDispatchMode):
    """Leaves out only bitsandbytes' operators, which take minutes for a large model on a CPU."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "bitsandbytes":
            return func(*args, **kwargs)
        args, kwargs = map_tensors(_on_meta, (args, kwargs))
        return map_tensors(hollow_like, func(*args, **kwargs))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _is_worth_computing(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return tensor.dim() == 0
    return tensor.numel() <= _MOST_COMPUTED

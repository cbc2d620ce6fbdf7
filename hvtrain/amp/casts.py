"""O1's casts: PyTorch's autocast, and apex's ways to overrule it for one function."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import reduce, wraps
from typing import Any

import torch
from torch import Tensor

from hvtrain.errors import InputError
from hvtrain.tree import flatten, unflatten

Function = Callable[..., Any]

_disabled = ContextVar("casts_disabled", default=False)


class Casting:
    dtype: torch.dtype | None = None  # set by `initialize` at a level that casts operations


@contextmanager
def autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """For every type of device, since a model may span them."""
    with _autocast_all(None if _disabled.get() else dtype):
        yield


@contextmanager
def disable_casts() -> Iterator[None]:
    """Operations in this block run in the types of their operands."""
    token = _disabled.set(True)
    try:
        with _autocast_all(None):
            yield
    finally:
        _disabled.reset(token)


def half_function(function: Function) -> Function:
    """Under O1, call `function` with its floating tensors in half precision."""
    return _casting(function, lambda half, _: half)


def float_function(function: Function) -> Function:
    """Under O1, call `function` with its floating tensors in float32."""
    return _casting(function, lambda *_: torch.float32)


def promote_function(function: Function) -> Function:
    """Under O1, call `function` with its floating tensors in the widest of their types."""
    return _casting(function, lambda _, found: reduce(torch.promote_types, found))


def register_half_function(module: Any, name: str) -> None:
    _register(module, name, half_function)


def register_float_function(module: Any, name: str) -> None:
    _register(module, name, float_function)


def register_promote_function(module: Any, name: str) -> None:
    _register(module, name, promote_function)


def _register(module: Any, name: str, decorate: Callable[[Function], Function]) -> None:
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{module!r} has no function named {name!r}. Check the spelling.")
    setattr(module, name, decorate(function))


def _casting(
    function: Function, choose: Callable[[torch.dtype, list[torch.dtype]], torch.dtype]
) -> Function:
    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if Casting.dtype is None or _disabled.get():
            return function(*args, **kwargs)
        tensors, structure = flatten((args, kwargs))
        if found := [tensor.dtype for tensor in tensors if _is_castable(tensor)]:
            dtype = choose(Casting.dtype, found)
            args, kwargs = unflatten(
                [t.to(dtype) if _is_castable(t) else t for t in tensors], structure
            )
        with _autocast_all(None):  # it would undo the cast
            return function(*args, **kwargs)

    return wrapper


def _is_castable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64  # as in autocast


@contextmanager
def _autocast_all(dtype: torch.dtype | None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", dtype, enabled=dtype is not None))
        if torch.cuda.is_available():
            stack.enter_context(torch.autocast("cuda", dtype, enabled=dtype is not None))
        yield

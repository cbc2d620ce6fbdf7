"""What a loader with no `state_dict` carries from one epoch to the next, found in its attributes.

That is its own generators, and the counters and orders that have changed since it was first seen.
"""

import random
from collections.abc import Iterator
from operator import is_
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvtrain.randomness import STREAM_TYPES, set_state, state_of

_DEPTH = 6
_WIDEST_CONTAINER = 64
_LONGEST_ORDER = 2**22


class LoaderMemory:
    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._first: dict[str, Any] = {
            path: list(value) if isinstance(value, list) else _numbers(value, copy=True)
            for path, (_, _, value) in self._places().items()
        }

    def capture(self, *, orders: bool = True) -> dict[str, Any]:
        found = {}
        for path, (_, _, value) in self._places().items():
            first = self._first.get(path)
            if isinstance(value, STREAM_TYPES):
                found[path] = ["generator", state_of(value)]
            elif type(value) is int:
                found |= {} if type(first) is int and value == first else {path: ["count", value]}
            elif orders and (order := _new_order(first, value)) is not None:
                found[path] = ["order", order]
        return found

    def restore(self, saved: dict[str, Any]) -> None:
        """What does not fit is left, for the check of the first batches to notice."""
        for path, (table, key, value) in self._places().items():
            kind, state = saved.get(path, (None, None))
            first = self._first.get(path, ())
            if kind == "generator" and isinstance(value, STREAM_TYPES):
                set_state(value, state)
            elif kind == "count" and type(value) is int:
                table[key] = state
            elif kind == "order" and hasattr(first, "__len__") and len(first) == len(state):
                if isinstance(value, list):
                    value[:] = [first[index] for index in state.tolist()]
                elif len(value) == len(state):
                    value[:] = state if isinstance(value, Tensor) else state.numpy()

    def _places(self) -> dict[str, tuple[Any, Any, Any]]:
        return dict(_walk("loader", self.loader, _DEPTH, {id(self.loader)}))


def _walk(path: str, node: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Only through data sets, samplers and transforms: a loader may also refer to the model."""
    if isinstance(node, list | tuple | dict) and not hasattr(node, "__dict__"):
        few = node if len(node) <= _WIDEST_CONTAINER else ()
        table = few if isinstance(few, dict) else dict(enumerate(few))
        is_data = False
    else:
        table = getattr(node, "__dict__", {})
        is_data = _is_data(node)
    for key, value in list(table.items()):
        name = f"{path}.{key}"
        if isinstance(value, STREAM_TYPES):
            yield from (
                () if isinstance(value, random.SystemRandom) else [(name, (table, key, value))]
            )
            continue
        is_list = isinstance(value, list) and len(value) <= _LONGEST_ORDER
        if is_data and (is_list or _numbers(value) is not None):
            yield name, (table, key, value)
        is_closed = isinstance(value, _CLOSED) or id(value) in seen
        if depth and not is_closed and (_is_data(value) or callable(value)):
            seen.add(id(value))
            yield from _walk(name, value, depth - 1, seen)


_CLOSED = (str, bytes, type, ModuleType, Iterator, Tensor, np.ndarray, nn.Module)


def _is_data(value: Any) -> bool:
    return hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__")


def _numbers(value: Any, *, copy: bool = False) -> Any:
    """A whole number as it is, a vector of them as an array, and anything else as None."""
    if type(value) is Tensor and value.is_cpu and value.dtype in (torch.int32, torch.int64):
        value = value.numpy() if value.layout is torch.strided and not value.is_nested else None
    if type(value) is np.ndarray and value.dtype.kind == "i" and value.ndim == 1:
        return None if len(value) > _LONGEST_ORDER else value.copy() if copy else value
    return value if type(value) is int else None


def _new_order(first: Any, now: Any) -> Tensor | None:
    if isinstance(first, np.ndarray) and isinstance(numbers := _numbers(now), np.ndarray):
        return None if np.array_equal(first, numbers) else torch.from_numpy(numbers.copy())
    if isinstance(first, list) and isinstance(now, list) and len(first) == len(now):
        places = {} if all(map(is_, first, now)) else {id(item): n for n, item in enumerate(first)}
        if places and all(id(item) in places for item in now):
            return torch.tensor([places[id(item)] for item in now], device="cpu")
    return None

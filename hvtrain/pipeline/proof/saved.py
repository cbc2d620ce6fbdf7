"""Remembers what a trial may change, and puts it back.

That is the modules' attributes and buffers, the objects in a batch, every random stream, and what
the program's own hooks and loss function hold or name. So a hook that counts its calls, or a loss
that keeps a queue, is left as if the trial had never run.
"""

import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from queue import Queue
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvtrain.devices.base import Device
from hvtrain.internals import no_dispatch, no_function_modes, tensor_tables
from hvtrain.pipeline.unmodified.python_state import is_own
from hvtrain.tree import ATOMS, flatten

_CONTAINERS = {dict, OrderedDict, defaultdict, Counter, list, set, deque}
_OF_THREADS = (threading.Thread, threading.Condition, threading.Event, Queue)
_MOST_OPENED = 256  # items of one container; a longer one is put back, but not looked into
_LONGEST = 2**20  # items; a longer container is taken for a data set, which no call changes
_COPIED_BYTES = 2**20  # a larger tensor, unless it is a buffer, is copied only before a write


class Saved:
    """`roots` are modules and callables. Of `batch`, even a library's objects are looked into."""

    def __init__(self, roots: Iterable[Any], batch: Any, devices: Iterable[Device]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._variables: list[Callable[[], None]] = []
        self._values: dict[int, tuple[Tensor, Tensor]] = {}
        self._uncopied: dict[int, list[Tensor]] = {}  # by the address of their memory
        self._streams: list[Any] = [random, np.random]
        self._streams += [generator for device in devices for generator in device.generators()]
        # A pass works on copies of the batch's own tensors, so those need none here.
        self._seen: dict[int, Any] = {id(tensor): tensor for tensor in flatten(batch)[0]}
        self._walk([batch], opens_libraries=True)
        self._in_batch = len(self._containers)
        self._walk(roots, opens_libraries=False)
        self._states = [_state_of(stream) for stream in self._streams]

    def restore(self) -> None:
        for container, before in self._containers:
            if (container or before) and not _is_same(container, before):
                container.clear()
                if isinstance(container, dict | set):
                    container.update(before)
                else:
                    container.extend(before)
        for put_back in self._variables:
            put_back()
        for tensor, before in self._values.values():
            if (tensor.shape, tensor.dtype) != (before.shape, before.dtype):
                tensor.data = before.clone()
            elif not torch.equal(tensor, before):  # batch norm's updates leave no other sign
                tensor.data.copy_(before)
        for stream, state in zip(self._streams, self._states, strict=True):
            _set_state(stream, state)

    def before_write(self, tensor: Tensor) -> None:
        """Call this before an operation edits `tensor` in place."""
        with no_function_modes():
            for original in self._uncopied.pop(address_of(tensor), ()):
                self._copy(original)

    def has_drawn(self) -> bool:
        """Whether any random stream has moved."""
        with no_dispatch():  # bookkeeping on the host, of no concern to the race checker
            now = [_state_of(stream) for stream in self._streams]
            return not all(map(_is_same_state, now, self._states))

    def batch_has_changed(self) -> bool:
        return not all(_is_same(*pair) for pair in self._containers[: self._in_batch])

    def _walk(self, roots: Iterable[Any], *, opens_libraries: bool) -> None:
        pending = list(roots)
        while pending:
            value = pending.pop()
            if type(value) not in ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._open(value, opens_libraries)

    def _open(self, value: Any, opens_libraries: bool) -> Iterable[Any]:
        """Remember the value, and return what it holds."""
        if type(value) in _CONTAINERS or isinstance(value, tuple):
            return self._open_container(value)
        if isinstance(value, Tensor):
            self._note_tensor(value)
        elif isinstance(value, _STREAMS) and not isinstance(value, random.SystemRandom):
            self._streams.append(value)
        elif isinstance(value, FunctionType):
            if is_own(value.__module__):
                return self._open_function(value)
        elif isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        elif isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        elif not isinstance(value, type | ModuleType) and hasattr(value, "__dict__"):
            return self._open_object(value, opens_libraries)
        return ()

    def _open_container(self, value: Any) -> Iterable[Any]:
        if not value:  # as most of a module's tables of hooks are
            self._containers.append((value, ()))
            return ()
        if len(value) > _LONGEST:
            return ()
        items = value
        if isinstance(value, dict):
            items = value.values()
            self._containers.append((value, dict(value)))
        elif isinstance(value, set):
            self._containers.append((value, set(value)))
        elif not isinstance(value, tuple):
            self._containers.append((value, list(value)))
        if len(items) > _MOST_OPENED:
            return ()
        return list(items)

    def _open_object(self, value: Any, opens_libraries: bool) -> Iterable[Any]:
        is_the_programs = is_own(type(value).__module__)
        # What another thread may change meanwhile is left alone: a logger, or a prefetcher.
        is_simple = isinstance(value, nn.Module | SimpleNamespace)
        if not (is_the_programs or opens_libraries or is_simple):
            return ()
        held = [vars(value), *vars(value).values()]
        if not isinstance(value, nn.Module) and any(isinstance(v, _OF_THREADS) for v in held):
            return ()
        if isinstance(value, nn.Module):
            parameters, buffers = tensor_tables(value)
            for buffer in buffers.values():
                if buffer is not None:
                    self._copy(buffer)
            held += [*value.children(), *parameters.values()]
        if is_the_programs:
            held += [getattr(type(value), name, None) for name in ("forward", "__call__")]
        return held

    def _open_function(self, function: FunctionType) -> Iterator[Any]:
        names = function.__globals__
        for name in _names_in(function.__code__) & names.keys():
            self._variables.append(partial(names.__setitem__, name, names[name]))
            yield names[name]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                self._variables.append(partial(_fill, cell, cell.cell_contents))
                yield cell.cell_contents
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))

    def _note_tensor(self, tensor: Tensor) -> None:
        if not address_of(tensor):
            return
        if tensor.nbytes <= _COPIED_BYTES and not isinstance(tensor, nn.Parameter):
            self._copy(tensor)
        else:
            self._uncopied.setdefault(address_of(tensor), []).append(tensor)

    def _copy(self, tensor: Tensor) -> None:
        if address_of(tensor) and id(tensor) not in self._values:
            self._values[id(tensor)] = tensor, tensor.detach().clone()


def address_of(tensor: Tensor) -> int:
    """That of its memory; 0 if it has none of its own."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # a wrapper, such as vmap's
        return 0


_STREAMS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def _state_of(stream: Any) -> Any:
    if isinstance(stream, np.random.Generator):
        return stream.bit_generator.state
    if hasattr(stream, "getstate"):
        return stream.getstate()
    return stream.get_state()


def _set_state(stream: Any, state: Any) -> None:
    if isinstance(stream, np.random.Generator):
        stream.bit_generator.state = state
    elif hasattr(stream, "setstate"):
        stream.setstate(state)
    else:
        stream.set_state(state)


def _is_same_state(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, dict):
        return all(_is_same_state(first[key], second[key]) for key in first)
    if isinstance(first, tuple) and not isinstance(first[0], int):
        return all(map(_is_same_state, first, second))
    return first == second


def _is_same(container: Any, before: Any) -> bool:
    if len(container) != len(before):
        return False
    if isinstance(container, set):
        return container == set(before)
    if isinstance(container, dict):
        return all(key in before and before[key] is item for key, item in container.items())
    return all(item is old for item, old in zip(container, before, strict=True))


def _fill(cell: CellType, value: Any) -> None:
    cell.cell_contents = value


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))

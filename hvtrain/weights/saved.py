"""Remembers what a pass may change, and puts it back.

That is the modules' attributes and buffers, the objects in a batch, every random stream, and what
the program's own hooks and loss function hold or name. So a hook that counts its calls, or a loss
that keeps a queue, is left as if the pass had never run.
"""

import random
import sys
import sysconfig
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from queue import Queue
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.bits import address_of
from hvtrain.devices.base import Device
from hvtrain.devices.foreach import copy_all
from hvtrain.internals import no_dispatch, no_function_modes, tensor_tables
from hvtrain.randomness import PYTHON_STREAMS, STREAM_TYPES, Randomness, streams_of
from hvtrain.tree import ATOMS, flatten
from hvtrain.weights.slots import Slot

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)
_CONTAINERS = {dict, OrderedDict, defaultdict, Counter, list, set, deque}
_OF_THREADS = (threading.Thread, threading.Condition, threading.Event, Queue)
_MOST_OPENED = 256  # items of one container; a longer one is put back, but not looked into
_LONGEST = 2**20  # items; a longer container is taken for a data set, which no call changes
_COPIED_BYTES = 2**20  # a larger tensor, unless it is a buffer, is copied only before a write


class Saved:
    """`take` finds all that is within reach. Each step can afford only `take_buffers`."""

    def __init__(self) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._in_batch = 0  # how many of the first containers are the batch's
        self._variables: list[Callable[[], None]] = []
        self._buffers: list[tuple[Slot, Tensor, Tensor]] = []  # each with its tensor, and a copy
        self._values: dict[int, tuple[Tensor, Tensor]] = {}
        self._uncopied: dict[int, list[Tensor]] = {}  # by the address of their memory
        self._streams: list[Any] = [*PYTHON_STREAMS]
        self._randomness = Randomness(())
        self._seen: dict[int, Any] = {}

    @classmethod
    def take(cls, roots: Iterable[Any], devices: Iterable[Device], batch: Any = None) -> "Saved":
        """`roots` are modules and callables. Of `batch`, even a library's objects are opened."""
        saved = cls()
        saved._streams += streams_of(devices)
        # A pass works on copies of the batch's own tensors, so those need none here.
        saved._seen = {id(tensor): tensor for tensor in flatten(batch)[0]}
        saved._walk([batch], opens_libraries=True)
        saved._in_batch = len(saved._containers)
        saved._walk(roots, opens_libraries=False)
        saved._randomness = Randomness(saved._streams)
        return saved

    @torch.no_grad()
    def take_buffers(self, slots: list[Slot]) -> None:
        """Only these, and Python's randomness. The memory of the call before is used again."""
        earlier = {index: copy for index, (_, _, copy) in enumerate(self._buffers)}
        self._buffers = []
        copies = []
        tensors = []
        for index, slot in enumerate(slots):
            tensor = slot.tensor
            copy = earlier.pop(index, None)
            if copy is not None and _kind(copy) == _kind(tensor):
                copies.append(copy)
                tensors.append(tensor)
            else:
                copy = tensor.clone()
            self._buffers.append((slot, tensor, copy))
        copy_all(copies, tensors)
        self._randomness = Randomness(self._streams)

    def buffer(self, index: int) -> Tensor:
        """The value that one of those slots had."""
        return self._buffers[index][2]

    def restore(self) -> None:
        for slot, tensor, copy in self._buffers:
            slot.table[slot.key] = tensor
            if tensor.shape != copy.shape:  # it was resized in place, as an observer's is
                tensor.data = torch.empty_like(copy)
        # Changed or not, because to compare them would wait for the device.
        copy_all([tensor for _, tensor, _ in self._buffers], [copy for *_, copy in self._buffers])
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
        self._randomness.restore()

    def before_write(self, tensor: Tensor) -> None:
        """Call this before an operation edits `tensor` in place."""
        with no_function_modes():
            for original in self._uncopied.pop(address_of(tensor), ()):
                self._copy(original)

    def has_drawn(self) -> bool:
        """Whether any random stream has moved."""
        with no_dispatch():  # bookkeeping on the host, of no concern to the race checker
            return bool(self._randomness.drawn_from())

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
        elif isinstance(value, STREAM_TYPES) and not isinstance(value, random.SystemRandom):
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


@cache
def is_own(module_name: str | None) -> bool:
    """Whether the module is the program's, and not a library's."""
    if module_name == "__main__" or module_name not in sys.modules:
        return True
    path = getattr(sys.modules[module_name], "__file__", None)
    return path is not None and not path.startswith(_LIBRARIES) and "site-packages" not in path


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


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

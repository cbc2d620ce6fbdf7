"""Notices when `forward`, after a cut, changes a value that an earlier stage's block reads.

That stage leaves `forward` at the cut and never sees the change, and the log does not look inside
its blocks. So their code is searched for the globals, closures, attributes and keys that it reads.
"""

import dis
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from hvtrain.internals import version_of
from hvtrain.tree import ATOMS
from hvtrain.weights.saved import is_own

_LOADS = {"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}
_AFTER_A_STORED_KEY = {"STORE_SUBSCR", "COPY"}  # as in `table["key"] = 1` and `table["key"] += 1`
_FURTHEST = 4  # references, from a `forward` to a value that it reads

Getter = Callable[[], Any]


class _Names(NamedTuple):
    read: frozenset[str]
    stored: frozenset[str]


class StaleValues:
    """Those of one stage. Call `arrive` as its own part of `forward` begins, and then `leave`."""

    def __init__(self) -> None:
        self._blocks: set[nn.Module] = set()
        self._values: list[tuple[str, Getter]] = []
        self._on_arrival: list[Any] = []
        self._left: dict[int, Any] = {}  # what this stage's part made of those that it changed

    def arrive(self, earlier_blocks: set[nn.Module]) -> str | None:
        """The name of a value that only this stage's last call can have set, if there is one."""
        for index, state in self._left.items():
            name, get = self._values[index]
            if _state(get()) == state:
                return name
        self._left = {}
        if not earlier_blocks <= self._blocks:
            self._blocks |= earlier_blocks
            self._values = _values_read_by(self._blocks)
        self._on_arrival = [_state(get()) for _, get in self._values]
        return None

    def leave(self) -> None:
        for index, (_, get) in enumerate(self._values):
            state = _state(get())
            if state != self._on_arrival[index]:
                self._left[index] = state


def _values_read_by(blocks: set[nn.Module]) -> list[tuple[str, Getter]]:
    """But for those that the blocks also set, such as a counter or a table made on first use."""
    values: dict[tuple[int, str], Getter] = {}
    stored: set[str] = set()
    # Each holder comes with the names that the code which has reached it reads.
    pending: deque[tuple[Any, frozenset[str], int]] = deque()
    for block in blocks:
        pending.extend((module, frozenset({"forward"}), 0) for module in block.modules())
    seen = set()
    while pending:
        holder, names, depth = pending.popleft()
        if (id(holder), names) in seen or depth > _FURTHEST:
            continue
        seen.add((id(holder), names))
        if isinstance(holder, FunctionType):
            names, own_stores = _names_in(holder.__code__)
            stored |= own_stores
        for key, get in _entries(holder, names):
            value = get()
            if type(value) in ATOMS or isinstance(value, Tensor):
                values[key] = get
            elif not isinstance(value, FunctionType):
                pending.append((value, names, depth + 1))
            elif is_own(value.__globals__.get("__name__")):
                pending.append((value, frozenset(), depth + 1))
                if not isinstance(holder, FunctionType):  # a method reads its object too
                    pending.append((holder, _names_in(value.__code__).read, depth + 1))
    return [(name, get) for (_, name), get in values.items() if name not in stored]


def _entries(holder: Any, names: frozenset[str]) -> Iterator[tuple[tuple[int, str], Getter]]:
    """Those that have these names, each by the id of what holds it and its name."""
    if isinstance(holder, FunctionType):
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            yield (id(cell), name), partial(_contents, cell)
        holder = holder.__globals__
    if isinstance(holder, dict):
        for name in names & holder.keys():
            yield (id(holder), name), partial(holder.get, name)
        return
    if isinstance(holder, ModuleType) and not is_own(holder.__name__):
        return
    # Not by getattr, which would run properties.
    classes = type(holder).__mro__
    if isinstance(holder, type):
        classes = holder.__mro__
    tables = [getattr(holder, "__dict__", {}), *map(vars, classes)]
    for name in names:
        if any(name in table for table in tables):
            yield (id(holder), name), partial(_first, tables, name)


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # it is empty
        return cell.cell_contents
    return None


def _first(tables: list[Any], name: str) -> Any:
    return next((table[name] for table in tables if name in table), None)


@cache
def _names_in(code: CodeType) -> _Names:
    read = set()
    stored = set()
    for instruction, following in pairwise(dis.get_instructions(code)):
        name = instruction.argval
        is_key = instruction.opname == "LOAD_CONST" and isinstance(name, str)
        if instruction.opname in _STORES or (is_key and following.opname in _AFTER_A_STORED_KEY):
            stored.add(name)
        elif instruction.opname in _LOADS or is_key:
            read.add(name)
        elif isinstance(name, CodeType):
            read |= _names_in(name).read
            stored |= _names_in(name).stored
    return _Names(frozenset(read), frozenset(stored))


def _state(value: Any) -> Any:
    """It keeps no reference to a tensor, which would count as one that `forward` still needs."""
    if isinstance(value, Tensor):
        return id(value), version_of(value)
    if type(value) in ATOMS:
        return repr(value)  # NaN must equal itself
    return id(value)

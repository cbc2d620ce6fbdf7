"""Snapshots of what a module keeps outside its tensors, to notice when a call changes it."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from hvtrain.internals import CALL_SLOT, version_of
from hvtrain.tree import ATOMS

_PYTORCHS_OWN = {*vars(nn.Module()), CALL_SLOT} - {"training"}
_LARGEST_CONTAINER = 64  # of a longer one, only the length is noted
_MOST_REACHED = 10_000  # values


def attributes(module: nn.Module) -> dict[str, Any]:
    return {key: _state(value) for key, value in vars(module).items() if key not in _PYTORCHS_OWN}


def changes(module: nn.Module, since: dict[str, Any]) -> dict[str, Any]:
    """The attributes that differ from a snapshot, in a form that is the same in every process."""
    changed = (key for key, state in attributes(module).items() if since.get(key, ()) != state)
    return {key: _state(vars(module)[key], by_identity=False) for key in changed}


def surroundings(block: nn.Module) -> list[Any]:
    """All that a call might change: attributes, the globals that it names, and random streams."""
    modules = list(block.modules())
    named = _named_by({type(module).forward for module in modules}, depth=3)
    numpy: Any = np.random.get_state()
    randomness = random.getstate(), numpy[1].tobytes(), numpy[2]
    return [*map(attributes, modules), *map(_state, named), randomness]


def reachable_state(function: Any) -> list[Any]:
    """A snapshot of what a callable holds or names, which differs once it has kept something."""
    inner = function.func if isinstance(function, partial) else function
    methods = [getattr(type(inner), name, None) for name in ("forward", "__call__")]
    named = _named_by([getattr(inner, "__func__", inner), *methods], depth=3)
    given = [function.args, function.keywords] if isinstance(function, partial) else []
    pending = deque([inner, getattr(inner, "__self__", None), *given, *named])
    states, seen = list[Any](), set[int]()
    while pending and len(states) < _MOST_REACHED:
        value = pending.popleft()
        states.append(
            (id(value), version_of(value)) if isinstance(value, Tensor) else _state(value, 0)
        )
        if id(value) not in seen and not isinstance(value, ModuleType | type | FunctionType):
            seen.add(id(value))
            held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            items = value if isinstance(value, list | tuple) else held.values()
            pending.extend(islice(items, _LARGEST_CONTAINER))
    return states


@contextmanager
def preserved_attributes(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Undoes what a trial does to the modules' attributes, and to their lists and dicts."""
    tables = [vars(module) for root in roots for module in root.modules()]
    held = [value for table in tables for key, value in table.items() if key not in _PYTORCHS_OWN]
    saved: list[tuple[Any, Any]] = [
        (own, own.copy()) for own in tables + held if type(own) in (list, dict)
    ]
    try:
        yield
    finally:
        for own, before in saved:
            own.clear()
            own.extend(before) if type(own) is list else own.update(before)


def _named_by(functions: Iterable[Any], depth: int) -> list[Any]:
    values = []
    for function in (f for f in functions if depth and isinstance(f, FunctionType)):
        own = [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                own.append(cell.cell_contents)
        values += own + _named_by(own, depth - 1)
    return values


def _state(value: Any, depth: int = 3, *, by_identity: bool = True) -> Any:
    if type(value) in ATOMS:
        return repr(value) if type(value) is float else value  # NaN must equal itself
    if not isinstance(value, list | tuple | set | dict):
        return (type(value).__name__, id(value) * by_identity)
    if not depth or len(value) > _LARGEST_CONTAINER or isinstance(value, set):
        return len(value)
    items = value.values() if isinstance(value, dict) else value
    return [_state(item, depth - 1, by_identity=by_identity) for item in items]

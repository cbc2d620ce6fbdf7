"""Snapshots of what a module keeps outside its tensors, to notice when a call changes it."""

import contextvars
import logging
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from hvtrain.internals import CALL_SLOT, hooks_of
from hvtrain.tree import ATOMS

_PYTORCHS_OWN = {*vars(nn.Module()), CALL_SLOT} - {"training"}
_LARGEST_CONTAINER = 64  # of a longer one, only the length is noted
_MOST_REACHED = 10_000  # values
_FURTHEST = 4  # references, from a module or a hook to a value that it might change


def attributes(module: nn.Module) -> dict[str, Any]:
    return {key: _state(value) for key, value in vars(module).items() if key not in _PYTORCHS_OWN}


def changes(module: nn.Module, since: dict[str, Any]) -> dict[str, Any]:
    """The attributes that differ from a snapshot, in a form that is the same in every process."""
    changed = (key for key, state in attributes(module).items() if since.get(key, ()) != state)
    return {key: _state(vars(module)[key], by_identity=False) for key in changed}


def surroundings(block: nn.Module) -> list[Any]:
    """All that a call might change: what it holds or names, context variables, random streams."""
    numpy: Any = np.random.get_state()
    randomness = random.getstate(), numpy[1].tobytes(), numpy[2]
    reached = state_within_reach([*held_by(block.modules()), *contextvars.copy_context().values()])
    return [*map(attributes, block.modules()), reached, randomness]


def held_by(modules: Iterable[nn.Module]) -> list[Any]:
    """The values of their attributes, and of the globals that their `forward` names."""
    modules = list(modules)
    own = (item for module in modules for item in vars(module).items())
    forwards = dict.fromkeys(getattr(type(module), "forward", None) for module in modules)
    return [value for key, value in own if key not in _PYTORCHS_OWN] + _named_by(forwards, depth=3)


def held_by_hooks(modules: Iterable[nn.Module]) -> list[Any]:
    held: list[Any] = []
    for hook in (hook for module in modules for hook in hooks_of(module)):
        bound: list[Any] = []
        if isinstance(hook, partial):
            bound += [hook.args, hook.keywords]
            hook = hook.func
        if isinstance(hook, MethodType):
            bound.append(hook.__self__)
            hook = hook.__func__
        if not _is_ours(hook):
            held += [*bound, hook, getattr(hook, "__defaults__", None), *_named_by([hook], depth=2)]
    return held


def state_within_reach(roots: list[Any]) -> list[Any]:
    return [*(_state(root, 0) for root in roots), *map(_own_state, _within_reach(roots))]


def containers_of(block: nn.Module) -> list[Any]:
    """The lists and dicts that it holds or names."""
    held = {id(value): value for value in held_by(block.modules())}
    return [value for value in held.values() if isinstance(value, list | dict)]


def switches(modules: Iterable[nn.Module]) -> frozenset[Any]:
    """Which settings of these modules, and of their configurations, are on."""
    tables = [vars(module) for module in modules]
    configs = {id(table["config"]): table["config"] for table in tables if "config" in table}
    tables += [getattr(config, "__dict__", {}) for config in configs.values()]
    return frozenset(
        (index, key)
        for index, table in enumerate(tables)
        for key, value in table.items()
        if isinstance(value, int | list | tuple) and value
    )


def _within_reach(roots: Iterable[Any]) -> Iterator[Any]:
    """The containers and plain objects among the roots, and those that they hold in turn."""
    seen: set[int] = set()
    values = list(roots)
    for _ in range(_FURTHEST):
        further: list[Any] = []
        for value in values:
            if type(value) in ATOMS or id(value) in seen or len(seen) > _MOST_REACHED:
                continue
            seen.add(id(value))
            if (items := _items_of(value)) is not None:
                yield value
                further += islice(items, _LARGEST_CONTAINER)
        values = further


def _items_of(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | deque):
        return value
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return ()
    is_opaque = isinstance(value, Tensor | nn.Module | ModuleType | type | logging.Logger)
    if is_opaque or isinstance(value, FunctionType) or _is_ours(type(value)):
        return None
    table = getattr(value, "__dict__", None)
    if isinstance(table, dict):
        return table.values()
    return None


def _own_state(value: Any) -> Any:
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    items = _items_of(value)
    return len(items), [_state(item, 0) for item in islice(items, _LARGEST_CONTAINER)]


def _is_ours(function_or_class: Any) -> bool:
    return str(getattr(function_or_class, "__module__", "")).startswith("hvtrain.")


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
    if type(value) is float:
        return repr(value)  # NaN must equal itself
    if type(value) in ATOMS:
        return value
    if not isinstance(value, list | tuple | set | dict):
        if by_identity:
            return type(value).__name__, id(value)
        return type(value).__name__, 0
    if not depth or len(value) > _LARGEST_CONTAINER or isinstance(value, set):
        return len(value)
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=str)]
    return [_state(item, depth - 1, by_identity=by_identity) for item in value]

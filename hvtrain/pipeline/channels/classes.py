"""The classes that a message between ranks may name, and how their objects are made.

A class is only looked up, among the modules that this rank has imported. It is never called: an
object is made empty, and then given its contents.
"""

import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any

from hvtrain.errors import InputError
from hvtrain.tree import is_registered

# The built-in types on which a class of data may build.
_MUTABLE = (OrderedDict, defaultdict, dict, list, set, deque, SimpleNamespace, object)
IMMUTABLE = (tuple, frozenset, str, bytes, int, float)
# The rest of the standard library stands for files, processes, sockets and the like.
_MODULES_OF_DATA = {"collections", "fractions", "pathlib", "uuid"}


def cannot_send(what: str) -> InputError:
    return InputError(
        f"{what} cannot pass between stages on different ranks, where only data can. Pass tensors, "
        "numbers, strings, arrays, enums, and containers or plain objects of them. Or keep all "
        "stages in one rank."
    )


@cache
def name_of_class(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _look_up(name) is not kind:
        raise InputError(
            f"An object of class {kind.__qualname__} cannot pass between stages on different "
            "ranks, because its name does not lead to it. Define it at the top level of a module."
        )
    _require_sendable(kind)
    return name


def find_class(name: str) -> Any:
    kind = _look_up(name)
    if not isinstance(kind, type):
        module, _, qualified = name.partition(":")
        raise InputError(
            f"Another stage has sent an object of class {qualified!r}, which this rank does not "
            f"have. Import {module!r} on every rank."
        )
    _require_sendable(kind)
    return kind


@cache
def base_of(kind: type) -> Any:
    """The built-in type whose `__new__` makes an empty object of this class."""
    if not _holds_only_data(kind):
        raise cannot_send(f"An object of class {kind.__qualname__}")
    return _built_in_base(kind)


def _require_sendable(kind: Any) -> None:
    if not (is_registered(kind) or issubclass(kind, Enum)):
        base_of(kind)


def _holds_only_data(kind: type) -> bool:
    """Not if its objects can be called, run code when they are freed, or are opaque to Python."""
    if kind in (*_MUTABLE, *IMMUTABLE, Namespace):
        return True
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in _MODULES_OF_DATA:
        return False
    if any("__call__" in vars(base) or "__del__" in vars(base) for base in kind.__mro__):
        return False
    try:
        _built_in_base(kind).__new__(kind)
    except TypeError:  # it builds on some other type that is written in C
        return False
    return True


def _built_in_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base in _MUTABLE or base in IMMUTABLE)


def may_be_a_value(kind: type, holder: type | None) -> bool:
    """Whether the class itself may be passed: if it is built in, or from its holder's module.

    Its holder may call it, as a defaultdict calls `list`, or a cache the class of its layers.
    """
    if kind in _MUTABLE or kind in IMMUTABLE:
        return True
    return holder is not None and kind.__module__ == holder.__module__


def _look_up(name: str) -> Any:
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        # Not by getattr, with which a lazy module would import what it is asked for.
        found = getattr(found, "__dict__", {}).get(part)
    return found

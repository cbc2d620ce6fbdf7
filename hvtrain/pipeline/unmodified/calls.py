"""A call's arguments, in a form that is equal on every stage that makes the same call."""

import zlib
from contextlib import suppress
from enum import Enum
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hvtrain.bits import as_flat, as_words, has_storage
from hvtrain.tree import flatten

TENSOR = "\0"  # stands among a call's settings where an operand is
_AS_THEY_ARE = frozenset({type(None), bool, int})
_NAME_A_DEVICE = frozenset({"to", "cuda", "device"})  # which differs from stage to stage
_CHECKSUM_ELEMENTS = 2**16
_OPERATORS = ("add", "sub", "mul", "truediv", "and", "or", "xor")
_EDITS = frozenset({"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)})


class Call(NamedTuple):
    name: str
    operands: tuple[int | str, ...] = ()  # each tensor's number, or a weight's name
    settings: tuple[Any, ...] = ()  # the other arguments, flattened, and all of them JSON

    def __str__(self) -> str:
        operands = (f"tensor {n}" if isinstance(n, int) else n for n in self.operands)
        arguments = [str(next(operands) if item == TENSOR else item) for item in self.settings]
        if len(arguments) > 12:
            arguments[12:] = ["..."]
        return f"{self.name}({', '.join(arguments)})"


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "a function")
    if name == "__get__":  # as for `shape` and `T`
        return "." + getattr(function.__self__, "__name__", name)
    return name


def is_edit(name: str) -> bool:
    """Whether a torch function of this name changes its first operand in place."""
    return name in _EDITS or (name.endswith("_") and not name.endswith("__"))


def edited_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call says it will write to."""
    if "out" in kwargs:
        return flatten(kwargs["out"])[0]
    if is_edit(name) or kwargs.get("inplace"):
        return flatten(args[:1])[0]
    return []


class Operands:
    """Sorts the arguments of a call into tensors, random generators, and everything else."""

    __slots__ = ("generators", "settings", "tensors")

    def __init__(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.generators: list[torch.Generator] = []
        self.settings: list[Any] = []
        if name in _NAME_A_DEVICE:
            args = [value for value in args if not isinstance(value, int | str)]
        self.add(args)
        for key in sorted(kwargs):
            if key != "device":
                self.add((key, kwargs[key]))

    def add(self, values: Any) -> None:
        # The commonest kinds come first and need no further call: this runs for every operation.
        settings = self.settings
        for value in values:
            kind = type(value)
            if kind in _AS_THEY_ARE:
                settings.append(value)
            elif isinstance(value, Tensor):
                self.tensors.append(value)
                settings.append(TENSOR)
            elif isinstance(value, float | complex | np.generic):
                settings.append(str(value))  # NaN must equal itself
            elif isinstance(value, tuple | list):
                self.add(value)
            elif kind is torch.dtype or kind is bytes:
                settings.append(repr(value))
            elif kind is slice:
                settings.append(":")
                self.add((value.start, value.stop, value.step))
            elif kind is str:
                settings.append("cuda" if value.startswith("cuda:") else value)
            else:
                self._add_object(value)

    def add_what_it_holds(self, function: Any, depth: int = 16) -> None:
        """For a function that is run unseen: its closure, its bound arguments and its weights."""
        if not depth:
            return
        held: list[Any] = []
        if isinstance(function, tuple | list):
            held += function
        elif isinstance(function, partial):
            held += [function.func, function.args, list(function.keywords.values())]
        elif isinstance(function, MethodType):
            held += [function.__func__, function.__self__]
        elif isinstance(function, FunctionType):
            self.settings.append(function.__qualname__)
            held += function.__defaults__ or ()
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # it is empty
                    held.append(cell.cell_contents)
        elif isinstance(function, nn.Module):
            self.add(function.parameters())
        else:
            self.add([function])
        for value in held:
            self.add_what_it_holds(value, depth - 1)

    def _add_object(self, value: Any) -> None:
        if isinstance(value, torch.Generator):
            self.generators.append(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            step = 1 + value.size // _CHECKSUM_ELEMENTS
            self.settings.append(f"array {zlib.crc32(value.flat[::step].tobytes()):08x}")
        elif isinstance(value, range | Enum):
            self.settings.append(repr(value))
        elif isinstance(value, dict):
            self.add(value[key] for key in sorted(value, key=str))
        else:
            self.settings.append(type(value).__name__)


def checksum(tensor: Tensor) -> str | None:
    """Of a sample of its elements. None if they cannot be read at once, without a device."""
    if not (tensor.is_cpu and has_storage(tensor)) or tensor.is_quantized:
        return None
    sample = as_flat(tensor.detach())[:: 1 + tensor.numel() // _CHECKSUM_ELEMENTS]
    return f"{zlib.crc32(as_words(sample.contiguous(), 1).numpy().tobytes()):08x}"

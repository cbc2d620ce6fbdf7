"""Python values as plain data, so that a message from another rank can name no code to run.

A message is JSON, followed by the bytes of its arrays. Numbers, strings and None stand for
themselves. Any other value is a pair: the name of its form, and its contents. Unlike a checkpoint's
encoding, this keeps every type, because the next stage must see what the unsplit model would.
"""

import json
import struct
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag
from types import EllipsisType, MemberDescriptorType
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor, nn

from hvtrain.bits import as_flat, as_words, has_storage
from hvtrain.errors import InputError
from hvtrain.pipeline.channels.classes import (
    IMMUTABLE,
    base_of,
    cannot_send,
    find_class,
    may_be_a_value,
    name_of_class,
)
from hvtrain.tree import Branch, Constant, Slot, Structure, set_field

_JSON_TYPES = frozenset({type(None), bool, int, float, str})
_LENGTHS = struct.Struct("<2q")
_to_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_from_json = json.JSONDecoder().raw_decode

_writers: dict[type, tuple[str, Callable[["Writer", Any], Any]]] = {}
_readers: dict[str, Callable[["Reader", Any], Any]] = {}


def dump(plain: Any, blobs: bytes) -> bytes:
    text = _to_json(plain).encode()
    return _LENGTHS.pack(len(text), len(blobs)) + text + blobs


def load(data: memoryview) -> tuple[Any, bytes]:
    """`data` may be padded at its end."""
    text_bytes, blob_bytes = _LENGTHS.unpack_from(data)
    end = _LENGTHS.size + text_bytes
    plain, _ = _from_json(str(data[_LENGTHS.size : end], "ascii"))
    return plain, bytes(data[end : end + blob_bytes])


def add_form(
    kind: type, write: Callable[["Writer", Any], Any], read: Callable[["Reader", Any], Any]
) -> None:
    """Say how values of exactly this type become JSON, and how they come back."""
    _writers[kind] = kind.__name__, write
    _readers[kind.__name__] = read


class Writer:
    """It serves for one message."""

    def __init__(self, *, with_constants: bool = True) -> None:
        self.blobs: list[bytes] = []
        self._with_constants = with_constants
        self._numbers: dict[int, tuple[int, Any]] = {}  # by id, which the object keeps
        self._holder: type | None = None

    def write(self, value: Any) -> Any:
        kind = type(value)
        if kind in _JSON_TYPES:
            return value
        if kind in _writers:
            form, write = _writers[kind]
            return [form, write(self, value)]
        if isinstance(value, Enum):
            return ["enum", _write_enum(value)]
        if isinstance(value, np.generic):
            return ["scalar", _write_array(self, np.asarray(value))]
        if isinstance(value, np.dtype):
            return ["array type", self.write(dtype_to_descr(value))]
        if isinstance(value, type):
            if not may_be_a_value(value, self._holder):
                raise cannot_send(f"The class {value.__qualname__}")
            return ["class", name_of_class(value)]
        if callable(value):
            raise cannot_send(f"The callable {getattr(value, '__name__', kind.__name__)}")
        if id(value) in self._numbers:
            return ["same", self._numbers[id(value)][0]]
        return ["object", self._write_object(value)]

    def write_all(self, values: Any) -> list[Any]:
        return [value if type(value) in _JSON_TYPES else self.write(value) for value in values]

    def write_bytes(self, data: bytes | bytearray) -> int:
        self.blobs.append(bytes(data))
        return len(data)

    def write_structure(self, structure: Structure) -> Any:
        if isinstance(structure, Slot):
            return structure.number
        if isinstance(structure, Constant):
            if not self._with_constants:
                return [None]
            return [self.write(structure.value)]
        context = None
        if self._with_constants:
            context = self._write_held(structure.kind, structure.context)
        keys = None
        if not isinstance(structure.keys, range):
            keys = self.write_all(structure.keys)
        children = [self.write_structure(child) for child in structure.children]
        return [name_of_class(structure.kind), context, keys, children]

    def _write_held(self, holder: type, value: Any) -> Any:
        outer = self._holder
        self._holder = holder
        plain = self.write(value)
        self._holder = outer
        return plain

    def _write_object(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        name = name_of_class(kind)
        base = base_of(kind)
        if base not in IMMUTABLE:  # so that it may hold itself, or be held twice
            self._numbers[id(value)] = len(self._numbers), value
        contents = self.write(_contents_of(value, base))
        return [name, contents, self._write_held(kind, _fields_of(value))]


class Reader:
    """It reads the values of one message, in the order in which they were written."""

    def __init__(self, blobs: bytes) -> None:
        self._blobs = blobs
        self._position = 0
        self._objects: list[Any] = []
        self._holder: type | None = None

    def read(self, plain: Any) -> Any:
        if type(plain) in _JSON_TYPES:
            return plain
        form, contents = plain
        if form in _readers:
            return _readers[form](self, contents)
        if form == "object":
            return self._read_object(*contents)
        if form == "same":
            return self._objects[contents]
        if form == "enum":
            return _read_enum(*contents)
        if form == "scalar":
            return _read_array(self, contents)[()]
        if form == "array type":
            return descr_to_dtype(self.read(contents))
        if form == "class" and may_be_a_value(find_class(contents), self._holder):
            return find_class(contents)
        raise cannot_send(f"The {form} {contents!r:.80}")

    def read_all(self, plain: list[Any]) -> list[Any]:
        return [item if type(item) in _JSON_TYPES else self.read(item) for item in plain]

    def read_bytes(self, count: int) -> bytes:
        self._position += count
        return self._blobs[self._position - count : self._position]

    def read_structure(self, plain: Any) -> Structure:
        if isinstance(plain, int):
            return Slot(plain)
        if len(plain) == 1:
            return Constant(self.read(plain[0]))
        name, context, keys, children = plain
        kind = find_class(name)
        context = self._read_held(kind, context)
        if keys is None:
            keys = range(len(children))
        else:
            keys = self.read_all(keys)
        return Branch(kind, context, keys, [self.read_structure(child) for child in children])

    def _read_held(self, holder: type, plain: Any) -> Any:
        outer = self._holder
        self._holder = holder
        value = self.read(plain)
        self._holder = outer
        return value

    def _read_object(self, name: str, contents: Any, fields: Any) -> Any:
        kind = find_class(name)
        base = base_of(kind)
        if base in IMMUTABLE:
            instance = base.__new__(kind, self.read(contents))
        else:
            instance = base.__new__(kind)
            self._objects.append(instance)
            _fill(instance, base, self.read(contents))
        for key, value in (self._read_held(kind, fields) or {}).items():
            set_field(instance, key, value)
        return instance


def _contents_of(value: Any, base: Any) -> Any:
    """What the object holds as an instance of its built-in base."""
    if issubclass(base, dict):
        return dict(base.items(value))
    if base is deque:
        return list(value), value.maxlen
    if base in (list, set, tuple, frozenset):
        return list(base.__iter__(value))
    if base in IMMUTABLE:
        return base.__getnewargs__(value)[0]
    return None


def _fill(instance: Any, base: Any, contents: Any) -> None:
    if issubclass(base, dict):
        for key, value in contents.items():
            base.__setitem__(instance, key, value)
    elif base is deque:
        deque.__init__(instance, *contents)
    elif base in (list, set):
        base.__init__(instance, contents)


def _fields_of(value: Any) -> dict[str, Any] | None:
    fields = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        if "__slots__" in vars(base) or base is defaultdict:
            for name, slot in vars(base).items():
                if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                    fields[name] = getattr(value, name)
    return fields or None


def _write_enum(value: Enum) -> list[Any]:
    kind = type(value)
    if value.name in kind.__members__:
        return [name_of_class(kind), [value.name]]
    if isinstance(value, Flag):
        plain: list[Any] = [name_of_class(kind), [member.name for member in value]]
        if _read_enum(*plain) == value:
            return plain
    raise cannot_send(f"{value!r}, which has no name,")


def _read_enum(name: str, members: list[str]) -> Any:
    kind = find_class(name)
    if not issubclass(kind, Flag):
        return kind.__members__[members[0]]
    flags = kind(0)
    for member in members:
        flags |= kind.__members__[member]
    return flags


def _write_array(writer: Writer, array: np.ndarray) -> list[Any]:
    dtype = writer.write(dtype_to_descr(array.dtype))
    if array.dtype.hasobject:
        return [dtype, array.shape, writer.write_all(array.ravel().tolist())]
    return [dtype, array.shape, writer.write_bytes(array.tobytes())]


def _read_array(reader: Reader, plain: list[Any]) -> np.ndarray:
    description, shape, contents = plain
    dtype = descr_to_dtype(reader.read(description))
    if dtype.hasobject:  # its bytes would be addresses
        return np.fromiter(reader.read_all(contents), dtype).reshape(shape)
    return np.ndarray(shape, dtype, bytearray(reader.read_bytes(contents)))


def _write_tensor(writer: Writer, tensor: Tensor) -> list[Any]:
    """One that `flatten` could not reach, and that therefore has no place in the parcel."""
    if tensor.requires_grad or not (tensor.is_cpu and has_storage(tensor)):
        raise InputError(
            "A tensor that needs a gradient, or is on a GPU, is hidden in an object that passes "
            "between stages. Use tuples, lists, dicts, dataclasses or types registered with "
            "torch's pytree."
        )
    data = as_words(as_flat(tensor), 1).numpy().tobytes()
    return [writer.write(tensor.dtype), tensor.shape, writer.write_bytes(data)]


def _read_tensor(reader: Reader, plain: list[Any]) -> Tensor:
    dtype, shape, count = plain
    tensor = torch.empty(shape, dtype=reader.read(dtype), device="cpu")
    as_words(as_flat(tensor), 1).numpy()[:] = np.frombuffer(reader.read_bytes(count), np.uint8)
    return tensor


def _write_dict(writer: Writer, table: dict[Any, Any]) -> list[Any]:
    return [writer.write_all(table), writer.write_all(table.values())]


def _read_dict(reader: Reader, plain: list[Any]) -> dict[Any, Any]:
    keys, values = plain
    return dict(zip(reader.read_all(keys), reader.read_all(values), strict=True))


def _add_sequence(kind: type) -> None:
    add_form(kind, Writer.write_all, lambda reader, plain: kind(reader.read_all(plain)))


def _add_record(kind: type, *fields: str) -> None:
    """For a built-in type whose constructor takes these of its attributes."""

    def write(writer: Writer, value: Any) -> list[Any]:
        return writer.write_all(getattr(value, field) for field in fields)

    add_form(kind, write, lambda reader, plain: kind(*reader.read_all(plain)))


def _add_torch_constants(kind: type) -> None:
    by_name = {str(value): value for value in vars(torch).values() if type(value) is kind}
    add_form(kind, lambda _, value: str(value), lambda _, name: by_name[name])


def _add_forms() -> None:
    for kind in (Slot, Constant, Branch):
        add_form(kind, Writer.write_structure, Reader.read_structure)
    for sequence in (list, tuple, torch.Size):
        _add_sequence(sequence)
    for constants in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme):
        _add_torch_constants(constants)
    add_form(dict, _write_dict, _read_dict)
    add_form(bytes, Writer.write_bytes, Reader.read_bytes)
    add_form(bytearray, Writer.write_bytes, lambda reader, n: bytearray(reader.read_bytes(n)))
    add_form(np.ndarray, _write_array, _read_array)
    add_form(Tensor, _write_tensor, _read_tensor)
    add_form(nn.Parameter, _write_tensor, _read_tensor)
    add_form(Decimal, lambda _, value: str(value), lambda _, text: Decimal(text))
    add_form(
        timezone,
        lambda writer, zone: writer.write(zone.utcoffset(None)),
        lambda reader, offset: timezone(reader.read(offset)),
    )
    _add_record(EllipsisType)
    _add_record(complex, "real", "imag")
    _add_record(range, "start", "stop", "step")
    _add_record(slice, "start", "stop", "step")
    _add_record(torch.device, "type", "index")
    _add_record(timedelta, "days", "seconds", "microseconds")
    day = "year", "month", "day"
    clock = "hour", "minute", "second", "microsecond", "tzinfo"
    _add_record(date, *day)
    _add_record(time, *clock)
    _add_record(datetime, *day, *clock)


_add_forms()

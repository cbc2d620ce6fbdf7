"""A number by which ranks can tell whether they have read the same batch."""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Callable, Mapping, Set
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from hvtrain.bits import as_flat, as_words, has_storage
from hvtrain.devices.base import Device
from hvtrain.trace.readout import Readout
from hvtrain.trace.weights import fingerprint_samples

_SAMPLE = 2**14  # elements of a larger array, or up to twice as many
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def batch_checksum(item: Any) -> int:
    """Of the tensors, arrays, numbers and strings in a nested value; from 0 up to 2**63.

    It is the same in every process, whatever the order of a dict's keys. It never waits for a card:
    a tensor on one counts by its shape and type alone, and an unknown object by its class.
    """
    return _checksum(item, _describe_tensor)


def deferred_checksum(item: Any, device: Device, readout: Readout) -> Callable[[], int]:
    """One that counts a tensor's values wherever it is. Call it once the readout is fetched."""
    tensors: list[Tensor] = []

    def set_aside(tensor: Tensor) -> str:
        tensors.append(tensor)
        return _kind_of(tensor)

    rest = _checksum(item, set_aside)
    fingerprints = fingerprint_samples(tensors, device, readout)
    return lambda: batch_checksum([rest, fingerprints])


def plain_checksum(item: Any) -> int:
    """Of all but the tensors."""
    return _checksum(item, lambda _: "tensor")


def _checksum(item: Any, describe_tensor: Callable[[Tensor], str]) -> int:
    text = _describe(item, describe_tensor)
    return int(_digest(text.encode(errors="backslashreplace")), 16) >> 1


def _describe(value: Any, describe_tensor: Callable[[Tensor], str]) -> str:
    if isinstance(value, Tensor):
        return describe_tensor(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject:
            return _describe(value.tolist(), describe_tensor)
        sample = value.flat[:: _stride(value.size)]
        return f"{value.dtype}{list(value.shape)} {_digest(sample.tobytes())}"
    if isinstance(value, None | Number | str | bytes | bytearray | range | Enum | PurePath):
        return repr(value)
    if isinstance(value, Mapping):
        keys = {_describe(key, _kind_of): key for key in value}
        entries = (f"{k}: {_describe(value[keys[k]], describe_tensor)}" for k in sorted(keys))
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, Set):
        return "{" + ", ".join(sorted(_describe(item, _kind_of) for item in value)) + "}"
    if isinstance(value, list | tuple | deque):
        if _SCALARS.issuperset(map(type, value)):  # as a row of tokens is; this is much quicker
            return repr(list(value))
        return "[" + ", ".join(_describe(item, describe_tensor) for item in value) + "]"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return _describe(fields, describe_tensor)
    if hasattr(type(value), "to_numpy"):  # a column or a table of pandas, Polars or Arrow
        return _describe(np.asarray(value), describe_tensor)
    if hasattr(type(value), "__array_interface__"):  # as an image of Pillow's has
        return _describe(np.asarray(value), describe_tensor)
    return type(value).__name__


def _describe_tensor(tensor: Tensor) -> str:
    if not (tensor.is_cpu and has_storage(tensor)) or tensor.is_quantized:
        return _kind_of(tensor)
    sample = as_flat(as_flat(tensor)[:: _stride(tensor.numel())])
    return f"{_kind_of(tensor)} {_digest(as_words(sample, 1).numpy().tobytes())}"


def _kind_of(tensor: Tensor) -> str:
    if tensor.is_nested:  # it has no one shape
        return f"{tensor.dtype}[{tensor.size(0)}, ...]"
    return f"{tensor.dtype}{list(tensor.shape)}"


def _stride(elements: int) -> int:
    """It is odd, so that it does not meet the same column in every row."""
    return elements // _SAMPLE | 1


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()

"""Python values as JSON and tensors, so that a checkpoint needs no pickle."""

import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvtrain.checkpoint.tensors import Deferred
from hvtrain.errors import InputError

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


class UnencodableError(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"A checkpoint cannot hold {what}. Its state_dict() may give only numbers, strings, "
            "dense tensors, arrays and containers of them."
        )
        self.what = what


def encode(value: Any, tensors: dict[str, Any], path: str, *, copy: bool = True) -> Any:
    """Adds the tensors within `value` to `tensors`. Each JSON object has one key, its type."""
    if type(value) is int:  # a generator's state has thousands, and training waits for them
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Deferred) or (isinstance(value, Tensor) and value.layout is torch.strided):
        key = path if path not in tensors else f"{path}#{len(tensors)}"
        if isinstance(value, Tensor):
            value = value.detach().to("cpu", copy=True).contiguous() if copy else value.detach()
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": [value.dtype.name, value.shape, encode(value.ravel().tolist(), {}, path)]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    within = partial(encode, copy=copy)
    if isinstance(value, list | tuple | set):
        items = [within(item, tensors, f"{path}/{index}") for index, item in enumerate(value)]
        kind = next((name for name, kind in _SEQUENCES.items() if isinstance(value, kind)), None)
        return items if kind is None else {kind: items}
    if isinstance(value, Mapping):
        kind = next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        pairs = value.items()
        return {kind: [[encode(k, {}, path), within(v, tensors, f"{path}/{k}")] for k, v in pairs]}
    raise UnencodableError(f"{path}, a {type(value).__name__}")


def decode(value: Any, tensors: Mapping[str, Tensor], *, copy: bool = True) -> Any:
    if isinstance(value, list):
        return [decode(item, tensors, copy=copy) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(content, tensors, copy=copy))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(content, tensors, copy=copy)))
    if kind == "array":
        dtype, shape, items = content
        return np.array(decode(items, tensors), dtype).reshape(shape)
    if kind == "tensor":
        return tensors[content].clone() if copy else tensors[content]
    return float(content) if kind == "float" else bytes.fromhex(content)

"""What a log holds. All of it goes on to the next rank."""

from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from hvtrain.bits import DTYPE_NAMES, DTYPES
from hvtrain.pipeline.channels.plain import Reader, Writer, add_form
from hvtrain.pipeline.unmodified.calls import Call

CONSTANT = "a constant"  # stands for the call that made a tensor outside this forward pass


class Cue(Enum):
    RUN = auto()  # the reader makes the call too: it involves no tensor, or has entries of its own
    CUT = auto()
    HANDLE = auto()


class Made(NamedTuple):
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool


class Nest(NamedTuple):
    tensors: list[Made | str]  # a weight is given by its name
    structure: Any  # None for a lone tensor


class Observed(NamedTuple):
    """A block that would be sealed but for its hooks, which need not be on every rank."""

    end: int  # the position after its own entries
    result: Any


class Entry(NamedTuple):
    call: Call
    result: Any


def _write_entry(writer: Writer, entry: Entry) -> list[Any]:
    """A log has hundreds, so they take a short cut: a call is JSON as it stands."""
    call, result = entry
    if type(result) is not Nest:
        return [call, None, writer.write(result)]
    tensors: list[Any] = []
    for made in result.tensors:
        if isinstance(made, str):
            tensors.append(made)
        else:
            tensors.append([made.number, made.shape, DTYPE_NAMES[made.dtype], made.on_host])
    return [call, tensors, writer.write(result.structure)]


def _read_entry(reader: Reader, plain: list[Any]) -> Entry:
    (name, operands, settings), written, rest = plain
    call = Call(name, tuple(operands), tuple(settings))
    if written is None:
        return Entry(call, reader.read(rest))
    tensors: list[Made | str] = []
    for made in written:
        if isinstance(made, str):
            tensors.append(made)
        else:
            number, shape, dtype, on_host = made
            tensors.append(Made(number, tuple(shape), DTYPES[dtype], on_host))
    return Entry(call, Nest(tensors, reader.read(rest)))


add_form(Entry, _write_entry, _read_entry)

"""What a log holds. All of it is pickled on its way to the next rank."""

from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from hvtrain.pipeline.unmodified.calls import Call

CONSTANT = "a constant"  # stands for the call that made a tensor outside this forward pass


class Mark(Enum):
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

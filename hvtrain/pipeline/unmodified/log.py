"""What each torch call of one forward pass returned, so that a later stage need not compute it.

Tensors are numbered in the order in which they appear. The reader gets one on the meta device for
each, with the right shape and type. Other values, such as sizes and items, come as they are.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hvtrain.errors import InputError
from hvtrain.internals import python_references
from hvtrain.tree import ATOMS, flatten, unflatten

_VALUES = (complex, torch.device, torch.layout, torch.memory_format, np.generic)


class Mark(Enum):
    RUN = auto()  # the reader makes the call too: it involves no tensor, or has entries of its own
    CUT = auto()
    HANDLE = auto()


class _Made(NamedTuple):
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool


class _Nest(NamedTuple):
    tensors: list[_Made | str]  # a weight is given by its name
    structure: Any


class Log:
    """`weights` are the model's parameters and buffers as this stage sees them, by name."""

    def __init__(
        self, entries: list[tuple[str, Any]], count: int, weights: dict[str, Tensor]
    ) -> None:
        self.entries, self.count, self._read = list(entries), count, 0
        self._weights = weights
        self.weight_names = {id(tensor): name for name, tensor in weights.items()}
        self._numbered: dict[int, tuple[int, weakref.ref[Tensor]]] = {}  # by id
        self._placeholders: dict[int, Tensor] = {}
        self.on_host: set[int] = set()  # the ids of placeholders for tensors on the CPU

    def write(self, call: str, result: Any) -> None:
        if isinstance(result, RemovableHandle):
            result = Mark.HANDLE
        elif isinstance(result, np.ndarray):
            result = result.copy()
        elif isinstance(result, Tensor | tuple | list | dict) and type(result) not in ATOMS:
            tensors, structure = flatten(result)
            result = _Nest([self._describe(tensor) for tensor in tensors], structure)
        elif type(result) not in ATOMS and not isinstance(result, (Mark, *_VALUES)):
            result = repr(type(result))  # such as a `grad_fn`, of which only the presence matters
        self.entries.append((call, result))

    def rewind(self, entries: int, count: int) -> None:
        """Forget what was written since the log had these many entries and tensors."""
        if self.count > count:
            self._numbered = {i: found for i, found in self._numbered.items() if found[0] < count}
        self.entries[entries:], self.count = [], count

    def read(self, call: str) -> Any:
        written, result = self.entries[self._read] if self.has_unread else ("the next stage", None)
        if written != call:
            raise InputError(
                f"forward() took another path than on the stage before: it called {call} where "
                f"that called {written}. It must depend only on its inputs, its weights and "
                "torch's random numbers. If it sets something up on its first call, call it once "
                "on every rank before making the Pipeline."
            )
        self._read += 1
        if isinstance(result, _Nest):
            return unflatten([self._placeholder(made) for made in result.tensors], result.structure)
        if isinstance(result, np.ndarray):
            return result.copy()  # forward() may edit it, on each stage anew
        return RemovableHandle(OrderedDict()) if result is Mark.HANDLE else result

    @property
    def has_unread(self) -> bool:
        return self._read < len(self.entries)

    def fill_in(self, values: dict[int, Tensor]) -> list[Tensor]:
        """Turn placeholders into these values, wherever Python holds them. Returns them."""
        placeholders, self._placeholders = self._placeholders, {}
        self.on_host = set()
        for number, value in values.items():
            value.__dict__.update(placeholders[number].__dict__)
            torch.utils.swap_tensors(placeholders[number], value)
            self._numbered[id(placeholders[number])] = number, weakref.ref(placeholders[number])
        return [placeholders[number] for number in values]

    def number_of(self, tensor: Tensor) -> int | None:
        number, reference = self._numbered.get(id(tensor), (None, None))
        return number if reference is not None and reference() is tensor else None

    def live(self) -> Iterator[tuple[int, Any]]:
        """The numbered tensors that Python still refers to, in order."""
        live = [found for found in self._numbered.values() if python_references(found[1])]
        return ((number, reference()) for number, reference in sorted(live, key=lambda f: f[0]))

    def _describe(self, tensor: Tensor) -> _Made | str:
        if name := self.weight_names.get(id(tensor)):
            return name
        if (number := self.number_of(tensor)) is None:
            number, self.count = self.count, self.count + 1
            self._numbered[id(tensor)] = number, weakref.ref(tensor)
        return _Made(
            number, () if tensor.is_nested else (*tensor.shape,), tensor.dtype, tensor.is_cpu
        )

    def _placeholder(self, made: _Made | str) -> Tensor:
        if isinstance(made, str):
            return self._weights[made]
        if made.number not in self._placeholders:
            self._placeholders[made.number] = torch.empty(
                made.shape, dtype=made.dtype, device="meta"
            )
            self.on_host |= {id(self._placeholders[made.number])} if made.on_host else set()
        return self._placeholders[made.number]

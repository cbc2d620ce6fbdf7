"""Put other tensors, for a while, where modules keep their parameters and buffers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from hvtrain.internals import tensor_tables

_PARAMETERS = 0  # places in the result of `tensor_tables`
_BUFFERS = 1
_CONSTANT = "_hvtrain_constant"


class Slot(NamedTuple):
    module: nn.Module
    table: dict[str, Any]
    key: str

    @property
    def tensor(self) -> Tensor:
        return self.table[self.key]


def buffer_slots(roots: Iterable[nn.Module]) -> list[Slot]:
    """Those that a pass may change."""
    return [slot for slot in _slots(roots, _BUFFERS) if not is_constant(slot.tensor)]


def mark_constant(buffer: Tensor) -> Tensor:
    """It is part of a frozen weight, so no step needs to copy or check it."""
    vars(buffer)[_CONSTANT] = True
    return buffer


def is_constant(buffer: Tensor) -> bool:
    return _CONSTANT in vars(buffer)


def all_slots(roots: Sequence[nn.Module]) -> list[Slot]:
    return _slots(roots, _PARAMETERS) + _slots(roots, _BUFFERS)


def tensors_of(roots: Sequence[nn.Module]) -> list[Tensor]:
    return list(dict.fromkeys(slot.tensor for slot in all_slots(roots)))


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Its own parameters and buffers."""
    tables = tensor_tables(module)
    return {key: tensor for table in tables for key, tensor in table.items() if tensor is not None}


def tensor_names_of(model: nn.Module) -> dict[Tensor, str]:
    return {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def copies_of(slots: Sequence[Slot]) -> list[Tensor]:
    """A clone for each slot; slots that share a tensor share its clone."""
    clones = {tensor: tensor.clone() for tensor in {slot.tensor for slot in slots}}
    return [clones[slot.tensor] for slot in slots]


def substituted(slots: Sequence[Slot], tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    if not slots:
        return nullcontext()
    return _substituted(slots, tensors)


@contextmanager
def _substituted(slots: Sequence[Slot], tensors: Sequence[Tensor]) -> Iterator[None]:
    originals = [slot.tensor for slot in slots]
    try:
        for slot, tensor in zip(slots, tensors, strict=True):
            slot.table[slot.key] = tensor
        yield
    finally:
        for slot, tensor in zip(slots, originals, strict=True):
            slot.table[slot.key] = tensor


def _slots(roots: Iterable[nn.Module], kind: int) -> list[Slot]:
    slots = []
    for module in dict.fromkeys(module for root in roots for module in root.modules()):
        table = tensor_tables(module)[kind]
        slots += [Slot(module, table, key) for key, tensor in table.items() if tensor is not None]
    return slots

"""Notice, at little cost, when a block that was found sealed leaves a trace after all.

It may store a loss only after a warm-up, for example. By then it has run unseen, so an attribute
that it has set is handed to the later stages together with its result.
"""

from itertools import islice
from operator import is_
from typing import Any, NamedTuple

from torch import nn

from hvtrain.pipeline.unmodified.examiner import is_plain
from hvtrain.pipeline.unmodified.python_state import containers_of
from hvtrain.tree import flatten

_ITEMS_COMPARED = 16  # at the end of each container
_ABSENT = object()

Attributes = dict[tuple[str, str], Any]  # by the module's name within the block, and their own


class Effects(NamedTuple):
    attributes: Attributes
    has_others: bool = False  # which cannot be handed on
    hides_gradient: bool = False  # among those is a tensor that needs one


class LateEffects:
    """Call `note` before the block, and `found` after it."""

    def __init__(self, block: nn.Module) -> None:
        self._tables = {name: vars(module) for name, module in block.named_modules()}
        self._containers = containers_of(block)

    def note(self) -> Any:
        return [table.copy() for table in self._tables.values()], [*map(_tail, self._containers)]

    def found(self, noted: Any) -> Effects:
        tables, tails = noted
        attributes: Attributes = {}
        others: list[Any] = []
        for (name, table), before in zip(self._tables.items(), tables, strict=True):
            if len(table) == len(before) and all(map(is_, table.values(), before.values())):
                continue
            for key, value in table.items():
                if value is before.get(key, _ABSENT):
                    continue
                if is_plain(value):
                    attributes[name, key] = value
                else:
                    others.append(value)
        for container, (length, items) in zip(self._containers, tails, strict=True):
            new_length, new_items = _tail(container)
            if new_length != length or not all(map(is_, new_items, items)):
                others.append([new for new in new_items if not any(new is old for old in items)])
        if not others:
            return Effects(attributes)
        hides_gradient = any(tensor.grad_fn is not None for tensor in flatten(others)[0])
        return Effects(attributes, True, hides_gradient)


def set_attributes(block: nn.Module, attributes: Attributes) -> None:
    for (name, key), value in attributes.items():
        vars(block.get_submodule(name))[key] = value


def _tail(container: list[Any] | dict[Any, Any]) -> tuple[int, list[Any]]:
    items = container.values() if isinstance(container, dict) else container
    return len(container), list(islice(reversed(items), _ITEMS_COMPARED))

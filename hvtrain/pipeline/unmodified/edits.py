"""Notice edits in place of tensors, where not every stage that sees the tensor would see them."""

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.bits import has_storage
from hvtrain.internals import version_of


class _Watched(NamedTuple):
    alias: Tensor  # which outlasts the tensor without making it look needed
    version: int
    what: str
    only_while_kept: bool


class Edits:
    def __init__(self) -> None:
        self._watched: dict[Any, _Watched] = {}

    def watch(self, tensor: Tensor, what: str, *, only_while_kept: bool = False) -> None:
        """With `only_while_kept`, an edit is harmless if the memory has since been freed."""
        storage = tensor.untyped_storage() if has_storage(tensor) else None
        key = id(tensor), id(storage)
        if key not in self._watched:
            # Memory that cannot be resized belongs to something else, such as a NumPy array.
            is_own = storage is not None and storage.resizable()
            self._watched[key] = _Watched(
                tensor.detach(), version_of(tensor), what, only_while_kept and is_own
            )

    def found(self) -> str | None:
        """What was edited, if anything. This ends the watch."""
        temporary = []
        while self._watched:
            alias, version, what, only_while_kept = self._watched.popitem()[1]
            if version_of(alias) != version:
                if not only_while_kept:
                    return what
                temporary.append((weakref.ref(alias.untyped_storage()), what))
            del alias
        return next((what for storage, what in temporary if storage() is not None), None)

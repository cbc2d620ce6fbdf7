"""Notices a parameter or a layer that is added or replaced after the model was split."""

from itertools import chain
from operator import is_
from typing import Any

from hvtrain.errors import InputError
from hvtrain.internals import child_table, tensor_tables
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.partition.split_points import layers_of


class Structure:
    def __init__(self, placement: Placement) -> None:
        self._model = placement.model
        partition = placement.partition
        self.parameters = {*partition.holders}
        own = set(self._model.modules())
        self._fixed = own.intersection(chain.from_iterable(partition.layers or ()))
        self._layers = self._count_layers()
        self._tables: list[dict[str, Any]] = []
        self._entries: list[Any] = [None]

    def require_unchanged(self) -> None:
        """What is left in place, such as a new dropout within a layer, may change."""
        entries = [*chain.from_iterable(map(dict.values, self._tables))]  # quicker than a walk
        if len(entries) == len(self._entries) and all(map(is_, entries, self._entries)):
            return
        new = {n: p for n, p in self._model.named_parameters() if p not in self.parameters}
        modules = set(self._model.modules())
        changed = next((f"'{name}'" for name, p in new.items() if p.requires_grad), None)
        if not self._fixed <= modules or self._count_layers() not in (0, self._layers):
            changed = changed or "A layer"
        if changed:
            raise InputError(
                f"{changed} was added or replaced after the Pipeline was made, so it would not be "
                "trained. Make a new Pipeline, optimizer and Trainer; or build it from the start, "
                "and thaw it when it is needed."
            )
        if not new:  # a frozen one may yet be thawed
            self._tables = [t for m in modules for t in (child_table(m), tensor_tables(m)[0])]
            self._entries = [*chain.from_iterable(map(dict.values, self._tables))]

    def _count_layers(self) -> int:
        if hasattr(self._model, "pipeline_layers"):
            return 0
        return len(layers_of(self._model) or ())

"""This rank's part in a plan: the slices that it holds, and the hooks that it runs them under."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.comm.tensor_group import TensorGroup
from hvtrain.errors import InputError
from hvtrain.internals import hooks_of, swap_contents
from hvtrain.tensor_parallel.hooks import RegionHooks
from hvtrain.tensor_parallel.plan import Plan
from hvtrain.tensor_parallel.vocabulary import DividedVocabulary
from hvtrain.weights.cut import Cut
from hvtrain.weights.slots import all_slots, substituted, weights_of

_usable: set[nn.Module] = set()  # the modules with slices that may be called at the moment


class Slices:
    """As it stands, that of a rank whose weights are all whole."""

    def __init__(self) -> None:
        self.cuts: dict[Tensor, Cut] = {}  # of all the model's weights, on whichever stage
        self.partial: set[Tensor] = set()  # whole, but each rank has only a term of the gradient
        self.inner: set[nn.Module] = set()  # those whose output differs from rank to rank
        self.vocabularies: dict[nn.Module, DividedVocabulary] = {}  # by head

    def in_use(self, generators: Sequence[torch.Generator]) -> AbstractContextManager[Any]:
        """Around a pass. `generators` are those of this rank's device."""
        return ExitStack()

    def set_aside(self) -> AbstractContextManager[Any]:
        """In this block, each slice is replaced by its whole weight, on the meta device."""
        return ExitStack()

    def whole_shape(self, weight: Tensor) -> torch.Size:
        if weight in self.cuts:
            return self.cuts[weight].whole_shape(weight.shape)
        return weight.shape

    def part(self, weight: Tensor, whole: Tensor) -> Tensor:
        """What this rank keeps of something that has the shape of the whole weight."""
        return whole

    def joined(self, weight: Tensor, part: Tensor) -> Tensor:
        """The inverse. All the tensor ranks of a stage that holds the weight call this."""
        return part


class PlannedSlices(Slices):
    """Making one cuts the model's weights. The rest of one that is in a file is not read."""

    def __init__(self, model: nn.Module, plan: Plan, group: TensorGroup) -> None:
        super().__init__()
        self._model = model
        self._group = group
        self.cuts = plan.cuts(model)
        inner = (region.path(name) for region in plan.regions for name in region.inner)
        self.partial.update(w for w in map(model.get_parameter, inner) if w not in self.cuts)
        for weight in self.cuts:
            own = self.part(weight, weight.detach())
            swap_contents(weight, own.requires_grad_(weight.requires_grad))  # ties stay as they are
        self.vocabularies = self._vocabularies_of(plan.heads)
        self._tables: Mapping[Any, DividedVocabulary] = self._vocabularies_of(plan.tables)
        self._holders = {
            module
            for module in model.modules()
            if not self.cuts.keys().isdisjoint(weights_of(module).values())
        }
        for module in self._holders:
            module.register_forward_pre_hook(_require_usable)
        self._regions = [RegionHooks(model, region, group) for region in plan.regions]
        for region in plan.regions:
            scope = model.get_submodule(region.scope)
            self.inner.update(set(scope.modules()) - {scope, scope.get_submodule(region.row)})

    @contextmanager
    def in_use(self, generators: Sequence[torch.Generator]) -> Iterator[None]:
        """Hooks last for one pass only, so that the model stays the user's to copy and save."""
        with ExitStack() as stack:
            stack.enter_context(self._allowed())
            for hooks in self._regions:
                hooks.attach(generators, stack)
            for table, vocabulary in self._tables.items():
                vocabulary.attach_to_table(table, stack)
            for head, vocabulary in self.vocabularies.items():
                vocabulary.attach_to_head(head, stack)
            yield

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        slots = [slot for slot in all_slots([self._model]) if slot.tensor in self.cuts]
        wholes = {
            weight: nn.Parameter(weight.new_empty(self.whole_shape(weight), device="meta"))
            for weight in self.cuts
        }
        with self._allowed(), substituted(slots, [wholes[slot.tensor] for slot in slots]):
            yield

    def part(self, weight: Tensor, whole: Tensor) -> Tensor:
        if weight not in self.cuts:
            return whole
        return self.cuts[weight].slice_of(whole, self._group.place)

    def joined(self, weight: Tensor, part: Tensor) -> Tensor:
        if weight not in self.cuts:
            return part
        if part.is_meta:  # another stage has it
            return part.new_empty(self.whole_shape(weight))
        return self.cuts[weight].joined(part, self._group)

    @contextmanager
    def _allowed(self) -> Iterator[None]:
        _usable.update(self._holders)
        try:
            yield
        finally:
            _usable.difference_update(self._holders)

    def _vocabularies_of(self, names: list[str]) -> dict[nn.Module, DividedVocabulary]:
        modules = map(self._model.get_submodule, names)
        return {
            m: DividedVocabulary(self.cuts[m.get_parameter("weight")], self._group) for m in modules
        }


def is_sliced(model: nn.Module) -> bool:
    return any(_require_usable in hooks_of(module) for module in model.modules())


def _require_usable(module: nn.Module, _: Any) -> None:
    """On its own, the model would take one rank's term for the sum."""
    if module not in _usable and not all(w.is_meta for w in module.parameters(recurse=False)):
        raise InputError(
            "This model's weights are divided among tensor ranks, so only its Pipeline can run it. "
            "Call pipe(inputs) or pipe.generate on every rank, or load pipe.state_dict() into a "
            "new model."
        )

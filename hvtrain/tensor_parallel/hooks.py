"""The hooks at the two ends of a region: its sums, and its own random numbers."""

import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.internals import no_dispatch, no_function_modes
from hvtrain.randomness import derive_seed
from hvtrain.tensor_parallel.adjustments import Adjustments
from hvtrain.tensor_parallel.plan import Region
from hvtrain.tensor_parallel.sums import Summing, summed

_AFTER_THE_REGION = -1  # in the place of a tensor rank, for the seed that all go on from


class RegionHooks:
    def __init__(self, model: nn.Module, region: Region, group: Summing) -> None:
        self._scope = model.get_submodule(region.scope)
        self._adjustments = Adjustments(self._scope, region, group.size)
        self._region = region
        self._group = group
        self._generators: Sequence[torch.Generator] = ()
        self._entered: tuple[Tensor, Tensor] | None = None  # the latest input, and what it became
        self._states: list[tuple[torch.Generator, Tensor, Tensor]] = []  # shared, and this rank's

    def attach(self, generators: Sequence[torch.Generator], stack: ExitStack) -> None:
        """`generators` are those that dropout draws from on this rank's device."""
        region = self._region
        scope = self._scope
        self._generators = generators
        self._adjustments.make(stack)
        stack.callback(self._forget)
        for name in region.entries:
            enter = partial(self._enter, name == region.entries[0])
            layer = scope.get_submodule(name)
            stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
        # Before the user's own hooks, which then see the sum.
        row = scope.get_submodule(region.row)
        stack.enter_context(row.register_forward_hook(self._leave, prepend=True))

    def _enter(self, is_first: bool, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_first:
            self._forget()  # a recomputation may have been broken off
            if layer.training and self._region.is_unbroken:
                self._draw_apart()
        return tuple(map(self._shared, args)), {k: self._shared(v) for k, v in kwargs.items()}

    def _shared(self, value: Any) -> Any:
        """Queries, keys and values are made from one tensor, whose gradient then needs one sum."""
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        if self._entered is None or self._entered[0] is not value:
            self._entered = value, summed(value, group=self._group, in_backward=True)
        return self._entered[1]

    def _leave(self, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        self._entered = None
        self._draw_alike()
        return summed(output, group=self._group)

    def _forget(self) -> None:
        self._entered = None
        self._states = []

    def _draw_apart(self) -> None:
        """Or the heads on different ranks would be dropped out together."""
        with no_function_modes(), no_dispatch():
            for generator in self._generators:
                shared = generator.get_state()
                generator.manual_seed(_seed_from(shared, self._group.place))
                self._states.append((generator, shared, generator.get_state()))

    def _draw_alike(self) -> None:
        """Outside a region the ranks hold copies, which must stay equal."""
        with no_function_modes(), no_dispatch():
            while self._states:
                generator, shared, own = self._states.pop()
                if torch.equal(generator.get_state(), own):
                    generator.set_state(shared)
                else:
                    generator.manual_seed(_seed_from(shared, _AFTER_THE_REGION))


def _seed_from(state: Tensor, tensor_rank: int) -> int:
    return derive_seed(zlib.crc32(state.numpy().data), tensor_rank)

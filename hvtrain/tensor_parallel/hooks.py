"""What makes a region's own code compute one rank's term, and then sums the terms."""

import copy
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.comm.tensor_group import TensorGroup
from hvtrain.internals import no_dispatch, no_function_modes
from hvtrain.randomness import derive_seed
from hvtrain.tensor_parallel.plan import Region, owner_of
from hvtrain.tensor_parallel.sums import summed

_AFTER_THE_REGION = -1  # in the place of a tensor rank, for the seed that all go on from


class RegionHooks:
    """For one pass. `generators` are those that dropout draws from on this rank's device."""

    def __init__(
        self, region: Region, group: TensorGroup, generators: Sequence[torch.Generator]
    ) -> None:
        self._region = region
        self._group = group
        self._generators = generators
        self._entered: tuple[Tensor, Tensor] | None = None  # the latest input, and what it became
        self._states: list[tuple[torch.Generator, Tensor, Tensor]] = []  # shared, and this rank's

    def attach(self, scope: nn.Module, stack: ExitStack) -> None:
        region = self._region
        stack.enter_context(counts_divided(scope, region, self._group.size))
        share_biases(scope, region, self._group.size, stack)
        for name in region.entries:
            enter = partial(self._enter, name == region.entries[0])
            layer = scope.get_submodule(name)
            stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
        # Before the user's own hooks, which then see the sum.
        row = scope.get_submodule(region.row)
        stack.enter_context(row.register_forward_hook(self._leave, prepend=True))

    def _enter(self, is_first: bool, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_first:
            self._entered = None  # a recomputation may have been broken off
            self._states = []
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


@contextmanager
def counts_divided(scope: nn.Module, region: Region, ranks: int) -> Iterator[None]:
    with ExitStack() as stack:
        for name in region.counts:
            holder: Any
            if name.startswith("config."):  # which the whole model shares, so the scope gets a copy
                stack.callback(setattr, scope, "config", scope.config)
                holder = scope.config = copy.copy(scope.config)
                key = name.removeprefix("config.")
            else:
                holder, key = owner_of(scope, name)
                stack.callback(setattr, holder, key, getattr(holder, key))
            setattr(holder, key, getattr(holder, key) // ranks)
        yield


def share_biases(scope: nn.Module, region: Region, ranks: int, stack: ExitStack) -> None:
    for name in region.row_biases:
        module, key = owner_of(scope, name)
        stack.callback(_uncover, key, module)  # an interrupt skips the hook
        stack.enter_context(module.register_forward_pre_hook(partial(_cover, key, ranks)))
        stack.enter_context(module.register_forward_hook(partial(_uncover, key), always_call=True))


def _cover(key: str, ranks: int, module: nn.Module, _: Any) -> None:
    """A plain attribute is found before the parameter of that name."""
    vars(module)[key] = module.get_parameter(key) / ranks


def _uncover(key: str, module: nn.Module, *_: Any) -> None:
    vars(module).pop(key, None)

"""Shows that a divided region gives the whole one's output, and its inputs' gradients.

One process plays each rank in turn, under the hooks that training uses.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvtrain.internals import current_node, tensor_tables
from hvtrain.tensor_parallel.counts import possible_counts
from hvtrain.tensor_parallel.hooks import RegionHooks
from hvtrain.tensor_parallel.plan import Region, owner_of
from hvtrain.weights.slots import Slot, substituted

_TOLERANCE = 3e-4


class _Finished(BaseException):
    """Ends a pass once the region has run. A model's `except Exception` must not catch it."""


class _Outcome(NamedTuple):
    output: Tensor  # of the row
    gradients: list[Tensor]  # from there, for the inputs of the module around the region


class _Player:
    """In the place of the tensor ranks. `whole` is what the forward sum should come to."""

    def __init__(self, place: int, size: int, whole: Tensor) -> None:
        self.place = place
        self.size = size
        self._whole = whole
        self.terms: list[Tensor] = []

    def add_up(self, tensor: Tensor) -> None:
        if current_node() is None:
            self.terms.append(tensor.clone())
            tensor.copy_(self._whole)
        else:  # the rest of the backward pass is linear, so the ranks' mean will hold the sum
            tensor.mul_(self.size)


class Trial:
    """`run` calls the model, alike each time."""

    def __init__(self, model: nn.Module, run: Callable[[], Any], ranks: int) -> None:
        self._model = model
        self._run = run
        self._ranks = ranks

    def passed(self, region: Region) -> Region | None:
        """The region with the counts under which it is right, if there are any."""
        whole = self._observe(region)
        for counts in possible_counts(self._model.get_submodule(region.scope), region, self._ranks):
            tried = region._replace(counts=counts)
            with suppress(Exception):  # most wrong counts end in a shape that does not fit
                if self._is_right(tried, whole):
                    return tried
        return None

    def _is_right(self, region: Region, whole: _Outcome) -> bool:
        outcomes = [self._play(region, rank, whole.output) for rank in range(self._ranks)]
        total = torch.stack([outcome.output for outcome in outcomes]).sum(0)
        by_input = zip(*(outcome.gradients for outcome in outcomes), strict=True)
        means = [torch.stack(gradients).mean(0) for gradients in by_input]
        pairs = zip([total, *means], [whole.output, *whole.gradients], strict=True)
        return all((found - right).norm() <= _TOLERANCE * right.norm() for found, right in pairs)

    def _play(self, region: Region, rank: int, whole: Tensor) -> _Outcome:
        """With that rank's term for the output."""
        player = _Player(rank, self._ranks, whole)
        slots = []
        slices = []
        for name, cut in region.cuts.items():
            module, key = owner_of(self._model, region.path(name))
            slots.append(Slot(module, tensor_tables(module)[0], key))
            slices.append(nn.Parameter(cut.slice_of(slots[-1].tensor.detach(), rank)))
        with substituted(slots, slices), ExitStack() as stack:
            RegionHooks(self._model, region, player).attach((), stack)
            gradients = self._observe(region).gradients
        return _Outcome(player.terms[0], gradients)

    def _observe(self, region: Region) -> _Outcome:
        """Of the region's first call. The module around it runs on to its end."""
        scope = self._model.get_submodule(region.scope)
        leaves: list[Tensor] = []
        outputs: list[Tensor] = []

        def as_leaf(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.requires_grad):
                return value
            leaves.append(value.detach().requires_grad_())
            return leaves[-1].clone()

        def start(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return tuple(map(as_leaf, args)), {key: as_leaf(own) for key, own in kwargs.items()}

        def keep(_: nn.Module, args: Any, output: Tensor) -> None:
            outputs.append(output.clone())

        def finish(*_: Any) -> None:
            raise _Finished

        with ExitStack() as hooks, torch.enable_grad(), suppress(_Finished):
            hooks.enter_context(
                scope.register_forward_pre_hook(start, prepend=True, with_kwargs=True)
            )
            hooks.enter_context(scope.get_submodule(region.row).register_forward_hook(keep))
            hooks.enter_context(scope.register_forward_hook(finish))
            self._run()
        output = outputs[0]
        if not (leaves and output.requires_grad):
            return _Outcome(output.detach(), [])
        slope = torch.empty_like(output).normal_(generator=torch.Generator().manual_seed(0))
        gradients = torch.autograd.grad(output, leaves, slope, materialize_grads=True)
        return _Outcome(output.detach(), list(gradients))

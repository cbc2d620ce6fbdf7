"""Shows that the ranks' terms add up to a region's output. One process plays each rank in turn."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.internals import tensor_tables
from hvtrain.tensor_parallel.adjustments import CONFIG, Adjustments
from hvtrain.tensor_parallel.layers import input_dim
from hvtrain.tensor_parallel.plan import Region, is_within, join, owner_of
from hvtrain.weights.slots import Slot, substituted

_TOLERANCE = 1e-4
_HEADS = re.compile(r"(?!d_|dim|size)(.*_)?n?(heads?|kv)(_per_partition)?")
_GROUPS = re.compile(r".*_(groups|rep)")  # of the queries that share a key
_NO_WIDTH = re.compile(r"(?<!all_)head_(dim|size)|^d_head|idx|layer|_groups")


class _Finished(BaseException):
    """Ends a pass once the region has run. A model's `except Exception` must not catch it."""


def proved(
    model: nn.Module, region: Region, run: Callable[[], Any], expected: Tensor, ranks: int
) -> Region | None:
    """The region with the counts under which its row gives what is `expected`, if any do."""
    for counts in _possible_counts(model.get_submodule(region.scope), region, ranks):
        tried = region._replace(counts=counts)
        with suppress(Exception):  # most wrong counts end in a shape that does not fit
            total = sum(_term(model, tried, run, expected, rank, ranks) for rank in range(ranks))
            if (total - expected).norm() < _TOLERANCE * expected.norm():
                return tried
    return None


@torch.no_grad()
def _term(
    model: nn.Module, region: Region, run: Callable[[], Any], whole: Tensor, rank: int, ranks: int
) -> Tensor:
    """That rank's output of the row. The module around the region runs on to its end."""
    scope = model.get_submodule(region.scope)
    terms = []
    slots = []
    slices: list[Tensor] = []
    for name, cut in region.cuts.items():
        module, key = owner_of(scope, name)
        slots.append(Slot(module, tensor_tables(module)[0], key))
        slices.append(nn.Parameter(cut.slice_of(slots[-1].tensor, rank)))

    def keep(_: nn.Module, args: Any, output: Tensor) -> Tensor:
        terms.append(output)
        return whole.clone()

    def finish(*_: Any) -> None:
        raise _Finished

    with ExitStack() as stack, suppress(_Finished):
        stack.enter_context(substituted(slots, slices))
        Adjustments(scope, region, ranks).make(stack)
        stack.enter_context(scope.get_submodule(region.row).register_forward_hook(keep))
        stack.enter_context(scope.register_forward_hook(finish))
        run()
    return terms[0]


def _possible_counts(scope: nn.Module, region: Region, ranks: int) -> Iterator[list[str]]:
    """The likeliest first. Most models take their widths from their tensors."""
    sizes = {width for cut in region.cuts.values() for width in (*cut.parts, sum(cut.parts))}
    has_whole_keys = any(not _has_cuts(region, name) for name in region.entries)
    certain = []
    heads = []
    widths = []
    for prefix, module in scope.named_modules():
        if cut := region.cuts.get(join(prefix, "weight")):
            certain += [join(prefix, key) for key in _counts_of_layer(module, cut.dim)]
        elif _has_cuts(region, prefix):
            for key, value in vars(module).items():
                if type(value) is not int or value % ranks:
                    continue
                if _GROUPS.fullmatch(key) and has_whole_keys:
                    certain.append(join(prefix, key))
                elif _HEADS.fullmatch(key):
                    heads.append(join(prefix, key))
                elif value in sizes and not _NO_WIDTH.search(key):
                    widths.append(join(prefix, key))
    choices = [heads, heads + widths, [], widths]
    if hasattr(vars(scope).get("config"), "num_attention_heads"):
        choices.append([*heads, f"{CONFIG}num_attention_heads"])
    for chosen in dict.fromkeys(map(tuple, choices)):
        yield [*certain, *chosen]


def _has_cuts(region: Region, module: str) -> bool:
    return any(is_within(name, module) for name in region.cuts)


def _counts_of_layer(layer: nn.Module, dim: int) -> list[str]:
    if input_dim(layer) == 0 and dim == 1:
        return ["nf"]  # the width of the output of GPT-2's layer
    if isinstance(layer, nn.Conv1d) and layer.groups > 1:
        return ["groups"]
    return []

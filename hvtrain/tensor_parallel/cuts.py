"""Which slices of a region's weights each rank needs.

The gradient tells: one that starts from a rank's share of the row's input is zero for all that
this share does not depend on. So no name is needed, and fused projections may have any layout.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from hvtrain.tensor_parallel.graph import Call
from hvtrain.tensor_parallel.layers import input_dim, is_experts
from hvtrain.tensor_parallel.plan import Region, is_within, join
from hvtrain.weights.cut import Cut

Cuts = dict[str, Cut]
_MOST_EQUAL_PARTS = 3  # queries, keys and values


def possible_cuts(scope: nn.Module, region: Region, call: Call, ranks: int) -> Iterator[Cuts]:
    """`call` is one of the region's row. A trial must show which of them is right, if any is."""
    row = scope.get_submodule(region.row)
    if is_experts(row):
        yield from _of_experts(row, ranks)
    elif call.input_shape is not None and call.input_shape[-1] % ranks == 0:
        before = _before_the_row(scope, region, call, ranks)
        if before:
            yield before | _of_row(row, region.row, ranks)


def _of_row(row: nn.Module, prefix: str, ranks: int) -> Cuts:
    """LoRA's first half takes the same input as the layer that it adapts."""
    cuts = {}
    for name, layer in row.named_modules():
        dim = input_dim(layer)
        if dim is not None and not name.startswith("lora_B"):
            width = layer.get_parameter("weight").size(dim)
            cuts[join(prefix, name, "weight")] = Cut(dim, [width], ranks)
    return cuts


def _of_experts(experts: nn.Module, ranks: int) -> Iterator[Cuts]:
    """Each expert's MLP is cut. Its matrices may be transposed, and two may be fused either way."""
    down = experts.get_parameter("down_proj")
    for down_dim, up_dim in ((2, 1), (1, 2)):
        width = down.size(down_dim)
        if width % ranks:
            continue
        for is_interleaved in (False, True):
            cuts = {"down_proj": Cut(down_dim, [width], ranks)}
            for name, weight in experts.named_parameters(recurse=False):
                if name.startswith("down_proj"):
                    continue
                dim = min(up_dim, weight.dim() - 1)  # a bias has one fewer
                parts = [width] * (weight.size(dim) // width)
                if is_interleaved:
                    parts = [weight.size(dim)]
                cuts[name] = Cut(dim, parts, ranks)
            yield cuts


def _before_the_row(scope: nn.Module, region: Region, call: Call, ranks: int) -> Cuts:
    """A weight that several ranks need the same part of is left out, and so stays whole."""
    weights = {n: scope.get_parameter(n) for n in region.inner if not is_within(n, region.row)}
    by_rank = [_needs([*weights.values()], call, rank, ranks) for rank in range(ranks)]
    needs = dict(zip(weights, zip(*by_rank, strict=True), strict=True))
    cuts: Cuts = {}
    # Matrices first: a key's bias has no gradient to tell by, and is cut as its matrix is.
    for name in sorted(weights, key=lambda name: -weights[name].dim()):
        matrix = cuts.get(name.removesuffix("bias") + "weight")
        if matrix is not None:
            cuts[name] = Cut(0, matrix.parts, ranks)
        elif weights[name].dim() and (cut := _cut_for(needs[name])):
            cuts[name] = cut
    return cuts


def _needs(weights: list[Tensor], call: Call, rank: int, ranks: int) -> list[list[Tensor]]:
    """For each weight and each of its dimensions, the indices that this rank depends on."""
    assert call.input_shape is not None
    start = torch.zeros(call.input_shape, device="cpu", dtype=torch.float32)
    start.chunk(ranks, -1)[rank].normal_(generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(
        call.inputs[:1], weights, [start], retain_graph=True, materialize_grads=True
    )
    found = []
    for gradient in gradients:
        is_used = gradient != 0
        along = (is_used.movedim(dim, 0) for dim in range(is_used.dim()))
        found.append([rows.reshape(len(rows), -1).any(1) for rows in along])
    return found


def _cut_for(needs: Sequence[list[Tensor]]) -> Cut | None:
    """One that gives each rank all that it needs of a weight."""
    ranks = len(needs)
    for dim, first in enumerate(needs[0]):
        for parts in _layouts(first, ranks):
            cut = Cut(dim, parts, ranks)
            is_even = sum(parts) == len(first) and not any(width % ranks for width in parts)
            if is_even and all(_covers(cut, rank, own[dim]) for rank, own in enumerate(needs)):
                return cut
    return None


def _layouts(first: Tensor, ranks: int) -> Iterator[list[int]]:
    """The usual ones come first, since a unit that a ReLU has shut off seems needed by no rank."""
    for count in range(1, _MOST_EQUAL_PARTS + 1):
        yield [len(first) // count] * count
    yield [ranks * len(list(run)) for is_needed, run in groupby(first.tolist()) if is_needed]


def _covers(cut: Cut, rank: int, is_needed: Tensor) -> bool:
    return bool(cut._replace(dim=0).slice_of(is_needed, rank).sum() == is_needed.sum())

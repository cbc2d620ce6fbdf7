"""What the terms of a loss are means over, as its graph shows at no cost.

A mean over the tokens that count must be weighted by their number, which differs between
micro-batches. The graph holds the very number, whatever the loss shifts, masks or weighs.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.errors import InputError
from hvtrain.internals import mean_divisor, node_divisor, node_input_count, node_reduction

# Between a loss and its terms, these only add, scale and move single numbers.
_LINEAR = tuple(
    f"{name}Backward"
    for name in (
        *("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "ToCopy", "Clone", "Stack"),
        *("View", "UnsafeView", "Squeeze", "Unsqueeze"),
    )
)
_SCALINGS = ("NegBackward", "ToCopyBackward", "MulBackward")
_MOST_NODES = 64


class Divisors(NamedTuple):
    first: Tensor | float | None  # that of the first term whose divisor may depend on the data
    others: list[Tensor | float]  # the loss adds up only if these keep in step with it


def divisors_of(loss: Tensor) -> Divisors:
    counts: list[Tensor | float] = []
    sizes: list[Tensor | float] = []
    pending = [loss.grad_fn]
    with suppress(InputError):  # a first pass that will be recomputed has saved nothing
        for _ in range(_MOST_NODES):
            if not pending:
                break
            node = pending.pop()
            if node is None:
                continue
            if (count := _count_of(node)) is not None:
                counts.append(count)
            elif _is_mean(node) and node_input_count(node) != 1:
                sizes.append(node_input_count(node))
            elif _is_mean(node) or node.name().startswith(_LINEAR):
                pending += [child for child, _ in reversed(node.next_functions)]
        return Divisors(counts[0] if counts else None, counts[1:] + sizes)
    return Divisors(None, [])


def _count_of(node: Any) -> Tensor | float | None:
    """For a mean cross-entropy, and for a sum that is divided by a number without a gradient."""
    if (weight := mean_divisor(node)) is not None:
        return weight.detach().float()
    if not node.name().startswith("DivBackward"):
        return None
    numerator, *rest = (child for child, _ in node.next_functions)
    if any(rest) or not _is_sum(numerator):
        return None
    # A micro-batch with nothing to count has divided zero by zero. Its gradient must be zero.
    divisor = node_divisor(node)
    if not isinstance(divisor, Tensor):
        if divisor == 0:
            node.register_hook(lambda found, _: (torch.zeros_like(found[0]), *found[1:]))
        return abs(divisor)
    if divisor.numel() != 1:
        return None
    count = divisor.detach().reshape(()).float().abs()
    node.register_hook(lambda found, _: (found[0].where(count != 0, 0), *found[1:]))
    return count


def _is_sum(node: Any) -> bool:
    while node is not None and node.name().startswith(_SCALINGS):
        children = [child for child, _ in node.next_functions if child is not None]
        node = None
        if len(children) == 1:
            node = children[0]
    if node is None:
        return False
    return node.name().startswith("SumBackward") or node_reduction(node) == "sum"


def _is_mean(node: Any) -> bool:
    return node.name().startswith("MeanBackward") or node_reduction(node) == "mean"

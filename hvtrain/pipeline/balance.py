"""The best way to cut a row of units into contiguous stages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvtrain.errors import InputError

STATE_PER_WEIGHT = 4  # the weight, its gradient, and Adam's two moments


class UnitCost(NamedTuple):
    """Seconds and activations are for one micro-batch, and zero if they were not measured."""

    parameters: int
    weight_bytes: int
    seconds: float = 0.0
    activation_bytes: int = 0


def total(costs: Sequence[UnitCost]) -> UnitCost:
    return UnitCost._make(map(sum, zip(UnitCost(0, 0), *costs, strict=True)))


def memory_bytes(cost: UnitCost, microbatches_held: int) -> int:
    return STATE_PER_WEIGHT * cost.weight_bytes + microbatches_held * cost.activation_bytes


def balance(
    costs: Sequence[UnitCost], by: str, held: Sequence[int], memory_limit: float | None = None
) -> list[int]:
    """The first unit of each stage after the first, such that the heaviest stage is lightest.

    `held` gives, for each stage, how many micro-batches' activations it keeps at once.
    """
    load = _spans([cost.seconds if by == "time" else cost.parameters for cost in costs])
    state = _spans([memory_bytes(cost, 0) for cost in costs])
    activations = _spans([cost.activation_bytes for cost in costs])
    limit = np.inf if memory_limit is None else memory_limit
    loads = [np.where(state + max(n, 1) * activations <= limit, load, np.inf) for n in held]
    heaviest, _ = _best_path(loads, np.maximum)
    if heaviest == np.inf:
        needed, _ = _best_path([state + max(n, 1) * activations for n in held], np.maximum)
        raise InputError(
            f"No split into {len(held)} stages fits memory_limit: the best needs about "
            f"{needed / 2**20:,.1f} MiB for one stage, and may use {limit / 2**20:,.1f}. Use more "
            "stages or micro-batches, or recompute=True."
        )
    # Among the splits that reach that bound, the most even one.
    _, starts = _best_path([np.where(s <= heaviest, s**2, np.inf) for s in loads], np.add)
    return starts


def _spans(values: Sequence[float]) -> np.ndarray:
    """Entry [i, j] is the sum of values[i:j], or infinite where that is empty."""
    prefix = np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])
    spans = prefix[None, :] - prefix[:, None]
    spans[np.tril_indices(len(prefix))] = np.inf
    return spans


def _best_path(stage_costs: list[np.ndarray], combine: np.ufunc) -> tuple[float, list[int]]:
    best, choices = stage_costs[0][0], []
    for cost in stage_costs[1:]:
        options = combine(best[:, None], cost)
        # Ties go to the latest cut, so that an activation stays with the layer before it.
        choices.append(len(best) - 1 - options[::-1].argmin(axis=0))
        best = options.min(axis=0)
    starts = [len(best) - 1]
    for choice in reversed(choices):
        starts.append(int(choice[starts[-1]]))
    return float(best[-1]), starts[:0:-1]

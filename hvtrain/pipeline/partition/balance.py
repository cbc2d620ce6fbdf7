"""The best way to cut a row of units into contiguous stages."""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from hvtrain.errors import InputError

STATE_PER_WEIGHT = 4  # the weight, its gradient, and Adam's two moments
_BISECTIONS = 52  # a float's precision

# For each stage and each unit that it might end before: the earliest unit at which it may begin.
Windows = list[np.ndarray]


class UnitCost(NamedTuple):
    """Seconds and activations are for one micro-batch, and zero if they were not measured."""

    parameters: int
    weight_bytes: int
    seconds: float = 0.0
    activation_bytes: int = 0
    trained_bytes: int = 0  # of the weights that are not frozen
    master_bytes: int = 0  # what float32 masters add, for those of them in half precision
    work: float = 0.0


def total(costs: Sequence[UnitCost]) -> UnitCost:
    return UnitCost(*map(sum, zip(UnitCost(0, 0), *costs, strict=True)))


def memory_bytes(cost: UnitCost, microbatches_held: int) -> int:
    """Without masters, which a Trainer may shard or offload."""
    state = cost.weight_bytes + (STATE_PER_WEIGHT - 1) * cost.trained_bytes
    return state + microbatches_held * cost.activation_bytes


def balance(
    costs: Sequence[UnitCost],
    by: str,
    held: Sequence[int],
    memory_limit: float | None = None,
    card_memory: float = np.inf,
) -> list[int]:
    """The first unit of each stage after the first, such that the heaviest stage is lightest.

    `held` gives, for each stage, how many micro-batches' activations it keeps at once. No split
    may pass the user's `memory_limit`. Without one, it keeps within `card_memory` if any does, and
    otherwise takes the least memory.
    """
    firsts = list(range(len(costs)))
    if by == "work" and len(preferred := _preferred_starts(costs)) >= len(held):
        firsts = preferred
    costs = [total(costs[start:end]) for start, end in pairwise([*firsts, len(costs)])]
    load = _running(_loads(costs, by))
    memories = [_running([memory_bytes(cost, n) for cost in costs]) for n in held]
    limit = memory_limit
    if limit is None:
        limit = card_memory
        masters = _running([cost.master_bytes for cost in costs])
        memories = [memory + masters for memory in memories]

    def within_memory(bound: float) -> Windows:
        return [_earliest(memory, bound) for memory in memories]

    def within_load(bound: float) -> Windows:
        earliest = _earliest(load, bound)
        return [np.maximum(earliest, fits) for fits in fitting]

    fitting = within_memory(limit)
    if not _has_a_split(fitting):
        needed = _lowest_bound(within_memory, max(memory[-1] for memory in memories))
        if memory_limit is not None:
            raise InputError(
                f"No split into {len(held)} stages fits memory_limit: the best needs about "
                f"{needed / 2**20:,.1f} MiB for one stage, and may use {limit / 2**20:,.1f}. Use "
                "more stages or micro-batches, or recompute=True."
            )
        fitting = within_memory(needed)
    cuts = _even_cuts(load, within_load(_lowest_bound(within_load, load[-1])))
    return [firsts[cut] for cut in cuts]


def _loads(costs: Sequence[UnitCost], by: str) -> list[float]:
    if by == "time":
        return [cost.seconds for cost in costs]
    if by == "work" and any(cost.work for cost in costs):
        return [cost.work for cost in costs]
    return [cost.parameters for cost in costs]


def _preferred_starts(costs: Sequence[UnitCost]) -> list[int]:
    """An optimizer refuses an empty list, so a frozen table or head stays with a trained layer."""
    starts = [0]
    is_first_run = True
    for is_trained, run in groupby(range(len(costs)), key=lambda n: costs[n].trained_bytes > 0):
        units = [number for number in run if costs[number].weight_bytes]
        is_long = sum(costs[number].work > 0 for number in units) > 1
        if is_trained or is_long:
            if is_first_run:
                units = units[1:]  # the first goes with whatever is before it
            starts += units
            is_first_run = False
    return starts


def _running(values: Sequence[float]) -> np.ndarray:
    return np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])


def _earliest(running: np.ndarray, bound: float) -> np.ndarray:
    return np.searchsorted(running, running - bound)


def _possible_starts(windows: Windows) -> list[np.ndarray]:
    """For each stage, and for the end: the units at which the stages before it can stop."""
    starts = [np.arange(len(windows[0])) == 0]
    for earliest in windows:
        before = np.cumsum(starts[-1]) - starts[-1]
        starts.append(before > before[earliest])
    return starts


def _has_a_split(windows: Windows) -> bool:
    """Whether the last stage can end with the last unit."""
    return bool(_possible_starts(windows)[-1][-1])


def _lowest_bound(windows: Callable[[float], Windows], enough: float) -> float:
    low = 0.0
    for _ in range(_BISECTIONS):
        middle = (low + enough) / 2
        if _has_a_split(windows(middle)):
            enough = middle
        else:
            low = middle
    return enough


def _even_cuts(load: np.ndarray, windows: Windows) -> list[int]:
    """From the last stage back, each takes as near an equal share of the rest as it may."""
    possible = _possible_starts(windows)
    cuts = [len(load) - 1]
    for stage in range(len(windows) - 1, 0, -1):
        end = cuts[-1]
        earliest = windows[stage][end]
        # Ties go to the latest cut, so that an activation stays with the layer before it.
        options = earliest + np.flatnonzero(possible[stage][earliest:end])[::-1]
        unevenness = np.abs(load[options] * (stage + 1) - load[end] * stage)
        cuts.append(int(options[unevenness.argmin()]))
    return list(reversed(cuts[1:]))

"""The best way to cut a row of units into contiguous stages."""

from collections.abc import Callable, Sequence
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


def total(costs: Sequence[UnitCost]) -> UnitCost:
    return UnitCost(
        parameters=sum(cost.parameters for cost in costs),
        weight_bytes=sum(cost.weight_bytes for cost in costs),
        seconds=sum((cost.seconds for cost in costs), 0.0),
        activation_bytes=sum(cost.activation_bytes for cost in costs),
    )


def memory_bytes(cost: UnitCost, microbatches_held: int) -> int:
    return STATE_PER_WEIGHT * cost.weight_bytes + microbatches_held * cost.activation_bytes


def balance(
    costs: Sequence[UnitCost], by: str, held: Sequence[int], memory_limit: float | None = None
) -> list[int]:
    """The first unit of each stage after the first, such that the heaviest stage is lightest.

    `held` gives, for each stage, how many micro-batches' activations it keeps at once.
    """
    if by == "time":
        load = _running([cost.seconds for cost in costs])
    else:
        load = _running([cost.parameters for cost in costs])
    memories = [_running([memory_bytes(cost, max(n, 1)) for cost in costs]) for n in held]
    limit = np.inf if memory_limit is None else memory_limit

    def within_memory(bound: float) -> Windows:
        return [_earliest(memory, bound) for memory in memories]

    def within_load(bound: float) -> Windows:
        earliest = _earliest(load, bound)
        return [np.maximum(earliest, fits) for fits in fitting]

    fitting = within_memory(limit)
    if not _has_a_split(fitting):
        needed = _lowest_bound(within_memory, max(memory[-1] for memory in memories))
        raise InputError(
            f"No split into {len(held)} stages fits memory_limit: the best needs about "
            f"{needed / 2**20:,.1f} MiB for one stage, and may use {limit / 2**20:,.1f}. Use more "
            "stages or micro-batches, or recompute=True."
        )
    return _even_cuts(load, within_load(_lowest_bound(within_load, load[-1])))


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

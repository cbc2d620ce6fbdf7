"""Schedules as data: for each worker, the list of what it does.

Stage `s` belongs to worker `s % workers`. Only `interleaved` gives a worker more than one.
"""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"
    INPUT_GRADIENT = "I"  # the half of a backward pass that the stage before waits for
    WEIGHT_GRADIENT = "W"  # the half that can fill a bubble


class Action(NamedTuple):
    kind: Kind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.microbatch}@{self.stage}"


Schedule = list[list[Action]]


def forward_only(workers: int, stages: int, microbatches: int) -> Schedule:
    return [
        _in_rounds(Kind.FORWARD, range(worker, stages, workers), workers, microbatches)
        for worker in range(workers)
    ]


def gpipe(workers: int, stages: int, microbatches: int) -> Schedule:
    return [
        _each(Kind.FORWARD, stage, microbatches) + _each(Kind.BACKWARD, stage, microbatches)
        for stage in range(stages)
    ]


def one_forward_one_backward(workers: int, stages: int, microbatches: int) -> Schedule:
    return [
        _alternate(
            _each(Kind.FORWARD, stage, microbatches),
            _each(Kind.BACKWARD, stage, microbatches),
            warm_up=stages - stage - 1,
        )
        for stage in range(stages)
    ]


def interleaved(workers: int, stages: int, microbatches: int) -> Schedule:
    # Planned for whole rounds, then trimmed: leaving actions out cannot add a deadlock.
    padded = -(-microbatches // workers) * workers
    schedule = []
    for worker in range(workers):
        own = range(worker, stages, workers)
        actions = _alternate(
            _in_rounds(Kind.FORWARD, own, workers, padded),
            _in_rounds(Kind.BACKWARD, own[::-1], workers, padded),
            warm_up=2 * (workers - worker - 1) + stages - workers,
        )
        schedule.append([action for action in actions if action.microbatch < microbatches])
    return schedule


def zero_bubble(workers: int, stages: int, microbatches: int) -> Schedule:
    """1F1B with stage `s` putting off its weight gradients by `s` micro-batches (ZB-H1)."""
    schedule = []
    for stage, plain in enumerate(one_forward_one_backward(workers, stages, microbatches)):
        weights = _each(Kind.WEIGHT_GRADIENT, stage, microbatches)
        actions = []
        for action in plain:
            if action.kind is Kind.FORWARD:
                actions.append(action)
                continue
            actions.append(action._replace(kind=Kind.INPUT_GRADIENT))
            if action.microbatch >= stage:
                actions.append(weights[action.microbatch - stage])
        schedule.append(actions + weights[max(0, microbatches - stage) :])
    return schedule


SCHEDULES: dict[str, Callable[[int, int, int], Schedule]] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": interleaved,
    "zero-bubble": zero_bubble,
}
FORWARD_ONLY = "forward-only"


def build_schedule(name: str, workers: int, stages: int, microbatches: int) -> Schedule:
    build = forward_only if name == FORWARD_ONLY else SCHEDULES[name]
    return build(workers, stages, microbatches)


def _each(kind: Kind, stage: int, microbatches: int) -> list[Action]:
    return [Action(kind, stage, microbatch) for microbatch in range(microbatches)]


def _in_rounds(kind: Kind, stages: Iterable[int], size: int, microbatches: int) -> list[Action]:
    return [
        Action(kind, stage, microbatch)
        for start in range(0, microbatches, size)
        for stage in stages
        for microbatch in range(start, min(start + size, microbatches))
    ]


def _alternate(forwards: list[Action], backwards: list[Action], warm_up: int) -> list[Action]:
    steady = list(zip(forwards[warm_up:], backwards, strict=False))
    return forwards[:warm_up] + [a for pair in steady for a in pair] + backwards[len(steady) :]

"""What a schedule is: for each worker, the list of what it computes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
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


def round_robin(stage: int, workers: int) -> int:
    return stage % workers


@dataclass(frozen=True)
class Schedule:
    name: str
    # From (a worker's stages, the number of workers, the micro-batches) to that worker's actions.
    train: Callable[[list[int], int, int], list[Action]]
    stages_per_worker: int = 1
    takes_any_multiple: bool = False  # whether a split may give each worker another number
    worker_of: Callable[[int, int], int] = round_robin  # from (stage, the number of workers)

    def build(
        self, workers: int, stages: int, microbatches: int, *, training: bool = True
    ) -> list[list[Action]]:
        owned: list[list[int]] = [[] for _ in range(workers)]
        for stage in range(stages):
            owned[self.worker_of(stage, workers)].append(stage)
        if training:
            return [self.train(own, workers, microbatches) for own in owned]
        return [in_rounds(Kind.FORWARD, own, workers, microbatches) for own in owned]


def in_rounds(kind: Kind, stages: Iterable[int], size: int, microbatches: int) -> list[Action]:
    """`size` micro-batches on each stage in turn, and then the next `size`."""
    return [
        Action(kind, stage, microbatch)
        for start in range(0, microbatches, size)
        for stage in stages
        for microbatch in range(start, min(start + size, microbatches))
    ]


def alternate(own: list[int], workers: int, microbatches: int, warm_up: int) -> list[Action]:
    """After `warm_up` forward passes, one forward and one backward pass in turn."""
    forwards = in_rounds(Kind.FORWARD, own, workers, microbatches)
    backwards = in_rounds(Kind.BACKWARD, own[::-1], workers, microbatches)
    actions = forwards[:warm_up]
    steady = forwards[warm_up:]
    for forward, backward in zip(steady, backwards, strict=False):
        actions += [forward, backward]
    return actions + backwards[len(steady) :]

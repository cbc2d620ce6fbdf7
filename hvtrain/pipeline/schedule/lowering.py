"""From a schedule's timeline to instructions: its passes, with their transfers and reductions.

All workers' instructions form one list, in which a receive is posted right after its send. Ranks
that each follow their part of it cannot deadlock, even if a send blocks until it is matched.
"""

from collections import deque
from collections.abc import Collection, Iterator
from enum import StrEnum, auto
from typing import NamedTuple

from hvtrain.pipeline.schedule.actions import Action, Kind
from hvtrain.pipeline.schedule.timeline import Span, Timeline


class Op(StrEnum):
    """Each is the name of the `Stage` method that performs it."""

    FORWARD = auto()
    BACKWARD = auto()
    INPUT_GRADIENT = auto()
    WEIGHT_GRADIENT = auto()
    RECOMPUTE = auto()
    SEND = auto()
    EXPECT_ACTIVATIONS = auto()
    EXPECT_GRADIENTS = auto()
    RECEIVE_ACTIVATIONS = auto()
    RECEIVE_GRADIENTS = auto()
    ARM_REDUCTION = auto()
    REDUCE = auto()


PASSES = frozenset(Op[kind.name] for kind in Kind)


class Instruction(NamedTuple):
    op: Op
    phase: str
    stage: int
    microbatch: int


def lower(
    spans: list[Span], stages: int, recomputed: Collection[int], *, reduces: bool
) -> list[Instruction]:
    """With `reduces`, a stage's gradients are summed during and after its last backward pass."""
    last = max((span.action.microbatch for span in spans), default=0)
    timed: list[tuple[float, bool, list[Instruction]]] = []
    for action, _, start, end in spans:
        closes = action.kind in (Kind.BACKWARD, Kind.WEIGHT_GRADIENT) and action.microbatch == last
        phase = "forward" if action.kind is Kind.FORWARD else "backward"
        before, after = [
            [Instruction(op, phase, stage, action.microbatch) for op, stage in steps]
            for steps in (
                _up_to_pass(action, stages, action.stage in recomputed, reduces and closes),
                _after_pass(action, stages, reduces and closes),
            )
        ]
        timed += [(start, True, before), (end, False, after)]
    return [step for *_, steps in sorted(timed, key=lambda entry: entry[:2]) for step in steps]


def with_whole_forwards(timeline: Timeline) -> list[Span]:
    """Another order for one thread, in which the stages of each forward pass are adjacent."""
    queues = [deque(s for s in timeline.spans if s.worker == w) for w in range(timeline.workers)]
    order: list[Span] = []
    while any(queues):
        for queue in reversed(queues):
            while queue and queue[0].action.kind is not Kind.FORWARD:
                order.append(queue.popleft())
        order += [queue.popleft() for queue in queues if queue]
    return [span._replace(start=time, end=time + 1) for time, span in enumerate(order)]


def _up_to_pass(
    action: Action, stages: int, recomputes: bool, reduces: bool
) -> Iterator[tuple[Op, int]]:
    kind, stage, _ = action
    if kind is Kind.FORWARD and stage > 0:
        yield Op.RECEIVE_ACTIVATIONS, stage
    if kind in (Kind.BACKWARD, Kind.INPUT_GRADIENT):
        if recomputes:  # first, so that it overlaps the wait for the gradients
            yield Op.RECOMPUTE, stage
        if stage < stages - 1:
            yield Op.RECEIVE_GRADIENTS, stage
    if reduces:
        yield Op.ARM_REDUCTION, stage
    yield Op[kind.name], stage


def _after_pass(action: Action, stages: int, reduces: bool) -> Iterator[tuple[Op, int]]:
    kind, stage, _ = action
    if kind is Kind.FORWARD and stage < stages - 1:
        yield from [(Op.SEND, stage), (Op.EXPECT_ACTIVATIONS, stage + 1)]
    if kind in (Kind.BACKWARD, Kind.INPUT_GRADIENT) and stage > 0:
        yield from [(Op.SEND, stage), (Op.EXPECT_GRADIENTS, stage - 1)]
    if reduces:
        yield Op.REDUCE, stage

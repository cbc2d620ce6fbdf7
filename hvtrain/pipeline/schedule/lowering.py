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
    FOLLOW_TRANSFERS = auto()
    ARM_REDUCTION = auto()
    REDUCE = auto()


PASSES = frozenset(Op[kind.name] for kind in Kind)
_REDUCTIONS = (Op.ARM_REDUCTION, Op.REDUCE)
_TRANSFERS = (Op.SEND, Op.EXPECT_ACTIVATIONS, Op.EXPECT_GRADIENTS)


class Instruction(NamedTuple):
    op: Op
    phase: str
    stage: int
    microbatch: int


class _Group(NamedTuple):
    """Instructions that stay together, at the start or the end of a pass."""

    time: float
    starts_a_pass: bool
    instructions: list[Instruction]


def lower(
    spans: list[Span], stages: int, recomputed: Collection[int], *, reduces: bool
) -> list[Instruction]:
    """With `reduces`, a stage's gradients are summed during and after its last backward pass."""
    last = max((span.action.microbatch for span in spans), default=0)
    groups = []
    for action, _, start, end in spans:
        closes = action.kind in (Kind.BACKWARD, Kind.WEIGHT_GRADIENT) and action.microbatch == last
        before = _up_to_pass(action, stages, action.stage in recomputed, reduces and closes)
        after = _after_pass(action, stages, reduces and closes)
        groups.append(_Group(start, True, _instructions(action, before)))
        groups.append(_Group(end, False, _instructions(action, after)))
    # At one moment, what ends comes before what starts, so that a send precedes its receive.
    groups.sort(key=lambda group: (group.time, group.starts_a_pass))
    return [instruction for group in groups for instruction in group.instructions]


def with_reductions_last(own: list[Instruction]) -> list[Instruction]:
    """One rank's instructions, with no reduction before its last transfer.

    NCCL's communicators may deadlock if they run side by side. Little overlap is lost: the first
    stage's last backward pass comes after its last transfer, and the others have finished by then.
    """
    transfers = [number for number, instruction in enumerate(own) if instruction.op in _TRANSFERS]
    if not transfers:
        return own
    end = transfers[-1] + 1
    kept = [instruction for instruction in own[:end] if instruction.op not in _REDUCTIONS]
    moved = [instruction for instruction in own[:end] if instruction.op in _REDUCTIONS]
    return [*kept, own[end - 1]._replace(op=Op.FOLLOW_TRANSFERS), *moved, *own[end:]]


def with_whole_forwards(timeline: Timeline) -> list[Span]:
    """Another order for one thread, in which the stages of each forward pass are adjacent."""
    queues: list[deque[Span]] = [deque() for _ in range(timeline.workers)]
    for span in timeline.spans:
        queues[span.worker].append(span)
    order: list[Span] = []
    while any(queues):
        for queue in reversed(queues):
            while queue and queue[0].action.kind is not Kind.FORWARD:
                order.append(queue.popleft())
        order += [queue.popleft() for queue in queues if queue]
    return [span._replace(start=time, end=time + 1) for time, span in enumerate(order)]


def _instructions(action: Action, steps: Iterator[tuple[Op, int]]) -> list[Instruction]:
    phase = "forward" if action.kind is Kind.FORWARD else "backward"
    return [Instruction(op, phase, stage, action.microbatch) for op, stage in steps]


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
        yield Op.SEND, stage
        yield Op.EXPECT_ACTIVATIONS, stage + 1
    if kind in (Kind.BACKWARD, Kind.INPUT_GRADIENT) and stage > 0:
        yield Op.SEND, stage
        yield Op.EXPECT_GRADIENTS, stage - 1
    if reduces:
        yield Op.REDUCE, stage

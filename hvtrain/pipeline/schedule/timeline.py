"""What can be known of a schedule without running it: that it is sound, and what it costs."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hvtrain.pipeline.schedule.actions import Action, Kind

Cost = Callable[[Action], float]
# What an action does to the number of micro-batches whose activations its stage holds.
CHANGE_IN_FLIGHT = {Kind.FORWARD: 1, Kind.BACKWARD: -1, Kind.WEIGHT_GRADIENT: -1}
_COMPLETE = (
    {Kind.FORWARD},
    {Kind.FORWARD, Kind.BACKWARD},
    {Kind.FORWARD, Kind.INPUT_GRADIENT, Kind.WEIGHT_GRADIENT},
)


class ScheduleError(ValueError):
    pass


class Span(NamedTuple):
    action: Action
    worker: int
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    spans: list[Span]  # each comes after those that it depends on
    workers: int

    @property
    def makespan(self) -> float:
        return max((span.end for span in self.spans), default=0.0)

    @property
    def bubble(self) -> float:
        """The share of the workers' time that is idle."""
        busy = sum(span.end - span.start for span in self.spans)
        if not busy:
            return 0.0
        return 1 - busy / (self.workers * self.makespan)

    def peak_activations(self) -> dict[int, int]:
        """For each stage, the most micro-batches whose activations it holds at once."""
        held: Counter[int] = Counter()
        peak: Counter[int] = Counter()
        for span in self.spans:
            kind, stage, _ = span.action
            held[stage] += CHANGE_IN_FLIGHT.get(kind, 0)
            peak[stage] = max(peak[stage], held[stage])
        return dict(peak)


def unit_cost(action: Action) -> float:
    return 2.0 if action.kind is Kind.BACKWARD else 1.0


def simulate(schedule: list[list[Action]], cost: Cost = unit_cost) -> Timeline:
    """The cost model: each action starts when its worker is free and its input has been made."""
    stages = 1 + max((action.stage for actions in schedule for action in actions), default=0)
    queues = [deque(actions) for actions in schedule]
    free_at = [0.0] * len(schedule)
    ends: dict[Action, float] = {}
    blocked: dict[Action, list[int]] = defaultdict(list)
    runnable = deque(range(len(schedule)))
    spans = []
    while runnable:
        worker = runnable.popleft()
        while queues[worker]:
            action = queues[worker][0]
            needs = list(prerequisites(action, stages))
            if missing := [need for need in needs if need not in ends]:
                blocked[missing[0]].append(worker)
                break
            start = max([free_at[worker], *(ends[need] for need in needs)])
            ends[action] = free_at[worker] = start + cost(action)
            spans.append(Span(queues[worker].popleft(), worker, start, ends[action]))
            runnable.extend(blocked.pop(action, ()))
    if blocked:
        waits = []
        for need, waiting in blocked.items():
            waits += [f"{queues[worker][0]} waits for {need}" for worker in waiting]
        raise ScheduleError(f"deadlock: {'; '.join(waits)}")
    return Timeline(spans, len(schedule))


def prerequisites(action: Action, stages: int) -> Iterator[Action]:
    kind, stage, microbatch = action
    if kind is Kind.FORWARD:
        if stage > 0:
            yield Action(kind, stage - 1, microbatch)
    elif kind is Kind.WEIGHT_GRADIENT:
        yield Action(Kind.INPUT_GRADIENT, stage, microbatch)
    else:
        yield Action(Kind.FORWARD, stage, microbatch)
        if stage < stages - 1:
            yield Action(kind, stage + 1, microbatch)


def validate(schedule: list[list[Action]], stages: int, microbatches: int) -> Timeline:
    """Prove that the schedule does everything once, in the order that the links need, and ends."""
    order: dict[tuple[Kind, int], list[int]] = defaultdict(list)
    owners: dict[int, int] = {}
    for worker, actions in enumerate(schedule):
        for action in actions:
            if owners.setdefault(action.stage, worker) != worker or action.stage >= stages:
                raise ScheduleError(f"{action} does not belong to worker {worker}")
            order[action.kind, action.stage].append(action.microbatch)
    kinds = {kind for kind, _ in order}
    if microbatches and kinds not in _COMPLETE:
        raise ScheduleError(f"{sorted(map(str, kinds))} do not make up a whole pass")
    for kind in kinds:
        for stage in range(stages):
            if order[kind, stage] != list(range(microbatches)):
                raise ScheduleError(
                    f"stage {stage} must do {kind} once for each of {microbatches} micro-batches, "
                    f"in order, but does {order[kind, stage]}"
                )
    return simulate(schedule)

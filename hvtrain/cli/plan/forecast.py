"""The split that training would choose, and what each of its stages would cost."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from hvtrain.cli.chrome_trace import MAX_ACTIONS
from hvtrain.cli.plan.dry_run import DryRun, StageCost, largest_microbatches
from hvtrain.errors import InputError
from hvtrain.pipeline.partition.assign import PartitionOptions, partition_layers
from hvtrain.pipeline.partition.balance import STATE_PER_WEIGHT, UnitCost, balance
from hvtrain.pipeline.partition.layout import count_stages, microbatches_held, recomputed_stages
from hvtrain.pipeline.partition.split_points import layers_of
from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.pipeline.schedule.actions import Action, Kind
from hvtrain.pipeline.schedule.timeline import Timeline, simulate, unit_cost
from hvtrain.uniter.commands.preflight import update_shape
from hvtrain.uniter.config.options import Options
from hvtrain.uniter.data.corpus import Shard
from hvtrain.uniter.tasks.base import Task
from hvtrain.uniter.tasks.registry import make_task
from hvtrain.weights.levels import OptLevel, find_level

_MASTER_BYTES = 4
_WORTH_SAYING = 0.01  # of the devices' time


class Alternative(NamedTuple):
    """A split by the operations that were counted, where training's own estimates them."""

    split: list[str]
    bubble: float


@dataclass(frozen=True)
class Stage:
    device: int
    first_module: str
    parameters: int
    share_of_work: float
    state_bytes: int
    activation_bytes: int | None  # at the schedule's peak


@dataclass(frozen=True)
class Forecast:
    stages: list[Stage]
    microbatches: int
    timeline: Timeline  # in units of an average forward pass
    better: Alternative | None
    without_data: str | None  # why the training data could not be read

    @property
    def assumption(self) -> str:
        measure = "linear layers' weights" if self.without_data else "floating-point operations"
        return f"a stage's time goes with its {measure}"


def make_forecast(options: Options) -> Forecast:
    task = make_task(options, Shard())
    level = find_level(options.precision)
    schedule = SCHEDULES[options.pipeline_schedule]
    workers = options.pipeline_stages
    count = count_stages(workers, options.pipeline_split, schedule)
    microbatches = update_shape(task).microbatches
    _require_size(microbatches, count)
    recomputed = recomputed_stages(options.pipeline_recompute, count)
    held = microbatches_held(schedule, workers, count, microbatches, recomputed)
    dry_run = DryRun(task, level)
    layers = layers_of(dry_run.model) or []
    wanted = PartitionOptions(count, options.pipeline_split, "work", held, None)
    partition = partition_layers(dry_run.model, layers, wanted, None)
    members = partition.layers or []
    runs, work, without_data = _measure(dry_run, members, task)

    actions = schedule.build(workers, count, microbatches)
    starts = list(accumulate(len(stage) for stage in members[:-1]))
    shares = _shares(work, starts)
    timeline = _simulate(actions, shares, recomputed)
    peaks = timeline.peak_activations()
    stages = []
    for n, (start, cost) in enumerate(zip([0, *starts], partition.costs, strict=True)):
        kept = [_peak_bytes(run[n], peaks[n], n in recomputed) for run in runs]
        stage = Stage(
            device=schedule.worker_of(n, workers),
            first_module=layers[start][0],
            parameters=cost.parameters,
            share_of_work=shares[n],
            state_bytes=_state_bytes(cost, level),
            activation_bytes=max(kept, default=None),
        )
        stages.append(stage)

    by_work = balance([UnitCost(0, 0, seconds=own) for own in work], "time", held)
    bubble = _simulate(actions, _shares(work, by_work), recomputed).bubble
    better = None
    if bubble < timeline.bubble - _WORTH_SAYING:
        better = Alternative([layers[start][0] for start in by_work], bubble)
    return Forecast(stages, microbatches, timeline, better, without_data)


def _require_size(microbatches: int, stages: int) -> None:
    if microbatches * stages > MAX_ACTIONS:
        raise InputError(
            f"{microbatches:,} micro-batches on {stages} stages pass the limit of {MAX_ACTIONS:,} "
            "forward passes a plan. Lower pipeline_microbatches or gradient_accumulation_steps."
        )


def _measure(
    dry_run: DryRun, stages: list[list[nn.Module]], task: Task[Any]
) -> tuple[list[list[StageCost]], list[float], str | None]:
    """The stages' costs for each source, each layer's work, and why there is no data, if so."""
    try:
        samples = list(largest_microbatches(task))
    except InputError as error:
        return [], [_linear_weights(layer) for stage in stages for layer in stage], str(error)
    runs = [dry_run.run(stages, inputs) for _, inputs in samples]
    operations = [[float(count) for cost in run for count in cost.operations] for run in runs]
    return runs, np.average(operations, 0, [share for share, _ in samples]).tolist(), None


def _shares(work: Sequence[float], starts: Sequence[int]) -> list[float]:
    return [sum(work[start:end]) / sum(work) for start, end in pairwise([0, *starts, len(work)])]


def _simulate(
    actions: list[list[Action]], shares: Sequence[float], recomputed: Collection[int]
) -> Timeline:
    def cost(action: Action) -> float:
        passes = unit_cost(action)
        if action.kind in (Kind.BACKWARD, Kind.INPUT_GRADIENT) and action.stage in recomputed:
            passes += 1  # the forward pass again
        return passes * shares[action.stage] * len(shares)

    return simulate(actions, cost)


def _linear_weights(layer: nn.Module) -> float:
    """Embedding tables are large but cost no time, so they are left out."""
    return sum(inner.weight.numel() for inner in layer.modules() if isinstance(inner, nn.Linear))


def _state_bytes(cost: UnitCost, level: OptLevel) -> int:
    if level.model_dtype is not None and level.master_weights:
        # The model's weights and gradients, and the optimizer's float32 set.
        return 2 * cost.weight_bytes + STATE_PER_WEIGHT * _MASTER_BYTES * cost.parameters
    return STATE_PER_WEIGHT * cost.weight_bytes


def _peak_bytes(cost: StageCost, in_flight: int, is_recomputed: bool) -> int:
    if is_recomputed:
        return cost.saved_bytes + (in_flight - 1) * cost.input_bytes
    return in_flight * cost.saved_bytes

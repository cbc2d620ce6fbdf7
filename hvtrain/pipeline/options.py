"""A Pipeline's arguments, and the split that they lead to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import nn

from hvtrain.comm.mesh import Mesh
from hvtrain.devices.choose import DeviceName
from hvtrain.errors import InputError, require_choice, require_count
from hvtrain.job import current_job
from hvtrain.pipeline.cutting import Cutting
from hvtrain.pipeline.defaults import Defaults
from hvtrain.pipeline.packed import markers_of
from hvtrain.pipeline.partition.assign import Partition, PartitionOptions
from hvtrain.pipeline.partition.layout import lay_out, microbatches_held
from hvtrain.pipeline.partition.split_points import find_modules
from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.weights.quantised import register_scales


@dataclass(frozen=True)
class PipelineOptions:
    """The arguments of `Pipeline` after the model, with the same defaults. It describes them."""

    devices: Sequence[DeviceName] | None = None
    split: Sequence[str] | None = None
    microbatches: int | None = None
    schedule: str | None = None
    recompute: bool | Sequence[int] = False
    stages: int | None = None
    balance: str = "work"
    sample: Any = None
    memory_limit: float | None = None
    through_host: Sequence[tuple[int, int]] = ()
    prove: bool = True


class SplitPlan(NamedTuple):
    split_model: SplitModel  # not yet placed or connected
    partition: Partition
    microbatches: int
    most_tokens: float  # in one, unless the user has chosen their number


def plan_split(
    model: nn.Module,
    options: PipelineOptions,
    mesh: Mesh | None = None,
    card_bytes: float | None = None,
) -> SplitPlan:
    """Every rank calls this. It moves nothing, so the model may be on the meta device.

    `mesh` and `card_bytes` are those of a job that is only being planned.
    """
    _check(model, options)
    register_scales(model)
    mesh = mesh or current_job().mesh
    schedule = SCHEDULES[options.schedule or "1f1b"]
    laps, rest = divmod(len(options.split or ()) + 1, mesh.stages)
    if options.schedule is None and mesh.stages > 1 and laps > 1 and not rest:
        schedule = SCHEDULES["interleaved"]
    layout = lay_out(
        mesh, options.devices, options.stages, options.split, schedule, options.recompute
    )
    defaults = Defaults(model, mesh, layout, card_bytes)
    if options.schedule is None and layout.laps == 1 and defaults.suits_zero_bubble():
        schedule = SCHEDULES["zero-bubble"]
        layout = replace(layout, schedule=schedule)  # whose stages lie where 1f1b's do
    workers = layout.worker_count
    stages = layout.stages

    microbatches = options.microbatches
    if microbatches is None:
        microbatches = 1 if workers == 1 else 2 * workers
    require_count("microbatches", microbatches)
    held = microbatches_held(schedule, workers, stages, microbatches, layout.recomputed)
    stage_limit = None
    if options.memory_limit is not None:  # a device's stages share its memory
        stage_limit = options.memory_limit * workers / stages
    wanted = PartitionOptions(
        stages,
        options.split,
        options.balance,
        held,
        stage_limit,
        defaults.memory_for_state,
        layout.laps,
    )

    is_free = options.schedule is None and mesh.stages > 1
    may_add_laps = workers > 1 and (is_free or schedule.takes_any_multiple)
    split_model = SplitModel(model, mesh, layout, wanted, may_add_laps=may_add_laps)
    inputs = None
    if options.sample is not None:
        inputs = Cutting(options.sample, None, microbatches, markers_of(model)).parts[0].inputs
    return SplitPlan(
        split_model, split_model.partition(inputs), microbatches, defaults.most_tokens()
    )


def _check(model: nn.Module, options: PipelineOptions) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"Pipeline needs a torch.nn.Module, not a {type(model).__name__}.")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise InputError("The model has lazy modules. Call it once before making the Pipeline.")
    if options.split is not None:
        find_modules(model, options.split)
    if options.schedule is not None:
        require_choice("schedule", options.schedule, SCHEDULES)
    require_choice("balance", options.balance, ("work", "parameters", "time"))
    if options.balance == "time" and options.sample is None:
        raise InputError("balance='time' needs sample=, the inputs of a typical batch.")
    limit = options.memory_limit
    if limit is not None and not (isinstance(limit, int | float) and limit > 0):
        raise InputError(f"memory_limit={limit!r} must be a number of bytes for one device.")

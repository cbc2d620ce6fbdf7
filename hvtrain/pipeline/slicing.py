"""Plans the division of a model among tensor ranks, or says why there is none."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from hvtrain.comm.group import Group
from hvtrain.comm.mesh import Mesh
from hvtrain.control.exceptions import headline
from hvtrain.errors import InputError
from hvtrain.internals import is_compiled
from hvtrain.pipeline.batches import call
from hvtrain.pipeline.partition.assign import Partition
from hvtrain.pipeline.partition.guess import made_up_inputs
from hvtrain.pipeline.starting_weights import sample_of
from hvtrain.tensor_parallel.plan import Plan, Region
from hvtrain.tensor_parallel.planner import Planner, Run
from hvtrain.tensor_parallel.slices import PlannedSlices, Slices, is_sliced
from hvtrain.trace.checksum import batch_checksum
from hvtrain.tree import map_tensors
from hvtrain.weights.levels import widen
from hvtrain.weights.saved import Saved

log = logging.getLogger("hvtrain")


def slices_for(model: nn.Module, mesh: Mesh, partition: Partition, sample: Any) -> Slices:
    """Every rank calls this, while the weights are whole. `sample` may be None."""
    if is_sliced(model):
        raise InputError(
            "An earlier Pipeline has divided this model among tensor ranks. Build it anew, and "
            "give it that Pipeline's state_dict()."
        )
    if mesh.tensor_ranks == 1:
        return Slices()
    # Rank 0 plans for all, so that a host does that work only once.
    plan = Plan.from_json(
        mesh.world.from_first(
            lambda: plan_slices(model, partition, sample, mesh.stages, mesh.tensor_ranks)
        )
    )
    group = mesh.open_tensor_group()
    if mesh.rank == 0:  # a warning is shown even if the program has not set up logging
        level = logging.WARNING if plan.left_whole(model) else logging.INFO
        log.log(level, "%s", plan.describe(model))
    _start_alike(model, group)
    return PlannedSlices(model, plan, group)


def plan_slices(
    model: nn.Module, partition: Partition | None, sample: Any, stages: int, ranks: int
) -> Plan:
    """For `ranks` tensor ranks on each of `stages`. It needs no other rank.

    Without a `partition`, no stage is taken to begin within a region.
    """
    for name, weight in model.named_parameters():
        if type(weight) is not nn.Parameter:
            raise InputError(
                f"tensor_parallel={ranks} cannot divide '{name}', a {type(weight).__name__}. Load "
                f"the model without quantisation, or call init(stages={stages * ranks})."
            )
    if any(map(is_compiled, model.modules())):
        raise InputError(
            f"tensor_parallel={ranks} cannot divide a model under torch.compile, whose graphs "
            f"would not follow its hooks. Leave that out, or call init(stages={stages * ranks})."
        )
    saved = Saved.take([model], [], sample)  # the copy of a model still calls the user's hooks
    try:
        return _plan(model, partition, sample, stages, ranks)
    finally:
        saved.restore()


def _plan(
    model: nn.Module, partition: Partition | None, sample: Any, stages: int, ranks: int
) -> Plan:
    instead = f"init(stages={stages * ranks})"
    try:
        planner = Planner(model, partial(_runs_of, type(model), sample))
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"tensor_parallel={ranks} needs a copy of the model to plan on, which failed "
            f"({headline(error)}). Call {instead}."
        ) from error
    if not planner.has_run:
        raise InputError(_no_pass(planner.errors, sample, ranks))
    plan = planner.plan(ranks)
    regions = [region for region in plan.regions if _is_on_one_stage(model, region, partition)]
    if regions:
        return plan._replace(regions=regions)
    for fewer in range(ranks - 1, 1, -1):
        if ranks % fewer == 0 and planner.plan(fewer).regions:
            instead = (
                f"init(stages={stages * ranks // fewer}, tensor_parallel={fewer}) or {instead}"
            )
            break
    raise InputError(
        f"This model has nothing that {ranks} tensor ranks can divide: no attention or MLP within "
        f"a stage whose heads or width are a multiple of {ranks}, and that has no norm across "
        f"them, as DoRA has. Call {instead}, or init() for replicas alone."
    )


def _start_alike(model: nn.Module, group: Group) -> None:
    """The ranks may have built the model from different seeds, or only the first has loaded it."""
    weights = {n: weight for n, weight in model.named_parameters() if not weight.is_meta}
    # By a sample, so that the rest of a weight that is still in its file is not read.
    first, *others = group.gather(
        {n: batch_checksum(sample_of(w).cpu()) for n, w in weights.items()}
    )
    names = [name for name in first if all(name in other for other in others)]
    differing = [name for name in names if any(other[name] != first[name] for other in others)]
    group.broadcast([weights[name] for name in differing], group.ranks[0])


def _runs_of(outermost: type, sample: Any, module: nn.Module) -> Iterator[Run]:
    """Made-up inputs come first, because they are far smaller than a real batch."""
    if hasattr(module, "main_input_name"):
        for inputs in made_up_inputs(module):
            yield partial(_call_on_host, module, inputs)
    if sample is not None and type(module) is outermost:
        yield partial(_call_on_host, module, sample)


def _call_on_host(module: nn.Module, inputs: Any) -> Any:
    return call(module, map_tensors(lambda t: widen(t.detach().to("cpu", copy=True)), inputs))


def _is_on_one_stage(model: nn.Module, region: Region, partition: Partition | None) -> bool:
    if partition is None:
        return True
    weights = (model.get_parameter(region.path(name)) for name in region.inner)
    return len({tuple(partition.holders[weight]) for weight in weights}) == 1


def _no_pass(errors: list[Exception], sample: Any, ranks: int) -> str:
    text = f"tensor_parallel={ranks} needs one pass of the model on the CPU, to plan from"
    if errors:
        text += f", but that failed with {type(errors[-1]).__name__}: {headline(errors[-1])}"
    if sample is None:
        return f"{text}. Pass the Pipeline sample=, the inputs of a small batch."
    return f"{text}. Check sample=, or leave tensor_parallel out."

"""Which stage each part of a model belongs to. The answer is the same on every rank."""

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from torch import Tensor, nn

from hvtrain.errors import InputError
from hvtrain.pipeline.partition.balance import UnitCost, balance, total
from hvtrain.pipeline.partition.profile import LayerCost, Profile, blank_profile
from hvtrain.pipeline.partition.split_points import (
    blocks_within_stages,
    find_modules,
    first_called,
    layer_starting_at,
    layers_of,
    units_of,
    without_cuts_between_branches,
)
from hvtrain.pipeline.partition.work import TABLES, forward_work, layer_work, with_backward
from hvtrain.weights.levels import HALF_TYPES
from hvtrain.weights.slots import tensor_names_of, tensors_of

NamedLayers = list[tuple[str, nn.Module]]

# For a weight in half precision: its master and that one's gradient, and moments twice as wide.
_MASTER_BYTES = 12


@dataclass(frozen=True)
class PartitionOptions:
    stages: int
    split: Sequence[str] | None
    balance_by: str
    microbatches_held: Sequence[int]  # by each stage
    memory_limit: float | None  # the user's, for one stage
    card_memory: float = math.inf  # what a stage's weights and state may take of its card


@dataclass
class Partition:
    split: list[str]
    holders: dict[Tensor, list[int]]  # the stages that need each parameter or buffer
    costs: list[UnitCost]  # of each stage
    layers: list[list[nn.Module]] | None = None  # of each stage, for a layer sequence
    # For any other model: the modules whose call begins a stage, unless it has begun.
    entries: dict[nn.Module, int] = field(default_factory=dict)


def as_layers(model: nn.Module, options: PartitionOptions) -> NamedLayers | None:
    """The model's layers, if it is a sequence that can be split as asked between them."""
    layers = layers_of(model)
    if options.stages == 1:
        return layers or [("", model)]
    if layers is None or hasattr(model, "pipeline_layers"):
        return layers
    if options.split is None:
        if len(layers) >= options.stages:
            return layers
        return None
    if None in _layer_starts(model, layers, options.split):
        return None
    return layers


def partition_layers(
    model: nn.Module,
    layers: NamedLayers,
    options: PartitionOptions,
    measured: Sequence[LayerCost] | None,
) -> Partition:
    costs = _layer_costs([layer for _, layer in layers], measured)
    if options.split is None:
        starts = _balanced(costs, options)
        split = [layers[start][0] for start in starts]
    else:
        starts = _checked_layer_starts(model, layers, options.split)
        split = list(options.split)
    bounds = list(pairwise([0, *starts, len(layers)]))
    stages = [[layer for _, layer in layers[start:end]] for start, end in bounds]
    holders: dict[Tensor, list[int]] = {tensor: [] for tensor in tensors_of([model])}
    for stage, members in enumerate(stages):
        for tensor in tensors_of(members):
            holders.setdefault(tensor, []).append(stage)
    holders = {tensor: users or [0] for tensor, users in holders.items()}
    return Partition(split, holders, [total(costs[start:end]) for start, end in bounds], stages)


def partition_model(
    model: nn.Module, options: PartitionOptions, profile: Profile | None
) -> Partition:
    """By the order of execution, or, until a profile has shown it, the order of definition.

    A tensor's holders are all the stages that use it, and the first of them is its home.
    """
    names = {module: name for name, module in model.named_modules()}
    entered, used = _positions(model, profile)
    by_position = _position_costs(model, used, profile)
    if options.split is None:
        units = [unit for unit in units_of(model, options.stages) if unit in entered]
        units.sort(key=entered.__getitem__)
        units = without_cuts_between_branches(model, units, options.stages)
        costs = _costs_between([entered[unit] for unit in units[1:]], by_position)
        modules = [units[start] for start in _balanced(costs[: len(units)], options)]
        split = [names[module] for module in modules]
    else:
        modules = [first_called(module) for module in find_modules(model, options.split)]
        split = list(options.split)
        _check_order(split, [entered.get(module) for module in modules], profiled=bool(profile))
    starts = sorted(entered[module] for module in modules)
    holders = {}
    for tensor, positions in used.items():
        holders[tensor] = sorted({bisect_right(starts, position) for position in positions})
    if profile is None:  # constants, such as rotary frequencies, are often defined out of turn
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        for buffer in model.buffers():
            if id(buffer) not in saved:
                holders[buffer] = list(range(options.stages))
    entries = {module: bisect_right(starts, entered[module]) for module in modules}
    for block in blocks_within_stages(model, modules):  # layer drop may skip the one that is named
        stages = {stage for parameter in block.parameters() for stage in holders[parameter]}
        if len(stages) == 1 and (stage := stages.pop()):
            entries.setdefault(block, stage)
    return Partition(split, holders, _costs_between(starts, by_position), None, entries)


def _positions(
    model: nn.Module, profile: Profile | None
) -> tuple[dict[nn.Module, int], dict[Tensor, list[int]]]:
    """When each module is first called, and when each parameter or buffer is used."""
    tensor_names = tensor_names_of(model)
    entered: dict[nn.Module, int] = {}
    used: dict[Tensor, list[int]] = {}
    latest = 0  # what the profile did not see stays with what is defined before it
    for index, (name, module) in enumerate(model.named_modules()):
        if profile is None:
            latest = entered[module] = index
        elif name in profile["entered"]:
            latest = entered[module] = profile["entered"][name]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if profile and (seen := profile["used"].get(tensor_names[tensor])):
                used[tensor] = seen
            else:
                used[tensor] = [*used.get(tensor, ()), latest]
    return entered, used


def _layer_costs(layers: list[nn.Module], measured: Sequence[LayerCost] | None) -> list[UnitCost]:
    weights = [list(layer.parameters()) for layer in layers]
    forward: list[float] = [layer_work(layer) for layer in layers]
    if measured:
        only_tables = [number for number, work in enumerate(forward) if not work]
        forward = forward_work(weights, [cost.operations for cost in measured], only_tables)
    else:
        measured = [LayerCost(0.0, 0, 0)] * len(layers)
    return [
        cost_of(own)._replace(seconds=cost.seconds, activation_bytes=cost.saved_bytes, work=work)
        for own, cost, work in zip(weights, measured, with_backward(forward, weights), strict=True)
    ]


def _position_costs(
    model: nn.Module, used: dict[Tensor, list[int]], profile: Profile | None
) -> list[UnitCost]:
    if profile is None:
        modules = list(model.modules())
        profile = blank_profile(len(modules))
        profile["lookups"] = [n for n, module in enumerate(modules) if isinstance(module, TABLES)]
    weights: list[set[Tensor]] = [set() for _ in profile["seconds"]]
    for tensor, positions in used.items():
        if isinstance(tensor, nn.Parameter):
            for position in positions:
                weights[position].add(tensor)
    forward = forward_work(weights, profile["operations"], set(profile["lookups"]))
    costs = []
    for position, work in enumerate(with_backward(forward, weights)):
        first_used = [weight for weight in weights[position] if position == used[weight][0]]
        # A tied weight's last use is nearly always on another stage, which needs a copy.
        held = [w for w in weights[position] if position in (used[w][0], used[w][-1])]
        cost = cost_of(held)._replace(
            parameters=sum(weight.numel() for weight in first_used),
            seconds=profile["seconds"][position],
            activation_bytes=profile["activation_bytes"][position],
            work=work,
        )
        costs.append(cost)
    return costs


def _costs_between(starts: list[int], by_position: list[UnitCost]) -> list[UnitCost]:
    return [
        total(by_position[start:end]) for start, end in pairwise([0, *starts, len(by_position)])
    ]


def cost_of(weights: Collection[Tensor]) -> UnitCost:
    trained = [weight for weight in weights if weight.requires_grad]
    return UnitCost(
        parameters=sum(weight.numel() for weight in weights),
        weight_bytes=sum(weight.numel() * weight.itemsize for weight in weights),
        trained_bytes=sum(weight.numel() * weight.itemsize for weight in trained),
        master_bytes=_MASTER_BYTES * sum(w.numel() for w in trained if w.dtype in HALF_TYPES),
    )


def _balanced(costs: list[UnitCost], options: PartitionOptions) -> list[int]:
    if len(costs) < options.stages:
        raise InputError(
            f"The model has {len(costs)} part(s) that a stage can begin with, too few for "
            f"{options.stages} stages. Use fewer devices."
        )
    held = options.microbatches_held
    return balance(costs, options.balance_by, held, options.memory_limit, options.card_memory)


def _layer_starts(model: nn.Module, layers: NamedLayers, split: Sequence[str]) -> list[int | None]:
    own = set(model.modules())
    return [
        layer_starting_at(layers, name, module, own)
        for name, module in zip(split, find_modules(model, split), strict=True)
    ]


def _checked_layer_starts(model: nn.Module, layers: NamedLayers, split: Sequence[str]) -> list[int]:
    starts = _layer_starts(model, layers, split)
    for name, start in zip(split, starts, strict=True):
        if not start:
            valid = ", ".join(repr(name) for name, _ in layers[1:])
            raise InputError(f"split: a new stage cannot begin at {name!r}. Choose from {valid}.")
    _check_order(split, starts, profiled=True)
    return [start for start in starts if start]


def _check_order(split: Sequence[str], positions: Sequence[int | None], *, profiled: bool) -> None:
    for name, position in zip(split, positions, strict=True):
        if position is None:
            raise InputError(
                f"split: the forward pass never called {name!r}, so it cannot begin a stage. "
                "Name a module that is called in every pass."
            )
    for (first, before), (second, after) in pairwise(zip(split, positions, strict=True)):
        if before == after or (profiled and (before or 0) > (after or 0)):
            raise InputError(
                f"split: {second!r} does not run after {first!r}. "
                "List distinct modules, in the order in which they run."
            )

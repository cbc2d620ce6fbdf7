"""Which stage each part of a model belongs to. The answer is the same on every rank."""

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from torch import Tensor, nn

from hvtrain.errors import InputError
from hvtrain.pipeline.partition.balance import UnitCost, balance, total
from hvtrain.pipeline.partition.order import Order, order_of
from hvtrain.pipeline.partition.profile import Chain, Layer, Profile
from hvtrain.pipeline.partition.split_points import (
    blocks_within_stages,
    find_modules,
    first_called,
    layer_starting_at,
    layers_of,
    units_of,
    without_cuts_between_branches,
)
from hvtrain.pipeline.partition.work import forward_work, with_backward
from hvtrain.weights.levels import HALF_TYPES
from hvtrain.weights.slots import is_constant, tensors_of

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
    laps: int = 1  # how often the stages go round the devices


@dataclass
class Partition:
    split: list[str]
    holders: dict[Tensor, list[int]]  # the stages that need each parameter or buffer
    costs: list[UnitCost]  # of each stage
    layers: list[list[nn.Module]] | None = None  # of each stage, for a layer sequence
    # For any other model: the modules whose call begins the next of these stages, unless it is in
    # one of them.
    entries: dict[nn.Module, list[int]] = field(default_factory=dict)
    # The stages that keep their results without a gradient for their device's next lap.
    keepers: set[int] = field(default_factory=set)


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
    profile: Profile | None,
) -> Partition:
    """The `profile` is that of the layers' `Chain`."""
    order = order_of(Chain(layer for _, layer in layers), profile)
    firsts = [position for position, module in enumerate(order.calls) if isinstance(module, Layer)]
    costs = _costs_between(firsts[1:], _position_costs(order))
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
    """A tensor's holders are all the stages that use it, and the first of them is its home."""
    order = order_of(model, profile)
    if options.split is None:
        modules = balanced_cuts(model, order, options)
        names = {module: name for name, module in model.named_modules()}
        split = [names[module] for module in modules]
    else:
        modules = [first_called(module) for module in find_modules(model, options.split)]
        split = list(options.split)
    starts = _starts_of(split, modules, order, profiled=profile is not None)
    holders = {}
    for tensor, positions in order.used.items():
        holders[tensor] = sorted({bisect_right(starts, position) for position in positions})
    if profile is None:  # constants, such as rotary frequencies, are often defined out of turn
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        for buffer in model.buffers():
            if id(buffer) not in saved and not is_constant(buffer):
                holders[buffer] = list(range(options.stages))
    lap = options.stages // options.laps
    entries: dict[nn.Module, list[int]] = {module: [] for module in modules}
    for start in starts:  # a model that begins a later lap has begun the first one too
        calls = (p for p in range(start + 1) if order.calls[p] is order.calls[start])
        entries[order.calls[start]] = sorted({bisect_right(starts, p) for p in calls})
    for block in blocks_within_stages(model, modules):  # layer drop may skip the one that is named
        stages = {stage for parameter in block.parameters() for stage in holders[parameter]}
        if len({stage % lap for stage in stages}) == 1:
            entries.setdefault(block, sorted(stages))
    costs = _costs_between(starts, _position_costs(order))
    return Partition(split, holders, costs, None, entries, _keepers(starts, lap, profile))


def balanced_cuts(model: nn.Module, order: Order, options: PartitionOptions) -> list[nn.Module]:
    """The modules of `model` that begin its stages after the first."""
    entered = {order.calls[position]: position for position in reversed(order.span)}
    units = [unit for unit in units_of(model, options.stages) if unit in entered]
    units.sort(key=entered.__getitem__)
    units = without_cuts_between_branches(model, units, options.stages)
    starts = [entered[unit] - order.span.start for unit in units[1:]]
    costs = _costs_between(starts, _position_costs(order)[order.span.start : order.span.stop])
    return [units[start] for start in _balanced(costs[: len(units)], options)]


def _starts_of(
    split: list[str], modules: list[nn.Module], order: Order, *, profiled: bool
) -> list[int]:
    """Each module's first call after that of the one before, so one may be named in each lap."""
    positions: list[int | None] = []
    for index, module in enumerate(modules):
        position = None
        if profiled and index and module is not modules[index - 1]:
            position = order.first_call(module, after=positions[-1] or 0)
        positions.append(position or order.first_call(module))
    _check_order(split, positions, profiled=profiled)
    starts = [position for position in positions if position is not None]
    if len(set(starts)) < len(starts):
        raise InputError(
            f"split={split!r} names a module twice, and only a batch can show its calls. Pass "
            "sample=, the inputs of a typical batch."
        )
    return sorted(starts)


def _keepers(starts: list[int], lap: int, profile: Profile | None) -> set[int]:
    """The last stages of laps whose results no other device needs, as a teacher's logits."""
    if profile is None or lap == 1:
        return set()
    last = lap - 1
    keepers = set(range(last, len(starts), lap))
    for made, read in profile["reads"]:
        maker = bisect_right(starts, made)
        reader = bisect_right(starts, read)
        if maker % lap == last and reader % lap != last:
            keepers.discard(reader - reader % lap - 1)
    return keepers


def _position_costs(order: Order) -> list[UnitCost]:
    used = order.used
    profile = order.profile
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

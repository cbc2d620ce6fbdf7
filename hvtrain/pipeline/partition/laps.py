"""A `forward` that calls a model twice, or two models, goes round the devices once for each call.

Each model is divided over all the devices, and the stage numbers go on rising from lap to lap:

    forward():   teacher(x)        student(x)
    stage:       0       1         2       3
    device:      0       1         0       1
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from torch import nn

from hvtrain.errors import InputError
from hvtrain.pipeline.partition.assign import Partition, PartitionOptions, balanced_cuts, cost_of
from hvtrain.pipeline.partition.balance import memory_bytes
from hvtrain.pipeline.partition.layout import Layout
from hvtrain.pipeline.partition.order import Order, order_of
from hvtrain.pipeline.partition.profile import Profile
from hvtrain.pipeline.partition.split_points import find_modules
from hvtrain.pipeline.partition.work import TABLES

_MOST_LAPS = 8  # a module that is called more often is a recurrent cell
_MOST_OF_A_MODEL = 1.25  # times a device's even share of it
_LEAST_IN_MODELS = 0.8  # of the parameters; the rest are the wrapper's own, such as a projection


def may_take_laps(model: nn.Module, devices: int) -> bool:
    """Whether it is a wrapper around models, of which only a batch can show the calls."""
    return not _is_from_transformers(model) and bool(_models_in(model, devices))


def split_by_laps(
    model: nn.Module, options: PartitionOptions, profile: Profile | None
) -> list[str] | None:
    """None if one lap will do. `options` are for one lap, and their `split` cuts each model."""
    order = order_of(model, profile)
    models = _taking_laps(model, Counter(order.calls), options.stages)
    starts = [position for position, module in enumerate(order.calls) if module in models]
    if not 2 <= len(starts) <= _MOST_LAPS:
        return None
    names = {module: name for name, module in model.named_modules()}
    laps = list(pairwise([*starts, len(order.calls)]))
    # A model's last call decides, since an earlier one may leave its adapters out.
    last_laps = {order.calls[start]: order.between(start, end) for start, end in laps}
    cuts = {called: _cuts_of(called, model, lap, options) for called, lap in last_laps.items()}
    split = []
    for start, end in laps:
        called = order.calls[start]
        is_whole_lap = set(cuts[called]) <= set(order.calls[start:end])
        if len(cuts[called]) != options.stages - 1 or not is_whole_lap:
            return None
        split += [names[module] for module in (called, *cuts[called])]
    return split[1:]


def duplicated_share(model: nn.Module, partition: Partition, layout: Layout) -> float:
    """Of the parameters, those that several devices use. Tables, often tied, are left out."""
    tables = {w for m in model.modules() if isinstance(m, TABLES) for w in m.parameters()}
    whole = 0
    duplicated = 0
    for weight in set(model.parameters()) - tables:
        stages = partition.holders[weight]
        whole += weight.numel()
        if len({layout.schedule.worker_of(stage, layout.worker_count) for stage in stages}) > 1:
            duplicated += weight.numel()
    return duplicated / max(whole, 1)


def _cuts_of(
    called: nn.Module, model: nn.Module, lap: Order, options: PartitionOptions
) -> list[nn.Module]:
    if options.split is not None:
        inside = set(called.modules()) - {called}
        return [cut for cut in dict.fromkeys(find_modules(model, options.split)) if cut in inside]
    own = cost_of(list(called.parameters()))
    share = own.parameters / cost_of(list(model.parameters())).parameters
    # Two models are what runs out of memory, so neither may pile up where the work is light.
    most = _MOST_OF_A_MODEL * (memory_bytes(own, 0) + own.master_bytes) / options.stages
    if options.memory_limit is None:
        options = replace(options, card_memory=min(most, share * options.card_memory))
        options = replace(options, microbatches_held=[0] * options.stages)
    else:
        options = replace(options, memory_limit=share * options.memory_limit)
    try:
        return balanced_cuts(called, lap, options)
    except InputError:  # one lap may yet fit, or will say what is missing
        return []


def _taking_laps(parent: nn.Module, calls: Counter[nn.Module], devices: int) -> list[nn.Module]:
    models = [model for model in _models_in(parent, devices) if calls[model]]
    if any(calls[model] > 1 for model in models):
        return models
    if len(models) == 1:
        return _taking_laps(models[0], calls, devices)
    if _is_from_transformers(parent):  # its encoder and decoder are one model
        return []
    are_alike = len({type(model) for model in models}) == 1
    has_teacher = any(not any(p.requires_grad for p in model.parameters()) for model in models)
    if all(map(_is_from_transformers, models)) or (are_alike and has_teacher):
        return models
    return []


def _models_in(parent: nn.Module, devices: int) -> list[nn.Module]:
    """Its children that have layers enough to divide, if they make up most of it."""
    models = [child for child in _callable_children(parent) if _has_layers(child, devices)]
    within = {weight for model in models for weight in model.parameters()}
    whole = cost_of(list(parent.parameters())).parameters
    if cost_of(within).parameters < _LEAST_IN_MODELS * whole:
        return []
    return models


def _callable_children(parent: nn.Module) -> Iterator[nn.Module]:
    """Without those in a list, which are layers and not models."""
    for child in parent.children():
        if isinstance(child, nn.ModuleDict):
            yield from _callable_children(child)
        elif not isinstance(child, nn.ModuleList):
            yield child


def _has_layers(model: nn.Module, count: int) -> bool:
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            layers = [layer for layer in module if next(layer.parameters(), None) is not None]
            if len(layers) >= count:
                return True
    return False


def _is_from_transformers(module: nn.Module) -> bool:
    return hasattr(module, "main_input_name")

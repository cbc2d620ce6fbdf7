"""The places at which a model can be split."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from torch import nn

from hvtrain.errors import InputError
from hvtrain.internals import COMPILED_PREFIX, child_table, hooks_of

_LISTS = (nn.ModuleList, nn.ModuleDict)  # these have no forward pass of their own
_CONTAINERS = (*_LISTS, nn.Sequential)
_BRANCHES_TOGETHER = 1.5  # times a stage's fair share of the parameters


def find_modules(model: nn.Module, split: Sequence[str]) -> list[nn.Module]:
    if isinstance(split, str) or not all(isinstance(name, str) for name in split):
        raise InputError(f"split={split!r} must be a list of module names, such as ['layers.6'].")
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    # Names may leave out what torch.compile adds to them.
    shorter = {name.replace(COMPILED_PREFIX, ""): m for name, m in reversed(modules.items())}
    modules = shorter | modules
    for name in split:
        if name not in modules:
            close = get_close_matches(name, modules, n=3, cutoff=0.0)
            hint = ""
            if close:
                hint = f"The nearest names are {', '.join(map(repr, close))}."
            raise InputError(f"split: the model has no module {name!r}. {hint}")
    return [modules[name] for name in split]


def first_called(module: nn.Module) -> nn.Module:
    while isinstance(module, _LISTS) and (child := next(module.children(), None)) is not None:
        module = child
    return module


def layers_of(model: nn.Module) -> list[tuple[str, nn.Module]] | None:
    """The model as named layers that each take the output of the one before, if it is that."""
    if not hasattr(model, "pipeline_layers"):
        if not _is_plain_sequential(model):
            return None
        return list(_unrolled(model, ""))
    layers = list(model.pipeline_layers())  # type: ignore[operator]
    if not layers or not all(isinstance(layer, nn.Module) for layer in layers):
        raise InputError("pipeline_layers() must return a list of torch.nn.Module.")
    own = set(model.parameters())
    if not all(own.issuperset(layer.parameters()) for layer in layers):
        raise InputError("pipeline_layers() must use the model's own parameters, not new ones.")
    names = {module: name for name, module in model.named_modules() if name}
    named = []
    for index, layer in enumerate(layers):
        inner_names = (names[module] for module in layer.modules() if module in names)
        named.append((next(inner_names, f"<layer {index}>"), layer))
    return named


def layer_starting_at(
    layers: list[tuple[str, nn.Module]], name: str, module: nn.Module, own: set[nn.Module]
) -> int | None:
    """The layer that is this module, wraps it, or is the first within it."""
    for index, (layer_name, _) in enumerate(layers):
        if layer_name == name or layer_name.startswith(f"{name}."):
            return index
    for index, (_, layer) in enumerate(layers):
        if module in _outermost(layer, own):
            return index
    return None


def units_of(model: nn.Module, stages: int) -> list[nn.Module]:
    """Whole blocks where those are small enough to balance, and their parts where they are not."""
    units = list(_blocks(model))
    fair_share = _size(model) / stages
    while divisible := [unit for unit in units if _size(unit) and _divisible(unit)]:
        largest = max(divisible, key=_size)
        if len(units) >= stages and _size(largest) <= fair_share:
            break
        index = units.index(largest)
        units[index : index + 1] = _blocks(largest)
    return list(dict.fromkeys(units))


def without_cuts_between_branches(
    model: nn.Module, units: list[nn.Module], stages: int
) -> list[nn.Module]:
    """Named branches, such as one head for each task, have no order: each rank may have its own.

    So only the first of them may begin a stage, unless they are too large to stay together.
    """
    largest = _BRANCHES_TOGETHER * _size(model) / stages
    later: set[nn.Module] = set()
    for module in model.modules():
        if _holds_branches(module) and _size(module) <= largest:
            inside = set(module.modules())
            later.update([unit for unit in units if unit in inside][1:])
    kept = [unit for unit in units if unit not in later]
    if len(kept) >= stages:
        return kept
    return units


def _holds_branches(module: nn.Module) -> bool:
    if not isinstance(module, nn.ModuleDict):
        return False
    is_numbered = any(name[-1].isdigit() for name in module)
    return not is_numbered and len({type(child) for child in module.values()}) == 1


def blocks_within_stages(model: nn.Module, splits: Sequence[nn.Module]) -> list[nn.Module]:
    """The largest blocks that each lie within one stage."""
    found = []
    for block in _blocks(model):
        is_cut = any(inner in splits for inner in block.modules() if inner is not block)
        if is_cut:
            found += blocks_within_stages(block, splits)
        else:
            found.append(block)
    return list(dict.fromkeys(found))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        holds_blocks = any(isinstance(inner, _CONTAINERS) for inner in child.modules())
        if isinstance(child, _LISTS) or (holds_blocks and not isinstance(module, _CONTAINERS)):
            yield from _blocks(child)
        else:
            yield child


def _divisible(module: nn.Module) -> bool:
    # Attention uses its child's weights without calling it.
    return not isinstance(module, nn.MultiheadAttention) and any(True for _ in module.children())


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _outermost(layer: nn.Module, own: set[nn.Module]) -> list[nn.Module]:
    if layer in own:
        return [layer]
    return [module for child in layer.children() for module in _outermost(child, own)]


def _is_plain_sequential(module: nn.Module) -> bool:
    """Running its layers one by one must be the same as calling it."""
    if not isinstance(module, nn.Sequential):
        return False
    plain = type(module).forward is nn.Sequential.forward and "forward" not in module.__dict__
    return plain and not hooks_of(module) and len(child_table(module)) > 0


def _unrolled(sequence: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in child_table(sequence).items():
        if _is_plain_sequential(layer):
            yield from _unrolled(layer, f"{prefix}{name}.")
        elif layer is not None:
            yield prefix + name, layer

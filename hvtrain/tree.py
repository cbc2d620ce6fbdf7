"""Take the tensors out of a nested value, and put others back in their places.

PyTorch's pytree serves for the types registered with it. Dataclasses and mappings need no
registration here, because a tensor hidden in one would cross a stage boundary unordered.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.Size, torch.dtype})


class _Slot(NamedTuple):
    number: int


class _Constant(NamedTuple):
    value: Any


class _Branch(NamedTuple):
    rebuild: Callable[[Any, Sequence[Any], list[Any]], Any]
    context: Any
    keys: Sequence[Any]
    children: Sequence[Any]


Structure = _Slot | _Constant | _Branch
SINGLE_TENSOR: Structure = _Slot(0)


def flatten(tree: Any) -> tuple[list[Tensor], Structure]:
    """The distinct tensors of `tree`, and a picklable description of the rest."""
    tensors: list[Tensor] = []
    return tensors, _describe(tree, tensors, {})


def unflatten(tensors: Sequence[Any], structure: Structure) -> Any:
    if isinstance(structure, _Slot):
        return tensors[structure.number]
    if isinstance(structure, _Constant):
        return structure.value
    children = [unflatten(tensors, child) for child in structure.children]
    return structure.rebuild(structure.context, structure.keys, children)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    tensors, structure = flatten(tree)
    return unflatten([function(tensor) for tensor in tensors], structure)


def tensor_names(structure: Structure, root: str) -> list[str]:
    """A name such as `output['mask']` for each tensor, in the order of `flatten`."""
    names: dict[int, str] = {}
    for path, leaf in _leaves(structure, root):
        if isinstance(leaf, _Slot):
            names.setdefault(leaf.number, path)
    return list(names.values())


def order_by_name(structure: Structure) -> list[int]:
    """The tensors' numbers, in an order that does not depend on that of any mapping's keys."""
    slots = [
        (path, leaf.number) for path, leaf in _leaves(structure, "") if isinstance(leaf, _Slot)
    ]
    return list(dict.fromkeys(number for _, number in sorted(slots)))


def plain_values(structure: Structure) -> list[tuple[str, Any]]:
    """The numbers, strings and the like, each with its place."""
    leaves = ((path, leaf) for path, leaf in _leaves(structure, "") if isinstance(leaf, _Constant))
    return [(path, leaf.value) for path, leaf in leaves if type(leaf.value) in ATOMS]


def opaque_holder(structure: Structure) -> type | None:
    """The class of an object that keeps tensors where `flatten` cannot reach them, if any."""
    for _, leaf in _leaves(structure, ""):
        if isinstance(leaf, _Constant) and flatten(getattr(leaf.value, "__dict__", None))[0]:
            return type(leaf.value)
    return None


def without_objects(structure: Structure) -> Structure:
    """The same, with None for each object that `flatten` cannot look into."""
    if isinstance(structure, _Branch):
        return structure._replace(children=[without_objects(c) for c in structure.children])
    is_object = isinstance(structure, _Constant) and _is_plain_object(structure.value)
    return _Constant(None) if is_object else structure


def snapshot(tree: Any, depth: int = 4) -> Any:
    """A copy that shares its tensors with `tree`, but not the objects that hold them."""

    def freeze(structure: Structure) -> Structure:
        if isinstance(structure, _Branch):
            return structure._replace(children=[freeze(child) for child in structure.children])
        if isinstance(structure, _Slot) or not depth or not _is_plain_object(structure.value):
            return structure
        twin = copy.copy(structure.value)
        if twin is not structure.value:
            vars(twin).update(snapshot(vars(twin), depth - 1))
        return _Constant(twin)

    tensors, structure = flatten(tree)
    return unflatten(tensors, freeze(structure))


def _is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType)


def _leaves(structure: Structure, path: str) -> Iterator[tuple[str, Structure]]:
    if not isinstance(structure, _Branch):
        yield path, structure
        return
    for key, child in zip(structure.keys, structure.children, strict=True):
        step = f".{key}" if structure.rebuild in (_namedtuple, _dataclass) else f"[{key!r}]"
        yield from _leaves(child, path + step)


def _describe(node: Any, tensors: list[Tensor], seen: dict[int, _Slot]) -> Structure:
    if isinstance(node, Tensor):
        if id(node) not in seen:
            seen[id(node)] = _Slot(len(tensors))
            tensors.append(node)
        return seen[id(node)]
    branch = None if type(node) in ATOMS else _open(node)
    if branch is None:
        return _Constant(node)
    children = [_describe(child, tensors, seen) for child in branch.children]
    return _Branch(branch.rebuild, branch.context, branch.keys, children)


def _open(node: Any) -> _Branch | None:
    kind = type(node)
    if kind is dict:
        return _Branch(_dict, None, list(node), list(node.values()))
    if kind is tuple or kind is list:
        return _Branch(_sequence, kind, range(len(node)), node)
    if kind in _pytree.SUPPORTED_NODES:
        children, context = _pytree.SUPPORTED_NODES[kind].flatten_fn(node)
        keys = list(node) if isinstance(node, MutableMapping) else range(len(children))
        return _Branch(_registered, (kind, context), keys, children)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return _Branch(_namedtuple, kind, node._fields, node)
    if isinstance(node, MutableMapping):
        empty = copy.copy(node)
        empty.clear()
        return _Branch(_mapping, empty, list(node), list(node.values()))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = [field.name for field in dataclasses.fields(node)]
        attributes = getattr(node, "__dict__", None) or {key: getattr(node, key) for key in fields}
        return _Branch(_dataclass, kind, list(attributes), list(attributes.values()))
    return None


def _dict(_: None, keys: Sequence[Any], children: list[Any]) -> Any:
    return dict(zip(keys, children, strict=True))


def _sequence(kind: type, _: Sequence[Any], children: list[Any]) -> Any:
    return kind(children)


def _namedtuple(kind: type, _: Sequence[Any], children: list[Any]) -> Any:
    return kind(*children)


def _registered(context: tuple[type, Any], _: Sequence[Any], children: list[Any]) -> Any:
    return _pytree.SUPPORTED_NODES[context[0]].unflatten_fn(children, context[1])


def _mapping(empty: Any, keys: Sequence[Any], children: list[Any]) -> Any:
    mapping = copy.copy(empty)
    for key, child in zip(keys, children, strict=True):
        mapping[key] = child
    return mapping


def _dataclass(kind: type, keys: Sequence[Any], children: list[Any]) -> Any:
    instance: Any = object.__new__(kind)  # __post_init__ has run once already
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(instance, key, child)
    return instance


def replace_nodes(function: Callable[[str, Any], Any], node: Any, path: str) -> Any:
    """Rebuild a tree from the top. `function` gets each node's name and the node, and returns
    what takes its place, or `KEEP` to have the node kept and its children visited."""
    replacement = function(path, node)
    if replacement is not KEEP:
        return replacement
    branch = None if type(node) in ATOMS or isinstance(node, Tensor) else _open(node)
    if branch is None:
        return node
    children = []
    for key, child in zip(branch.keys, branch.children, strict=True):
        step = f".{key}" if branch.rebuild in (_namedtuple, _dataclass) else f"[{key!r}]"
        children.append(replace_nodes(function, child, path + step))
    return branch.rebuild(branch.context, branch.keys, children)


KEEP = object()

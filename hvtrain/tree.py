"""Take the tensors out of a nested value, and put others back in their places.

PyTorch's pytree serves for the types registered with it. Dataclasses and mappings need no
registration here, because a tensor hidden in one would cross a stage boundary unordered.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.internals import PYTREE_NODES

ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.Size, torch.dtype})


class Slot(NamedTuple):
    number: int


class Constant(NamedTuple):
    value: Any


class Branch(NamedTuple):
    kind: type
    context: Any  # the pytree's, or an empty copy of a mapping
    keys: Sequence[Any]
    children: Sequence[Any]


Structure = Slot | Constant | Branch
SINGLE_TENSOR: Structure = Slot(0)


def flatten(tree: Any) -> tuple[list[Tensor], Structure]:
    """The distinct tensors of `tree`, and a description of the rest."""
    tensors: list[Tensor] = []
    return tensors, _describe(tree, tensors, {})


def unflatten(tensors: Sequence[Any], structure: Structure) -> Any:
    if isinstance(structure, Slot):
        return tensors[structure.number]
    if isinstance(structure, Constant):
        return structure.value
    children = [unflatten(tensors, child) for child in structure.children]
    return _rebuild(structure, children)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    tensors, structure = flatten(tree)
    return unflatten([function(tensor) for tensor in tensors], structure)


def tensor_names(structure: Structure, root: str) -> list[str]:
    """A name such as `output['mask']` for each tensor, in the order of `flatten`."""
    names: dict[int, str] = {}
    for path, leaf in _leaves(structure, root):
        if isinstance(leaf, Slot):
            names.setdefault(leaf.number, path)
    return list(names.values())


def order_by_name(structure: Structure) -> list[int]:
    """The tensors' numbers, in an order that does not depend on that of any mapping's keys."""
    slots = [(path, leaf.number) for path, leaf in _leaves(structure, "") if isinstance(leaf, Slot)]
    return list(dict.fromkeys(number for _, number in sorted(slots)))


def plain_values(structure: Structure) -> list[tuple[str, Any]]:
    """The numbers, strings and the like, each with its place."""
    leaves = ((path, leaf) for path, leaf in _leaves(structure, "") if isinstance(leaf, Constant))
    return [(path, leaf.value) for path, leaf in leaves if type(leaf.value) in ATOMS]


def opaque_holder(structure: Structure) -> type | None:
    """The class of an object that keeps tensors where `flatten` cannot reach them, if any."""
    for _, leaf in _leaves(structure, ""):
        if isinstance(leaf, Constant) and flatten(getattr(leaf.value, "__dict__", None))[0]:
            return type(leaf.value)
    return None


def without_objects(structure: Structure) -> Structure:
    """The same, with None for each object that `flatten` cannot look into."""
    if isinstance(structure, Branch):
        return structure._replace(children=[without_objects(c) for c in structure.children])
    if isinstance(structure, Constant) and _is_plain_object(structure.value):
        return Constant(None)
    return structure


def snapshot(tree: Any, depth: int = 4) -> Any:
    """A copy that shares its tensors with `tree`, but not the objects that hold them."""

    def freeze(structure: Structure) -> Structure:
        if isinstance(structure, Branch):
            return structure._replace(children=[freeze(child) for child in structure.children])
        if isinstance(structure, Slot) or not depth or not _is_plain_object(structure.value):
            return structure
        twin = copy.copy(structure.value)
        if twin is not structure.value:
            vars(twin).update(snapshot(vars(twin), depth - 1))
        return Constant(twin)

    tensors, structure = flatten(tree)
    return unflatten(tensors, freeze(structure))


def is_registered(kind: type) -> bool:
    """Whether PyTorch's pytree knows how to take it apart, as it does a tuple, list or dict."""
    return kind in PYTREE_NODES


def set_field(instance: Any, name: str, value: Any) -> None:
    """Set an attribute without running any code of its class's."""
    slot = getattr(type(instance), name, None)
    if isinstance(slot, MemberDescriptorType):
        slot.__set__(instance, value)
    else:
        vars(instance)[name] = value


def _is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType)


def _leaves(structure: Structure, path: str) -> Iterator[tuple[str, Structure]]:
    if not isinstance(structure, Branch):
        yield path, structure
        return
    for key, child in zip(structure.keys, structure.children, strict=True):
        yield from _leaves(child, path + _step(structure.kind, key))


def _step(kind: type, key: Any) -> str:
    if is_registered(kind) or issubclass(kind, MutableMapping):
        return f"[{key!r}]"
    return f".{key}"


def _describe(node: Any, tensors: list[Tensor], seen: dict[int, Slot]) -> Structure:
    if isinstance(node, Tensor):
        if id(node) not in seen:
            seen[id(node)] = Slot(len(tensors))
            tensors.append(node)
        return seen[id(node)]
    branch = _open(node)
    if branch is None:
        return Constant(node)
    children = [_describe(child, tensors, seen) for child in branch.children]
    return Branch(branch.kind, branch.context, branch.keys, children)


def _open(node: Any) -> Branch | None:
    kind = type(node)
    if kind in ATOMS or isinstance(node, Tensor):
        return None
    if kind is dict:
        return Branch(kind, None, list(node), list(node.values()))
    if kind is tuple or kind is list:
        return Branch(kind, None, range(len(node)), node)
    if is_registered(kind):
        children, context = PYTREE_NODES[kind].flatten_fn(node)
        if isinstance(node, MutableMapping):
            return Branch(kind, context, list(node), children)
        return Branch(kind, context, range(len(children)), children)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        attributes = getattr(node, "__dict__", {})
        return Branch(kind, None, [*node._fields, *attributes], [*node, *attributes.values()])
    if isinstance(node, MutableMapping):
        empty = copy.copy(node)
        empty.clear()
        return Branch(kind, empty, list(node), list(node.values()))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = [field.name for field in dataclasses.fields(node)]
        attributes = getattr(node, "__dict__", None) or {key: getattr(node, key) for key in fields}
        return Branch(kind, None, list(attributes), list(attributes.values()))
    return None


def _rebuild(branch: Branch, children: list[Any]) -> Any:
    """No constructor is called: it has run once already, and the branch may be another rank's."""
    kind: Any = branch.kind
    if kind is tuple or kind is list:
        return kind(children)
    if is_registered(kind) and kind is not dict:
        return PYTREE_NODES[kind].unflatten_fn(children, branch.context)
    items = list(zip(branch.keys, children, strict=True))
    if kind is dict:
        return dict(items)
    if issubclass(kind, MutableMapping):
        mapping = copy.copy(branch.context)
        for key, child in items:
            mapping[key] = child
        return mapping
    if issubclass(kind, tuple):
        count = len(kind._fields)
        instance = tuple.__new__(kind, children[:count])
        del items[:count]
    else:
        instance = object.__new__(kind)
    for key, child in items:
        set_field(instance, key, child)
    return instance


def replace_nodes(function: Callable[[str, Any], Any], node: Any, path: str) -> Any:
    """Rebuild a tree from the top. `function` gets each node's name and the node, and returns
    what takes its place, or `KEEP` to have the node kept and its children visited."""
    replacement = function(path, node)
    if replacement is not KEEP:
        return replacement
    branch = _open(node)
    if branch is None:
        return node
    children = []
    for key, child in zip(branch.keys, branch.children, strict=True):
        children.append(replace_nodes(function, child, path + _step(branch.kind, key)))
    return _rebuild(branch, children)


KEEP = object()

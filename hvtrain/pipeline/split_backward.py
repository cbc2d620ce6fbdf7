"""A backward pass in two halves: input gradients now, weight gradients later.

A node of the graph is put off if it lies on a path to an input, and also leads, by a branch that
nothing else shares, to a weight matrix. Autograd skips that branch in the first half. The node's
incoming gradients are kept, and the second half runs the node again for that branch alone.
A custom function's node is put off only if it says that it `may_run_twice`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from hvtrain.internals import saves_through_hooks

Node = Any
_SHARED = object()
# Reentrant checkpointing and compiled graphs give all their gradients at once, and only once.
_INDIVISIBLE = ("CheckpointFunctionBackward", "CompiledFunctionBackward")


def backward_inputs(
    roots: Sequence[Tensor], gradients: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> Callable[[], None]:
    """Accumulate the gradients of `inputs`, and return the function that does the rest."""
    whole = partial(torch.autograd.backward, roots, gradients)
    if not inputs:
        return whole
    root_nodes = [get_gradient_edge(root).node for root in roots]
    children = _children_first(root_nodes)
    # Under a checkpoint, each node that is put off would compute its whole block again.
    if any(type(node).__name__ in _INDIVISIBLE or saves_through_hooks(node) for node in children):
        whole()
        return lambda: None
    now, later = _divide_leaves(children, root_nodes, {id(tensor) for tensor in inputs})
    arrived: dict[Node, tuple[Tensor | None, ...]] = {}
    hooks = [node.register_prehook(partial(arrived.__setitem__, node)) for node in later]
    try:
        if now:
            torch.autograd.backward(roots, gradients, retain_graph=bool(later), inputs=now)
    finally:
        for hook in hooks:
            hook.remove()
    return partial(_backward_weights, later, arrived, roots)


def _backward_weights(
    later: dict[Node, list[Tensor]],
    arrived: dict[Node, tuple[Tensor | None, ...]],
    roots_keeping_the_graph_alive: Sequence[Tensor],
) -> None:
    while arrived:
        node = next(iter(arrived))
        incoming = arrived.pop(node)
        present = {n: gradient for n, gradient in enumerate(incoming) if gradient is not None}
        if not present:
            continue
        # Tensor hooks would edit these gradients a second time; this hook runs after them.
        hook = node.register_prehook(lambda _, incoming=incoming: incoming)
        edges: Any = [GradientEdge(node, number) for number in present]
        torch.autograd.backward(edges, list(present.values()), inputs=later[node])
        hook.remove()


def _children_first(roots: list[Node]) -> dict[Node, list[Node]]:
    """Each node's children, with every node listed after all of them."""
    done: dict[Node, list[Node]] = {}
    stack: list[tuple[Node, list[Node] | None]] = [(root, None) for root in roots]
    while stack:
        node, children = stack.pop()
        if children is not None:
            done[node] = children
        elif node not in done:
            children = [child for child, _ in node.next_functions if child is not None]
            stack.append((node, children))
            stack.extend((child, None) for child in children if child not in done)
    return done


def _divide_leaves(
    children: dict[Node, list[Node]], roots: list[Node], input_ids: set[int]
) -> tuple[list[Tensor], dict[Node, list[Tensor]]]:
    """The leaves of the first half, and for each node that is put off, those of the second."""
    leaves = {node: node.variable for node in children if hasattr(node, "variable")}
    on_path = {node for node, leaf in leaves.items() if id(leaf) in input_ids}
    for node, below in children.items():
        if not on_path.isdisjoint(below):
            on_path.add(node)
    # For each node off the path: the one node on it that leads there.
    owner: dict[Node, Any] = dict.fromkeys(roots, _SHARED)
    for node in reversed(children):
        claim = node if node in on_path else owner[node]
        for child in children[node]:
            if owner.get(child, claim) is claim:
                owner[child] = claim
            else:
                owner[child] = _SHARED
    owned: dict[Any, list[Tensor]] = defaultdict(list)
    for node, leaf in leaves.items():
        if node in on_path:
            owned[_SHARED].append(leaf)
        else:
            owned[owner[node]].append(leaf)
    later = {
        node: weights
        for node, weights in owned.items()
        if node is not _SHARED
        and not _is_custom(node)
        and any(weight.dim() > 1 for weight in weights)
    }
    now = [leaf for node, group in owned.items() if node not in later for leaf in group]
    return now, later


def _is_custom(node: Node) -> bool:
    """Written in Python, or in a C++ extension, and not known to be safe."""
    if getattr(node, "may_run_twice", False):
        return False
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()

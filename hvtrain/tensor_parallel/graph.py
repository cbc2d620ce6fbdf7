"""The autograd graph of one pass, and the regions in it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from hvtrain.tensor_parallel.layers import is_experts
from hvtrain.tensor_parallel.plan import Region, common_scope
from hvtrain.tree import flatten

Node = Any


@dataclass(eq=False)
class Call:
    """Of one layer. Its inputs and its output are copies, so each has a node of its own."""

    name: str
    number: int
    inputs: list[GradientEdge]
    input_shape: torch.Size | None  # of the first that has a gradient
    nodes: set[Node] = field(default_factory=set)  # from its inputs to its output


class Graph:
    """`run` calls the model and returns its output. The calls of `layers` are noted."""

    def __init__(
        self, model: nn.Module, layers: dict[str, nn.Module], run: Callable[[], Any]
    ) -> None:
        self._layers = layers
        self._names = {weight: name for name, weight in model.named_parameters()}
        self.calls: dict[str, list[Call]] = {}
        self._in_order: list[Call] = []
        self._made_by: dict[Node, Call] = {}
        with ExitStack() as hooks, torch.enable_grad():
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(layer.register_forward_hook(partial(self._leave, name)))
            outputs = {tensor.grad_fn for tensor in flatten(run())[0]} - {None}
        self._users: dict[Node, set[Node]] = defaultdict(set)  # None stands for the model's caller
        for node in _reached_from(outputs | self._made_by.keys(), stops=()):
            for child, _ in node.next_functions:
                self._users[child].add(node)
        for node in outputs:
            self._users[node].add(None)
        self._before = {call: self._upstream(call) for call in self._in_order}

    def region_ending_in(self, row: str) -> Region | None:
        """Without its cuts. None unless all that it computes goes to `row`, and nowhere else."""
        regions = []
        nodes: set[Node] = set()
        # A call without gradients has no graph to judge by.
        for call in (call for call in self.calls[row] if call.nodes):
            found = self._region_of(call)
            if found is None:
                return None
            regions.append(found[0])
            nodes |= found[1]
        if not regions or any(region != regions[0] for region in regions):
            return None
        if not self._is_closed(nodes, self.calls[row]):
            return None
        return regions[0]

    def are_sole_users(self, layers: Iterable[str]) -> bool:
        """Whether these layers are called, and their weights are used nowhere else."""
        calls = [call for name in layers for call in self.calls.get(name, ())]
        nodes = {node for call in calls for node in call.nodes}
        return bool(calls) and self._is_closed(nodes, calls)

    def _region_of(self, row: Call) -> tuple[Region, set[Node]] | None:
        nodes = set(row.nodes)
        members = {row}
        entries = [row]
        if not is_experts(self._layers[row.name]):  # which are a region in themselves
            between, members = self._before[row]
            nodes |= between
            entries = []
            for call in members:
                nodes |= call.nodes
                between, earlier = self._before[call]
                if earlier.isdisjoint(members):
                    entries.append(call)
                elif earlier <= members:  # as a low-rank projection's second half does
                    nodes |= between
                else:
                    return None
        if not entries:
            return None
        entries.sort(key=lambda call: call.number)
        names = [call.name for call in entries]
        if any(call.name in names for call in members.difference(entries)):
            return None  # a hook could not tell its calls apart
        calls_within = self._in_order[entries[0].number : row.number]
        leaves = {node.variable for node in nodes if hasattr(node, "variable")}
        if not all(leaves.issuperset(self._layers[c.name].parameters()) for c in (row, *members)):
            return None  # nothing is known of a weight that this pass has not used
        inner = sorted(self._names[leaf] for leaf in leaves if leaf in self._names)
        owners = [name.rpartition(".")[0] for name in inner]
        scope = common_scope([row.name, *(call.name for call in members), *owners])

        def local(name: str) -> str:
            return name.removeprefix(scope).lstrip(".")

        region = Region(
            scope,
            local(row.name),
            [local(name) for name in dict.fromkeys(names)],
            [local(name) for name in inner],
            is_unbroken=members.issuperset(calls_within) and names.count(names[0]) == 1,
            cuts={},
            counts=[],
        )
        return region, nodes

    def _is_closed(self, nodes: set[Node], last: list[Call]) -> bool:
        """Whether only the outputs of the `last` calls are used outside these nodes."""
        inner = (node for node in nodes if self._made_by.get(node) not in last)
        return all(self._users[node] <= nodes for node in inner)

    def _upstream(self, call: Call) -> tuple[set[Node], set[Call]]:
        """The nearest calls that its inputs are made from, and the nodes on the way."""
        nodes = _reached_from([edge.node for edge in call.inputs], stops=self._made_by)
        return nodes, {self._made_by[node] for node in nodes if node in self._made_by}

    def _enter(self, name: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        copies = [_own_copy(value) for value in args]
        inputs = [value for value in copies if isinstance(value, Tensor) and value.requires_grad]
        shape = inputs[0].shape if inputs else None
        call = Call(name, len(self._in_order), [*map(get_gradient_edge, inputs)], shape)
        self.calls.setdefault(name, []).append(call)
        self._in_order.append(call)
        return tuple(copies)

    def _leave(self, name: str, _: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        call = self.calls[name][-1]
        output = output.clone()
        if output.requires_grad:
            inputs = [edge.node for edge in call.inputs]
            call.nodes = _reached_from([output.grad_fn], stops=inputs)
            self._made_by[output.grad_fn] = call
        return output


def _own_copy(value: Any) -> Any:
    if isinstance(value, Tensor) and value.requires_grad:
        return value.clone()
    return value


def _reached_from(starts: Iterable[Node], stops: Collection[Node]) -> set[Node]:
    """With those of the `stops` that are reached, but nothing behind them."""
    reached = set()
    pending = list(starts)
    while pending:
        node = pending.pop()
        if node is None or node in reached:
            continue
        reached.add(node)
        if node not in stops:
            pending += [child for child, _ in node.next_functions]
    return reached

"""Derives a plan from a pass of a model. It needs no weight's value, and no other rank."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hvtrain.randomness import python_seeded
from hvtrain.tensor_parallel.cuts import possible_cuts
from hvtrain.tensor_parallel.graph import Graph
from hvtrain.tensor_parallel.layers import find_layers, find_vocabularies
from hvtrain.tensor_parallel.plan import Plan, Region
from hvtrain.tensor_parallel.stand_in import stand_in_for
from hvtrain.tensor_parallel.trial import Trial

Run = Callable[[], Any]


class _Pass(NamedTuple):
    run: Run
    graph: Graph


class Planner:
    """`runs_of` gives the ways in which a module may be called: the model, or a model within it.

    The first that works is taken. An inner model gets a pass of its own if none has reached it,
    as a pass on text does not reach a vision tower.
    """

    def __init__(self, model: nn.Module, runs_of: Callable[[nn.Module], Iterable[Run]]) -> None:
        self._model = stand_in_for(model)
        self._layers = find_layers(self._model)
        self._vocabularies = find_vocabularies(self._model)
        self._as_built = set(self._model.modules())
        self._passes: list[_Pass] = []
        self._called: set[nn.Module] = set()
        self.errors: list[Exception] = []  # of the runs that failed
        for module in list(self._model.modules()):
            if self._is_unused(module):
                self._add_pass(runs_of(module))

    @property
    def has_run(self) -> bool:
        return bool(self._passes)

    def plan(self, ranks: int) -> Plan:
        plan = Plan([], [], [], ranks)
        taken: set[str] = set()  # the names of weights
        for holders in self._vocabularies:
            if any(graph.are_sole_users(holders) for _, graph in self._passes):
                plan.heads.extend(name for name in holders if name in self._layers)
                plan.tables.extend(name for name in holders if name not in self._layers)
                taken.update(f"{name}.weight" for name in holders)
        regions = list(self._regions(ranks))
        for region in [*regions, *self._unused_like(regions)]:
            weights = set(map(region.path, region.inner))
            if taken.isdisjoint(weights):
                plan.regions.append(region)
                taken |= weights
        return plan

    def _add_pass(self, runs: Iterable[Run]) -> None:
        watched = dict(self._layers)
        for holders in self._vocabularies:
            watched |= holders
        for run in runs:
            repeatable = partial(_repeatably, run)
            try:
                graph = Graph(self._model, watched, repeatable)
            except Exception as error:  # the inputs are only guessed
                self.errors.append(error.with_traceback(None))
                continue
            self._passes.append(_Pass(repeatable, graph))
            self._called.update(watched[name] for name in graph.calls)
            return

    def _regions(self, ranks: int) -> Iterator[Region]:
        """Only the first of each kind is tried."""
        known: dict[str, Region | None] = {}
        for own in self._passes:
            for row in filter(self._layers.__contains__, list(own.graph.calls)):
                region = own.graph.region_ending_in(row)
                if region is None or self._is_rebuilt(region.scope):
                    continue
                kind = f"{region._replace(scope='')} {self._kind_of(region.scope)}"
                if kind not in known:
                    known[kind] = self._divided(region, own, ranks)
                if (divided := known[kind]) is not None:
                    yield divided._replace(scope=region.scope)

    def _divided(self, region: Region, own: _Pass, ranks: int) -> Region | None:
        scope = self._model.get_submodule(region.scope)
        calls = own.graph.calls[region.path(region.row)]
        trial = Trial(self._model, own.run, ranks)
        with_graph = next(call for call in calls if call.nodes)
        # The model may have edited what the backward pass needs, or compute the row's weight.
        with suppress(RuntimeError, AttributeError):
            for cuts in possible_cuts(scope, region, with_graph, ranks):
                if found := trial.passed(region._replace(cuts=cuts)):
                    return found
        return None

    def _unused_like(self, regions: list[Region]) -> Iterator[Region]:
        """A module that no pass has called, such as a rare expert, is divided as its like is."""
        by_scope: dict[str, list[Region]] = {}
        for region in regions:
            by_scope.setdefault(region.scope, []).append(region)
        by_kind = {self._kind_of(scope): own for scope, own in by_scope.items()}
        classes = {type(self._model.get_submodule(scope)) for scope in by_scope}
        for name, module in self._model.named_modules():
            if type(module) in classes and self._is_unused(module):
                for region in by_kind.get(self._kind_of(name), ()):
                    yield region._replace(scope=name)

    def _is_rebuilt(self, scope: str) -> bool:
        """BigBird makes itself a new attention in `forward`, which would have undivided counts."""
        return not self._as_built.issuperset(self._model.get_submodule(scope).modules())

    def _is_unused(self, module: nn.Module) -> bool:
        return self._called.isdisjoint(module.modules())

    def _kind_of(self, scope: str) -> str:
        module = self._model.get_submodule(scope)
        shapes = [(name, weight.shape) for name, weight in module.named_parameters()]
        heads = [
            (key, value)
            for inner in module.modules()
            for key, value in vars(inner).items()
            if type(value) is int and "head" in key
        ]
        return f"{type(module)} {shapes} {heads}"


def _repeatably(run: Run) -> Any:
    with torch.random.fork_rng([]), python_seeded(0), torch.compiler.set_stance("force_eager"):
        torch.default_generator.manual_seed(0)
        with sdpa_kernel(SDPBackend.MATH):  # the program may have allowed only a card's kernels
            return run()

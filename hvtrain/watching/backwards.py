"""Each `backward()` of a step: its loss, what it sent into the model, and what it left behind."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from hvtrain.devices.choose import device_of
from hvtrain.devices.foreach import norms_of
from hvtrain.devices.patching import intercepted
from hvtrain.internals import saved_target
from hvtrain.tree import flatten
from hvtrain.watching.passes import PASSES_KEPT, KeptCall, Passes
from hvtrain.watching.probes import Probe, gradient_norms, unobserved


class Backward(NamedTuple):
    microbatch: int | None
    passes: set[KeptCall]  # that its loss came from
    losses: list[Probe]
    norms: list[Probe]  # of the gradients when it returned


class _Entrance(NamedTuple):
    """An edge from the loss's part of the graph to one of the model's outputs."""

    node: Any  # None where the output is the loss
    slot: int
    edge: GradientEdge
    call: KeptCall
    output: int


class Backwards:
    def __init__(self, model: nn.Module, passes: Passes) -> None:
        self._model = model
        self._passes = passes
        self.done: deque[Backward] = deque(maxlen=4 * PASSES_KEPT)
        self.bypassed = False  # whether a loss reached a weight other than through the outputs
        self.before_unscaling: list[Probe] = []  # the gradients' norms, since the latest pass

    def run(
        self, backward: Callable[[], None], losses: list[Any], seeds: list[Any], scale: float | None
    ) -> None:
        """With `scale`, the gradients that are kept are those of the loss without it."""
        entrances, targets, bypasses = self._explore(losses)
        self.bypassed |= bypasses
        direct = {entrance.call for entrance in entrances}
        for call in direct:
            call.targets = targets
        if bypasses:
            for call in self._passes.kept:
                call.reached = True
        taken = (
            scale is not None and direct and self._take_unscaled(entrances, losses, seeds, scale)
        )
        hooks = _collecting([] if taken else entrances, losses, seeds)
        with hooks, self._passes.in_backward(direct) as reached, _before_horovod() as early:
            backward()
        if entrances or bypasses:
            with unobserved():
                values = [
                    Probe.on(device_of(t), t.sum(dtype=torch.float64)) for t in _tensors(losses)
                ]
                microbatch = min((e.call.microbatch for e in entrances), default=None)
                parameters = list(self._model.parameters())
                norms = gradient_norms(p for p in parameters if p.grad not in early)
                norms += [early[p.grad] for p in parameters if p.grad in early]
            self.done.append(Backward(microbatch, reached, values, norms))
            self.before_unscaling = []
            self._passes.trim()

    def note_unscaling(self) -> None:
        """Call this just before the loss scale is taken out of any of the gradients."""
        if self.done and not self.before_unscaling:
            with unobserved():
                self.before_unscaling = gradient_norms(self._model.parameters())

    def clear(self) -> None:
        self.done.clear()
        self.before_unscaling = []
        self.bypassed = False

    def _explore(self, losses: list[Any]) -> tuple[list[_Entrance], list[Tensor], bool]:
        """Walk from the losses to the model's outputs."""
        own = {id(parameter) for parameter in self._model.parameters()}
        edges: list[Any] = [(None, slot, *_edge(loss)) for slot, loss in enumerate(losses)]
        entrances = []
        targets = []
        bypasses = False
        seen = set()
        while edges:
            parent, slot, node, number = edges.pop()
            if node is None:
                continue
            if found := self._passes.output_at(node, number):
                if found[0].kept:
                    entrances.append(_Entrance(parent, slot, GradientEdge(node, number), *found))
                bypasses |= not found[0].kept
            elif node not in seen:
                seen.add(node)
                bypasses |= id(getattr(node, "variable", None)) in own
                targets += _saved_target(node)
                edges += [(node, slot, *edge) for slot, edge in enumerate(node.next_functions)]
        return entrances, targets, bypasses

    @staticmethod
    def _take_unscaled(
        entrances: list[_Entrance], losses: list[Any], seeds: list[Any], scale: float
    ) -> bool:
        """Differentiates the loss alone, which touches no weight's gradient and no reduction."""
        with suppress(RuntimeError, TypeError):  # not every graph can be run twice
            small = [_seed(loss, seed) / scale for loss, seed in zip(losses, seeds, strict=True)]
            with _collecting(entrances, losses, small):
                edges = [entrance.edge for entrance in entrances]
                torch.autograd.grad(losses, edges, small, retain_graph=True, allow_unused=True)
            for entrance in entrances:
                entrance.call.unscaled = True
            return True
        return False


def _collecting(entrances: list[_Entrance], losses: list[Any], seeds: list[Any]) -> ExitStack:
    """A hook on the output itself would also see what flows into it from within the model."""
    hooks = ExitStack()
    for entrance in entrances:
        if entrance.node is None:
            seed = _seed(losses[entrance.slot], seeds[entrance.slot])
            entrance.call.gradients.append((entrance.output, seed))
        else:
            hooks.enter_context(entrance.node.register_hook(partial(_keep, entrance)))
    return hooks


def _keep(entrance: _Entrance, gradients: tuple[Tensor | None, ...], _: Any) -> None:
    if (gradient := gradients[entrance.slot]) is not None:
        entrance.call.gradients.append((entrance.output, gradient.detach()))


def _saved_target(node: Any) -> list[Tensor]:
    with suppress(AttributeError, RuntimeError):  # not a loss function's node, or already freed
        if (target := saved_target(node)) is not None:
            return [target.detach()]
    return []


def _edge(loss: Any) -> tuple[Any, int]:
    if isinstance(loss, Tensor):
        return loss.grad_fn, loss.output_nr
    return loss.node, loss.output_nr


def _seed(loss: Any, seed: Tensor | None) -> Tensor:
    if seed is None:
        return torch.ones_like(loss)
    return seed


def _tensors(losses: list[Any]) -> list[Tensor]:
    return [loss for loss in losses if isinstance(loss, Tensor) and loss.numel() == 1]


@contextmanager
def _before_horovod() -> Iterator[dict[Tensor, Probe]]:
    """The norm of each gradient that Horovod starts to sum, which it does in place and at once.

    Read any later, a gradient might or might not hold another rank's NaN.
    """
    norms: dict[Tensor, Probe] = {}

    def measure(start: Callable[..., Any], gradients: Any, /, *args: Any, **kwargs: Any) -> Any:
        with unobserved():
            for gradient in flatten(gradients)[0]:
                if gradient.numel():
                    norms[gradient] = Probe.on(device_of(gradient), norms_of([gradient])[0])
        return start(gradients, *args, **kwargs)

    with ExitStack() as stack:
        if horovod := sys.modules.get("horovod.torch.optimizer"):
            for name in ("allreduce_async_", "grouped_allreduce_async_"):
                stack.enter_context(intercepted(horovod, name, measure))
        yield norms

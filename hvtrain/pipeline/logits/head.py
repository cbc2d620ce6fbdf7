"""Makes a model's head return deferred logits, for the length of a pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from hvtrain.internals import is_compiled, no_function_modes
from hvtrain.pipeline.label_counts import IGNORED, labels_of
from hvtrain.pipeline.logits.deferred import Family, deferred_linear
from hvtrain.tensor_parallel.vocabulary import Vocabulary

LARGE_VOCABULARY = 8192  # words; below it, the logits are no larger than other activations

# What the head is being called for: that micro-batch's inputs, or None if it must not defer.
Situation = Callable[[], Any]


class Head:
    def __init__(self, model: nn.Module) -> None:
        self._layers = _layers_of_head(model)
        self._families: list[Family] = []
        self._has_counted = False
        self._labels_are_a_limit: bool | None = None  # on the rows that count; None until seen

    @contextmanager
    def deferring(
        self, situation: Situation, divided: Mapping[nn.Module, Vocabulary] | None = None
    ) -> Iterator[None]:
        """`divided` are the layers that hold only this tensor rank's words."""
        self._families = []
        with ExitStack() as stack:
            for layer in self._layers:
                if "forward" not in vars(layer):
                    vocabulary = (divided or {}).get(layer) or Vocabulary(len(layer.weight))
                    vars(layer)["forward"] = partial(self._forward, layer, vocabulary, situation)
                    stack.callback(vars(layer).pop, "forward", None)
            yield
        if self._has_counted and self._labels_are_a_limit is None:
            self._labels_are_a_limit = True

    def compute_those_kept(self) -> None:
        """After a pass. A hook may have kept some logits, and the update would change them."""
        while self._families:
            self._families.pop().compute()

    def _forward(
        self, layer: nn.Linear, vocabulary: Vocabulary, situation: Situation, hidden: Tensor
    ) -> Tensor:
        inputs = situation()
        with no_function_modes():  # a mode that logs the model's calls must not see these
            is_plain = type(hidden) is Tensor and not (hidden.is_meta or hidden.is_nested)
            is_plain = (
                is_plain and hidden.dim() > 1 and type(layer.weight) in (Tensor, nn.Parameter)
            )
        if inputs is None or not is_plain:
            return nn.Linear.forward(layer, hidden)
        family = Family(partial(self._count_rows, labels_of(inputs)), vocabulary)
        self._families.append(family)
        return deferred_linear(hidden, layer.weight, layer.bias, family=family)

    def _count_rows(self, labels: Any, target: Tensor, ignore_index: int) -> int:
        """On a card, counting would make the host wait. So the batch's own labels give a limit.

        The first pass checks that it holds. If it fails later, the loss is NaN and not wrong.
        """
        if target.is_cpu:
            return int((target != ignore_index).sum())
        if not (isinstance(labels, Tensor) and labels.is_cpu):
            return len(target)
        limit = min(len(target), int((labels != IGNORED).sum()))
        if self._labels_are_a_limit is None:
            self._has_counted = True
            if int((target != ignore_index).sum()) > limit:
                self._labels_are_a_limit = False
        if self._labels_are_a_limit is False:
            return len(target)
        return limit


def _head_of(model: nn.Module) -> nn.Module | None:
    """A wrong guess would only cost time, since any other use of the result computes it."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        with suppress(Exception):  # most modules have no such method, and some refuse the call
            if isinstance(head := module.get_output_embeddings(), nn.Module):
                return head
    return next((module for module in reversed(modules) if isinstance(module, nn.Linear)), None)


def _layers_of_head(model: nn.Module) -> list[nn.Linear]:
    """The head itself or, within an adapter, its base layer and the adapter's second half."""
    head = _head_of(model)
    if head is None:
        return []
    around = [module for module in model.modules() if head in module.modules()]
    if any(map(is_compiled, around)):
        return []
    return [
        module
        for module in head.modules()
        if isinstance(module, nn.Linear)
        and type(module).forward is nn.Linear.forward
        and module.out_features >= LARGE_VOCABULARY
    ]

"""The loss that a model computes itself, and how many targets it is the mean of, with no graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.devices.patching import intercepted
from hvtrain.internals import loss_kernels

IGNORED = -100
_MEAN = 1  # as PyTorch numbers its reductions


def loss_in(output: Any) -> Tensor | None:
    """The output's `loss`, its first item, or the output itself, if that is a single number."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = getattr(output, "loss", output)
    if isinstance(loss, tuple) and loss:
        loss = loss[0]
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss
    return None


def labels_of(inputs: Any) -> Any:
    if not isinstance(inputs, Mapping):
        return None
    return inputs.get("labels")


def count_labels(model: nn.Module, inputs: Any) -> Tensor | int | None:
    """For a loss that is compiled or fused. None stands for the number of examples."""
    labels = labels_of(inputs)
    if not isinstance(labels, Tensor) or labels.is_floating_point() or not labels.dim():
        return None
    kinds = {type(module).__name__ for module in model.modules()}
    if any(kind.endswith("ForCTC") for kind in kinds):
        return None
    if any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in kinds):
        labels = labels[..., 1:]  # nothing predicts the first token
    count = (labels != IGNORED).sum()
    if count.is_cpu:
        return int(count)
    return count  # reading it would make the host wait for the card


class LabelCounts:
    """Sees the very targets that a cross-entropy gets, however the model has shifted them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._seen: list[Tensor] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            intercepted(loss_kernels, "cross_entropy_loss", self._note),
            intercepted(loss_kernels, "nll_loss_nd", self._note),
        ):
            yield

    def take(self, inputs: Any, output: Any) -> Tensor | int | None:
        """After each call of the model. None stands for the number of examples."""
        seen = self._seen
        self._seen = []
        if loss_in(output) is None:
            return None
        if seen:
            return seen[0]
        return count_labels(self._model, inputs)

    def _note(self, kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # Not while the compiler traces, which it does with tensors of a class of its own.
        if len(args) >= 5 and type(args[1]) is Tensor and not torch.compiler.is_compiling():
            _, target, weight, reduction, ignored = args[:5]
            if reduction == _MEAN and not target.is_floating_point():
                counted = target != ignored
                if weight is None:
                    self._seen.append(counted.sum())
                else:
                    # An ignored target becomes 0, a valid index, and then counts for nothing.
                    self._seen.append((weight[target * counted] * counted).sum())
        return kernel(*args, **kwargs)

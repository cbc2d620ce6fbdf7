"""The loss that a model computes itself, and how many targets it is the mean of."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.errors import InputError
from hvtrain.internals import mean_divisor

_IGNORED = -100
_SEARCH_DEPTH = 6  # nodes: enough for label smoothing, a cast and an auxiliary loss


def own_loss(model: nn.Module, output: Any, inputs: Any) -> Tensor | tuple[Tensor, Tensor | int]:
    """As a `loss_fn` would return it."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    loss = loss[0] if isinstance(loss, tuple) and loss else loss
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError(
            "The model returned no loss. Put `labels` in the batch, or give the Trainer a loss_fn."
        )
    count: Tensor | int | None = _from_graph(loss)
    count = _from_labels(model, labels_of(inputs)) if count is None else count
    if count is None:
        return loss
    # The mean of no target is NaN, and its gradient is zero.
    if isinstance(count, Tensor):
        return torch.where(count > 0, loss.float(), 0) * count, count
    if count == 0:  # in Python, since copying the number to a card would make the host wait
        return loss.float().nan_to_num(0.0) * 0, 0
    return loss.float() * count, count


def labels_of(inputs: Any) -> Any:
    return inputs.get("labels") if isinstance(inputs, Mapping) else None


def _from_graph(loss: Tensor) -> Tensor | None:
    """The very number that its one cross-entropy divided by, whatever the head shifts or weighs."""
    nodes: set[Any] = {loss.grad_fn} - {None}
    found: list[Tensor] = []
    with suppress(InputError):  # a first pass that will be recomputed has saved nothing
        for _ in range(_SEARCH_DEPTH):
            found += [divisor for node in nodes if (divisor := mean_divisor(node)) is not None]
            nodes = {child for node in nodes for child, _ in node.next_functions if child}
        return found[0].detach().float() if len(found) == 1 else None
    return None


def _from_labels(model: nn.Module, labels: Any) -> Tensor | int | None:
    """For a loss that is compiled or fused. None stands for the number of examples."""
    if not isinstance(labels, Tensor) or labels.is_floating_point() or not labels.dim():
        return None
    kinds = {type(module).__name__ for module in model.modules()}
    shifts = any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in kinds)
    if any(kind.endswith("ForCTC") for kind in kinds):
        return None
    count = (labels[..., 1 if shifts else 0 :] != _IGNORED).sum()
    return int(count) if count.is_cpu else count

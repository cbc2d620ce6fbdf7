"""The loss of a trial, and its gradient, which tells how it weighs each example."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.devices.base import Device
from hvtrain.pipeline.batches import Microbatch
from hvtrain.pipeline.logits.deferred import Deferred
from hvtrain.pipeline.proof.compare import Sample, sample_of
from hvtrain.pipeline.proof.results import Result, described, on_host
from hvtrain.pipeline.proof.whole import leaf_of
from hvtrain.tree import flatten, tensor_names


@dataclass(frozen=True)
class Term:
    """A micro-batch's part in the loss, which is the sum of the totals over that of the counts."""

    total: Tensor
    count: Tensor | float
    is_pair: bool  # whether the loss function returned the two so


class Objective(NamedTuple):
    term: Callable[[Any, Microbatch], Term]  # from the output, and the micro-batch on its device
    loss_fn: Any  # the user's, or None for the model's own loss


@dataclass(frozen=True)
class Differentiation:
    objective: Objective
    device: Device
    raise_unless_survivable: Callable[[Exception], None]

    def add_to(
        self, result: Result, output: Any, part: Microbatch, modes: Sequence[Any] = ()
    ) -> None:
        """The loss function is called under the `modes`."""
        tensors, structure = flatten(output)
        subjects = dict(zip(tensor_names(structure, "output"), tensors, strict=True))
        nodes = {tensor.grad_fn for tensor in tensors}
        try:
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                term = self.objective.term(output, part)
        except Exception as error:
            self.raise_unless_survivable(error)
            result.loss_error = described(error)
            return
        result.total = float(term.total.detach())
        result.count = float(term.count)
        result.is_pair = term.is_pair
        result.bypasses_outputs = bool(_leaves_of(term.total, nodes))
        subjects |= _leaves_of(term.total, set())
        subjects = {
            name: tensor
            for name, tensor in subjects.items()
            if tensor.requires_grad and not isinstance(tensor, Deferred)  # which has no values
        }
        if not subjects or not term.total.requires_grad:
            return
        try:
            gradients = torch.autograd.grad(term.total, [*subjects.values()], allow_unused=True)
        except Exception as error:  # a checkpointed block would run again, without its weights
            self.raise_unless_survivable(error)
            return
        for (name, tensor), gradient in zip(subjects.items(), gradients, strict=True):
            if gradient is not None:
                values = result.outputs.get(name) or on_host(_values_of(tensor), self.device)
                result.gradients[name] = values, on_host(sample_of(gradient), self.device)


def _values_of(subject: Tensor) -> Sample:
    if leaf := leaf_of(subject):
        return leaf.sample
    return sample_of(subject)


def _leaves_of(loss: Tensor, boundary: set[Any]) -> dict[str, Tensor]:
    """The last layers' results from which the loss is reached, but not through the `boundary`."""
    leaves = {}
    seen = boundary | {None}
    pending = [loss.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            if hasattr(node, "variable") and (leaf := leaf_of(node.variable)):
                leaves[leaf.name] = node.variable
    return leaves

"""A loss of a batch's joined outputs, such as a contrastive one, under any schedule.

A first pass computes the outputs without a graph. The loss and its gradient for them are taken
once. The usual pass then computes them again, from the same randomness, and sends that back.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvtrain.comm.progress import Position
from hvtrain.control.exceptions import Failure, ends_the_job
from hvtrain.errors import InputError
from hvtrain.pipeline.batches import Microbatch
from hvtrain.pipeline.label_counts import LabelCounts
from hvtrain.pipeline.outputs import concatenate
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.training.batch import Batch
from hvtrain.training.losses import Joined
from hvtrain.tree import flatten, map_tensors


def as_one_group(batch: Batch) -> list[Joined]:
    """All of a replica's micro-batches in a step, as `whole_batch_loss=True` asks."""
    parts = batch.microbatches
    [first, *others] = batch.cuttings
    if others or first.is_given:
        target = None
    else:
        target = first.target
    whole = Microbatch(None, target, sum(part.examples for part in parts))
    return [Joined(range(len(parts)), whole)]


def as_loaded(batch: Batch) -> list[Joined]:
    """A group for each batch that hvtrain has cut, and for each micro-batch that it was given."""
    groups: list[Joined] = []
    for cutting in batch.cuttings:
        wholes = cutting.parts
        if cutting.is_cut:
            wholes = [Microbatch(None, cutting.target, cutting.examples)]
        for whole in wholes:
            first = 0
            if groups:
                first = groups[-1].indices.stop
            size = 1
            if cutting.is_cut:
                size = len(cutting.parts)
            groups.append(Joined(range(first, first + size), whole))
    return groups


def run_twice(
    model: SplitModel, current: Pass, groups: list[Joined], restore: Callable[[], None]
) -> Failure | None:
    """`current.compute_loss` is called once for each group, with its number.

    `restore` undoes what a forward pass does to buffers and to Python's randomness.
    """
    outputs: list[Any] = []
    counts: list[Any] = []  # of the targets that the model's own loss, if any, is the mean of
    label_counts = LabelCounts(model.model)

    def keep(index: int, output: Any, _: Any) -> None:
        counts.append(label_counts.take(current.microbatches[index].inputs, output))
        outputs.append(map_tensors(as_leaf, output))

    def stand_in(index: int, output: Any, _: Any) -> Tensor | None:
        pairs = zip(flatten(output)[0], flatten(outputs[index])[0], strict=True)
        terms = [(new * old.grad).sum() for new, old in pairs if old.grad is not None]
        if terms:
            return torch.stack(terms).sum()
        return None

    first = replace(current, compute_loss=keep, training=False, gradients=None)
    with label_counts.watching():
        failure = model.run(first)
    restore()
    if outputs and failure is None:
        position = model.mesh.progress.at("forward", model.layout.stages - 1)
        failure = _differentiate(model, current, groups, outputs, counts, position)
    later = model.run(replace(current, compute_loss=stand_in, abandoned=failure is not None))
    return failure or later


def _differentiate(
    model: SplitModel,
    current: Pass,
    groups: list[Joined],
    outputs: list[Any],
    counts: list[Any],
    position: Position,
) -> Failure | None:
    device = model.layout.workers[model.layout.stages - 1].device
    try:
        for number, (indices, whole) in enumerate(groups):
            parts = [current.microbatches[index] for index in indices]
            examples = [part.examples for part in parts]
            target = whole.target
            if len(parts) > 1 and any(part.weight is not None for part in parts):
                raise InputError(
                    "whole_batch_loss=True gives one loss, so Microbatches has no weights."
                )
            if target is None:
                target = concatenate([part.target for part in parts], examples)
            own = slice(indices.start, indices.stop)
            with torch.enable_grad():
                joined = concatenate(outputs[own], examples, counts[own])
                loss = current.compute_loss(number, joined, map_tensors(device.upload, target))
                if loss is not None and loss.requires_grad:
                    loss.backward()
    except Exception as error:
        if ends_the_job(error, position):
            raise
        return Failure(error, position)
    return None


def as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point() or tensor.is_complex())

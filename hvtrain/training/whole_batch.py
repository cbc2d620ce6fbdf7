"""A loss of a batch's joined outputs, such as a contrastive one, under any schedule.

A first pass computes the outputs without a graph. The loss and its gradient for them are taken
once. The usual pass then computes them again, from the same randomness, and sends that back.

If the loss is of all replicas' outputs, each replica takes that same loss, and keeps the gradient
for its own outputs. So only outputs travel between them, and no gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvtrain.comm.group import Group
from hvtrain.control.exceptions import Failure, ends_the_job
from hvtrain.devices.base import Device
from hvtrain.errors import InputError, is_shared
from hvtrain.pipeline.batches import Microbatch
from hvtrain.pipeline.label_counts import LabelCounts
from hvtrain.pipeline.outputs import concatenate
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.randomness import derive_seed, python_seeded, randomness_kept, seed_device
from hvtrain.training.batch import Batch
from hvtrain.training.losses import Joined
from hvtrain.training.other_replicas import Part, gather_parts, join_parts, report_failure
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


def across_replicas(batch: Batch, replicas: Group) -> list[Joined]:
    """For `whole_batch_loss="all"`. Every rank calls this, even one with no batch."""
    own = Joined(range(0), Microbatch(None, None, 0))
    if batch.microbatches:
        [own] = as_one_group(batch)
    # The loss is weighed by its examples, which are those of all replicas.
    counts = replicas.gather_bytes(own.whole.examples.to_bytes(8), "the size of the batch")
    whole = own.whole._replace(examples=sum(map(int.from_bytes, counts)))
    return [Joined(own.indices, whole, with_other_replicas=True)]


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
    if model.layout.stages - 1 in model.layout.workers:
        failure = _JoinedLoss(model, current, outputs, counts).differentiate(groups, failure)
    later = model.run(replace(current, compute_loss=stand_in, abandoned=failure is not None))
    return failure or later


class _JoinedLoss:
    """On the last stage, between the passes. It leaves a gradient on each of the `outputs`."""

    def __init__(
        self, model: SplitModel, current: Pass, outputs: list[Any], counts: list[Any]
    ) -> None:
        self._mesh = model.mesh
        self._stage = model.layout.stages - 1
        self._device = model.layout.workers[self._stage].device
        self._current = current
        self._outputs = outputs
        self._counts = counts

    def differentiate(self, groups: list[Joined], failure: Failure | None) -> Failure | None:
        """`failure` is that of the first pass."""
        if failure is not None:
            if groups[0].with_other_replicas:
                report_failure(self._mesh.copies)
            return failure
        position = self._mesh.progress.at("forward", self._stage)
        try:
            with torch.enable_grad():
                for number, group in enumerate(groups):
                    if group.with_other_replicas:
                        self._with_other_replicas(number, group)
                    else:
                        part = self._joined(group)
                        self._backward(number, part.output, part.target)
        except Exception as error:
            is_cut_off = self._mesh.progress.waiting_in is not None
            if is_cut_off or is_shared(error) or ends_the_job(error, position):
                raise
            return Failure(error, position)
        return None

    def _with_other_replicas(self, number: int, group: Joined) -> None:
        replicas = self._mesh.copies
        own = None
        try:
            if group.indices:
                own = self._joined(group)
        except Exception:
            report_failure(replicas)
            raise
        parts = gather_parts(replicas, own, self._device)
        if own is None:
            return
        with _drawing_alike(self._device, self._current):
            self._backward(number, *join_parts(parts))
        # The step divides by the counts of all the replicas that took the loss. That is right for
        # a weight that `loss_fn` itself uses, but only this replica has these outputs' gradients.
        for tensor in flatten(self._outputs)[0]:
            if tensor.grad is not None:
                tensor.grad = tensor.grad * len(parts)

    def _joined(self, group: Joined) -> Part:
        parts = [self._current.microbatches[index] for index in group.indices]
        examples = [part.examples for part in parts]
        is_one_of_several = len(parts) > 1 or group.with_other_replicas
        if is_one_of_several and any(part.weight is not None for part in parts):
            raise InputError(
                "whole_batch_loss=True gives one loss, so Microbatches has no weights."
            )
        target = group.whole.target
        if target is None:
            target = concatenate([part.target for part in parts], examples)
        own = slice(group.indices.start, group.indices.stop)
        counts = self._counts[own]
        count = None
        if all(each is not None for each in counts):
            count = sum(counts)
        output = concatenate(self._outputs[own], examples, counts)
        return Part(output, map_tensors(self._device.upload, target), sum(examples), count)

    def _backward(self, number: int, output: Any, target: Any) -> None:
        loss = self._current.compute_loss(number, output, target)
        if loss is not None and loss.requires_grad:
            loss.backward()


@contextmanager
def _drawing_alike(device: Device, current: Pass) -> Iterator[None]:
    """A loss that samples its negatives must sample the same ones on every replica."""
    run_seed, step, _ = current.seed
    with randomness_kept(device.generators()), python_seeded(derive_seed(run_seed, step)):
        seed_device(device, run_seed, step)
        yield


def as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point() or tensor.is_complex())

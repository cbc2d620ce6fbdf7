"""Run a forward pass on tensors that have shapes and no storage, and count what it costs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from hvtrain.errors import InputError
from hvtrain.internals import FakeTensorMode
from hvtrain.pipeline.batches import call
from hvtrain.tree import flatten, map_tensors
from hvtrain.uniter.commands.preflight import update_shape
from hvtrain.uniter.data.sampler import Cut
from hvtrain.uniter.data.source import Draw
from hvtrain.uniter.model.network import Backbone, UniterModel
from hvtrain.uniter.tasks.base import Task
from hvtrain.weights.levels import OptLevel


class StageCost(NamedTuple):
    operations: list[int]  # of each layer
    input_bytes: int
    saved_bytes: int  # for the backward pass


class DryRun:
    """Fake tensors are meta tensors that pass for the CPU's, so autocast applies to them."""

    def __init__(self, task: Task[Any], level: OptLevel) -> None:
        self._mode = FakeTensorMode()
        self._level = level
        with self._mode:
            backbone = Backbone(task.sizes, task.options.dropout)
            self.model = UniterModel(backbone, task.head(backbone))
            for tensor, dtype in level.types_in(self.model).items():
                tensor.data = tensor.data.to(dtype)

    def run(self, stages: Sequence[Sequence[nn.Module]], inputs: Any) -> list[StageCost]:
        """The cost of each stage for one micro-batch."""
        value = map_tensors(self._mode.from_tensor, inputs)
        weights = {parameter.untyped_storage() for parameter in self.model.parameters()}
        saved: set[torch.UntypedStorage] = set()

        def note(tensor: Tensor) -> Tensor:
            saved.add(tensor.untyped_storage())
            return tensor

        costs = []
        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        with self._mode, self._level.autocast("cpu"), torch.enable_grad(), hooks:
            value = self._level.cast_inputs(value)
            for layers in stages:
                arrived = sum(tensor.nbytes for tensor in flatten(value)[0])
                operations = []
                for layer in layers:
                    with FlopCounterMode(display=False) as counter:
                        if layer is stages[0][0]:
                            value = call(layer, value)
                        else:
                            value = layer(value)
                    operations.append(counter.get_total_flops())
                kept = sum(storage.nbytes() for storage in saved - weights)
                costs.append(StageCost(operations, arrived, kept))
                saved.clear()
        return costs


def largest_microbatches(task: Task[Any]) -> Iterator[tuple[float, Any]]:
    """For each training source, its share of the updates, and the heaviest inputs of an update
    in which every batch is an epoch's heaviest."""
    rng = np.random.default_rng(task.options.seed)
    shape = update_shape(task)
    for source in task.training_sources():
        keys, lengths = source.examples.epoch(rng)
        batches = source.batching(lengths, rng)
        if not batches:
            raise InputError(f"An epoch of {source.examples} is empty. Lower train_batch_size.")
        heaviest = Draw(keys[max(batches, key=lambda batch: lengths[batch].sum())], [0])
        singly = source.assemble([heaviest], task.sizes, Cut(len(heaviest.keys)))
        examples = source.load(heaviest)
        if task.selects:
            [examples] = task.select(singly, lambda given: torch.zeros(sum(map(_rows, given)), 1))
        joined = shape.batches if shape.joined else 1
        trained = shape.pack(source.objective, [examples] * joined)
        yield source.share, max(trained, key=lambda m: len(m.inputs["order"])).inputs


def _rows(microbatch: Any) -> int:
    return len(microbatch.inputs["layout"]["mask"])

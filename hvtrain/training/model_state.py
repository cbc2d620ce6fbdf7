"""This rank's weights, masters, gradients and buffers, as an update sees them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hvtrain.amp.levels import OptLevel
from hvtrain.amp.masters import MasterWeights
from hvtrain.comm.buckets import Bucket, GradientBuckets, Weight, flat_views
from hvtrain.comm.engine import Ranks
from hvtrain.errors import InputError
from hvtrain.pipeline.pipeline import Pipeline
from hvtrain.trace.weight_checks import Checked, confirm_nonfinite, is_mask
from hvtrain.training.verdict import Verdict


class ModelState:
    def __init__(
        self, pipe: Pipeline, optimizer: torch.optim.Optimizer | None, level: OptLevel
    ) -> None:
        self.pipe, self._optimizer, self._job = pipe, optimizer, pipe._job
        self.parameter_count = len(list(pipe.model.parameters()))
        self._parameters = list(pipe.parameters())
        self._require_own_parameters(set(pipe.model.parameters()))
        self._broadcast()
        self.masters = MasterWeights(level, pipe.model, [optimizer] if optimizer else [])
        pipe._precision, pipe._master_of = level, self.masters.of
        self._built_for: Any = None

    def require_optimizer(self) -> torch.optim.Optimizer:
        if self._optimizer is None:
            raise InputError("This Trainer has optimizer=None, so it can only evaluate.")
        return self._optimizer

    def forget_placement(self) -> None:
        self._built_for = None

    def refresh(self) -> None:
        """Follow the parameters when they move, are frozen or thawed, or join the optimizer."""
        signature = (
            self.pipe._placement,
            [parameter.requires_grad for parameter in self._parameters],
            [len(group["params"]) for group in self.require_optimizer().param_groups],
        )
        if signature == self._built_for:
            return
        self.masters.adopt(self.require_optimizer())
        self.weights = list(self._list_weights())
        for weight in self.weights:
            self._rehome(weight)
        self.buckets = GradientBuckets(
            [weight for weight in self.weights if weight.tensor.requires_grad], self._job
        )
        self._master_gradients = {
            bucket: self._master_bucket(bucket)
            for bucket in self.buckets.buckets
            if any(self.masters.of(w.tensor) is not w.tensor for w in bucket.weights)
        }
        self.checked = [item for weight in self.weights for item in self._checks_of(weight)]
        self.buffers = Buffers(self.pipe, first_number=2 * self.parameter_count)
        self._masks: set[int] | None = None
        self._built_for = signature

    def without_masks(self, suspects: list[Checked]) -> list[Checked]:
        """Leaves out the weights that were masks when first checked."""
        if self._masks is None:
            self._masks = {item.number for item in suspects if is_mask(item.tensor)}
        return [item for item in suspects if item.number not in self._masks]

    def set_gradients(self, factor: float, verdict: Verdict) -> None:
        """Give the optimizer the reduced gradients times `factor`; None where no rank had one."""
        for bucket in self.buckets.buckets:
            flat, views = self._master_gradients.get(bucket, (bucket.flat, bucket.views))
            if flat is not bucket.flat:
                flat.copy_(bucket.flat)
            if factor != 1:
                flat.mul_(factor)
            for weight, view in zip(bucket.weights, views, strict=True):
                updated = self.masters.of(weight.tensor)
                if not verdict.used(weight.number):
                    weight.tensor.grad = updated.grad = None
                elif updated is not weight.tensor:
                    updated.grad = view

    def clear_gradients(self) -> None:
        for weight in self.weights:
            weight.tensor.grad = self.masters.of(weight.tensor).grad = None

    def _list_weights(self) -> Iterator[Weight]:
        placement, job = self.pipe._placement, self._job
        for number, (name, tensor) in enumerate(self.pipe.model.named_parameters()):
            if (stage := placement.home.get(tensor)) is not None:
                ranks = job._ranks_holding(placement.holders[tensor])
                tied = len(ranks) > job.replicas
                yield Weight(number, name, tensor, stage, placement.workers[stage], ranks, tied)

    def _rehome(self, weight: Weight) -> None:
        place, updated = weight.worker.device.place, self.masters.of(weight.tensor)
        weight.tensor.grad = updated.grad = None
        for tensor in (weight.tensor, updated):
            tensor.data = place(tensor.data)
        state = self.require_optimizer().state.get(updated, {})
        for key, value in state.items():
            on_host = isinstance(value, Tensor) and value.is_cpu and key == "step"
            if isinstance(value, Tensor) and not on_host:
                state[key] = place(value)

    @staticmethod
    def _master_bucket(bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
        flat, views = flat_views([weight.tensor for weight in bucket.weights], torch.float32)
        return bucket.worker.device.place(flat), views

    def _checks_of(self, weight: Weight) -> Iterator[Checked]:
        place = weight.stage, weight.worker.device, weight.ranks
        master = self.masters.of(weight.tensor)
        if master is not weight.tensor:
            yield Checked(2 * weight.number, weight.name, "master weight", master, *place)
        yield Checked(2 * weight.number + 1, weight.name, "parameter", weight.tensor, *place)

    def _broadcast(self) -> None:
        placement, job = self.pipe._placement, self._job
        by_ranks: dict[Ranks, list[Tensor]] = defaultdict(list)
        for tensor in placement.home:
            by_ranks[job._ranks_holding(placement.holders[tensor])].append(tensor)
        for ranks in sorted(by_ranks):
            job._broadcast(by_ranks[ranks], ranks[0], ranks)

    def _require_own_parameters(self, own: set[Any]) -> None:
        for group in self._optimizer.param_groups if self._optimizer else ():
            if strangers := [tensor for tensor in group["params"] if tensor not in own]:
                raise InputError(
                    f"The optimizer holds a tensor of shape {list(strangers[0].shape)} that is not "
                    "a parameter of the pipeline's model, so its gradient would not be reduced. "
                    "Make it part of the model, and build a new optimizer from pipe.parameters()."
                )


class Buffers:
    """Remembers the buffers before a step, so that a retry, replay or skip leaves no mark."""

    def __init__(self, pipe: Pipeline, first_number: int) -> None:
        placement = pipe._placement
        names = {module: name for name, module in pipe.model.named_modules()}
        self._slots, self._items = [], []
        for number, (slot, stage) in enumerate(placement.buffer_homes, first_number):
            name = f"{names[slot.module]}.{slot.key}".lstrip(".")
            device = placement.workers[stage].device
            self._slots.append(slot)
            self._items.append(Checked(number, name, "buffer", slot.tensor, stage, device, ()))
        self._masks: set[int] = set()
        self._saved: list[tuple[Tensor, Tensor]] = []

    @torch.no_grad()
    def save(self) -> None:
        self._saved = [(slot.tensor, slot.tensor.clone()) for slot in self._slots]

    @torch.no_grad()
    def restore(self) -> None:
        for slot, (tensor, value) in zip(self._slots, self._saved, strict=True):
            tensor.copy_(value)
            slot.table[slot.key] = tensor

    def now(self) -> list[Checked]:
        pairs = zip(self._items, self._slots, strict=True)
        return [i._replace(tensor=slot.tensor) for i, slot in pairs if i.number not in self._masks]

    def newly_suspect(self, suspects: list[Checked]) -> list[Checked]:
        """Leaves out, for good, those that were not finite before the step, such as masks."""
        if suspects:
            saved = {i.number: pair[1] for i, pair in zip(self._items, self._saved, strict=True)}
            before = [item._replace(tensor=saved[item.number]) for item in suspects]
            self._masks |= {found["number"] for found in confirm_nonfinite(before)}
        return [item for item in suspects if item.number not in self._masks]

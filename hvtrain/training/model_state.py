"""This rank's weights, masters, gradients and buffers, as a step sees them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hvtrain.comm.group import Group
from hvtrain.errors import InputError
from hvtrain.optim.buckets import Weight
from hvtrain.optim.levels import OptLevel
from hvtrain.optim.masters import MasterWeights
from hvtrain.optim.update import Update
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.trace.weights import Checked, is_mask
from hvtrain.training.buffers import Buffers
from hvtrain.training.replicas import try_allreduce


class ModelState:
    def __init__(self, model: SplitModel, optimizer: torch.optim.Optimizer | None) -> None:
        self.model, self._optimizer = model, optimizer
        self.parameter_count = len(list(model.model.parameters()))
        self._parameters = [weight.tensor for weight in model.placement.weights()]
        self._built_for: Any = None

    def set_up(self, level: OptLevel) -> None:
        """Start all copies from the first rank's values, and cast them. Every rank calls this."""
        model, placement = self.model, self.model.placement
        by_group: dict[Group, list[Tensor]] = defaultdict(list)
        for tensor in placement.home:
            by_group[placement.group_of(tensor)].append(tensor)
        groups = sorted(by_group, key=lambda group: group.ranks)
        if self._optimizer is not None:
            devices = [worker.device.torch_device for worker in model.layout.distinct_workers()]
            try_allreduce(model.mesh, groups, devices)
        for group in groups:
            group.broadcast(by_group[group], group.ranks[0])
        self.masters = MasterWeights(level, model.model, filter(None, [self._optimizer]))
        model.precision, model.master_of = level, self.masters.of

    def require_optimizer(self) -> torch.optim.Optimizer:
        if self._optimizer is None:
            raise InputError("This Trainer has optimizer=None, so it can only evaluate.")
        return self._optimizer

    def forget_placement(self) -> None:
        self._built_for = None

    def refresh(self) -> None:
        """Follow the parameters when they move, are frozen or thawed, or join the optimizer."""
        optimizer, placement = self.require_optimizer(), self.model.placement
        signature = (
            placement,
            [parameter.requires_grad for parameter in self._parameters],
            [len(group["params"]) for group in optimizer.param_groups],
        )
        if signature == self._built_for:
            return
        self.masters.adopt(optimizer)
        weights = list(placement.weights())
        self.update = Update(optimizer, self.masters, weights)
        self.update.place_state()
        self.checked = [item for weight in weights for item in self._checks_of(weight)]
        self.buffers = Buffers(placement, first_number=2 * self.parameter_count)
        self._masks: set[int] | None = None
        self._built_for = signature

    def roll_back(self) -> None:
        """Leave no mark of the step."""
        self.buffers.restore()
        self.update.clear_gradients()

    def without_masks(self, suspects: list[Checked]) -> list[Checked]:
        """Leaves out the weights that were masks when first checked, and such buffers."""
        if suspects and suspects[0].role == "buffer":
            return self.buffers.without_masks(suspects)
        if self._masks is None:
            self._masks = {item.number for item in suspects if is_mask(item.tensor)}
        return [item for item in suspects if item.number not in self._masks]

    def _checks_of(self, weight: Weight) -> Iterator[Checked]:
        place = weight.stage, weight.worker.device, weight.group.ranks
        master = self.masters.of(weight.tensor)
        if master is not weight.tensor:
            yield Checked(2 * weight.number, weight.name, "master weight", master, *place)
        yield Checked(2 * weight.number + 1, weight.name, "parameter", weight.tensor, *place)

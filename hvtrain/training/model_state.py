"""This rank's weights, masters, gradients and buffers, as a step sees them."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from hvtrain.amp.optimizers import scaling_of
from hvtrain.comm.group import Group
from hvtrain.errors import InputError
from hvtrain.optim.fusing import is_worth_fusing
from hvtrain.optim.several import Optimizers
from hvtrain.optim.sharded import ShardedWeights
from hvtrain.optim.update import Update
from hvtrain.pipeline.modes import start_training
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.training.arguments import require_own_parameters
from hvtrain.training.inventory import PlacedInventory
from hvtrain.training.replicas import try_allreduce, warm_up
from hvtrain.training.structure import Structure
from hvtrain.weights.levels import OptLevel
from hvtrain.weights.masters import MasterWeights


class ModelState:
    def __init__(self, model: SplitModel, optimizers: Optimizers) -> None:
        self.model = model
        self.optimizers = optimizers
        self.parameter_count = len(list(model.model.parameters()))
        self._parameters = [weight.tensor for weight in model.placement.parameters()]
        self.devices = [worker.device for worker in model.layout.distinct_workers()]
        self._structure = Structure(model.placement)
        self._built_for: Any = None
        self._update_for: Any = None

    def set_up(self, level: OptLevel, *, sharded: bool, offloaded: bool) -> None:
        """Start all copies from the first rank's values, and cast them. Every rank calls this."""
        self._refuse_amp()
        model = self.model
        by_group: dict[Group, list[Tensor]] = defaultdict(list)
        # By name, since ranks may have registered their buffers in different orders.
        for weight in sorted(model.placement.held.values(), key=lambda weight: weight.name):
            by_group[weight.copies].append(weight.tensor)
        groups = sorted(by_group, key=lambda group: group.ranks)
        if self.optimizers:
            try_allreduce(model.mesh, groups, [device.torch_device for device in self.devices])
            for group in groups:
                warm_up(group, by_group[group], gathers=sharded)
        for group in groups:
            group.broadcast(by_group[group], group.ranks[0])
        sharded = sharded and model.mesh.replicas > 1
        self.masters = self._choose_masters(level, sharded=sharded, on_host=offloaded)
        self.masters.cast(level, model.model, self.optimizers)
        self._fuses = is_worth_fusing(model.model.parameters(), level)
        model.precision = level
        model.masters = self.masters
        if self.optimizers:
            start_training(model.model, model.as_loaded)
            model.as_loaded = []

    def require_optimizer(self) -> None:
        if not self.optimizers:
            raise InputError("This Trainer has optimizer=None, so it can only evaluate.")

    def forget_placement(self) -> None:
        self._built_for = None

    def refresh(self) -> None:
        """Follow the parameters when they move, are frozen or thawed, or join the optimizer."""
        optimizers = self.optimizers
        placement = self.model.placement
        self._structure.require_unchanged()
        self._refuse_amp()
        signature = (
            placement,
            [parameter.requires_grad for parameter in self._parameters],
            [len(group["params"]) for group in optimizers.param_groups],
        )
        self._publish_trained(changed=signature != self._built_for)
        if signature == self._built_for:
            return
        masters = (master for _, master in self.masters.pairs())
        require_own_parameters(optimizers, {*self._structure.parameters, *masters})
        for optimizer in optimizers:
            self.masters.adopt(optimizer)
        mesh = self.model.mesh
        self.inventory = PlacedInventory(mesh, placement, self.masters, optimizers.param_groups)
        weights = self.inventory.parameters
        update_for = signature, [(id(w.updated), self.masters.is_wider(w.tensor)) for w in weights]
        if update_for != self._update_for:  # after a load, new buckets would double the gradients
            workers = placement.layout.workers
            self.update = Update(optimizers, self.masters, weights, workers, fuses=self._fuses)
            self._update_for = update_for
        self.update.place_state()
        self.gradients = {
            weight.number: view
            for bucket in self.update.gradients.buckets
            for weight, view in zip(bucket.weights, bucket.views, strict=True)
        }
        self._built_for = signature

    def restore(self) -> None:
        """Undo what the step's forward passes have changed."""
        self.inventory.before_step.restore()

    def roll_back(self) -> None:
        """Leave no mark of the step."""
        self.restore()
        self.update.clear_gradients()

    def _refuse_amp(self) -> None:
        """The model would compute in float16, and no one would scale its loss."""
        if any(map(scaling_of, self.optimizers)):
            raise InputError(
                "This optimizer has been through amp.initialize, which is for a loop of your own. "
                "Drop that call, and give the Trainer the opt_level."
            )

    def _choose_masters(self, level: OptLevel, *, sharded: bool, on_host: bool) -> MasterWeights:
        """An earlier Trainer's are kept where they fit: they have bits that the model has not."""
        mesh = self.model.mesh
        earlier = self.model.masters
        if not self.optimizers:
            return earlier
        fits = (earlier.are_shares, earlier.are_on_host) == (sharded, on_host)
        if level.master_weights and fits:
            return earlier
        if sharded:
            return ShardedWeights(self._parameters, mesh.copies, on_host=on_host)
        return MasterWeights(on_host=on_host)

    def _publish_trained(self, *, changed: bool) -> None:
        """For the watchdog: ranks that reduce different parameters wait for each other for ever."""
        progress = self.model.mesh.progress
        held = self.model.placement.held
        if changed:
            named = dict(self.model.model.named_parameters())
            marks = (str(int(p.requires_grad)) if p in held else "-" for p in named.values())
            self._trained = list(named), "".join(marks)
        progress.parameter_names, table = self._trained
        progress.trained = progress.trained[0] + 1, table

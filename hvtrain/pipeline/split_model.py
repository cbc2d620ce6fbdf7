"""This rank's share of a split model: what `Pipeline` and `Trainer` both work with."""

import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from hvtrain.comm.mesh import Mesh
from hvtrain.comm.progress import Position
from hvtrain.control.exceptions import Failure, headline
from hvtrain.control.guard import set_up_guard
from hvtrain.errors import InputError
from hvtrain.pipeline.channels.connect import Connector, choose_transport
from hvtrain.pipeline.channels.router import Edge, Router
from hvtrain.pipeline.logits.head import Head
from hvtrain.pipeline.logits.tables import adding_rows, has_large_table_on_cpu
from hvtrain.pipeline.modes import left_in_evaluation_mode
from hvtrain.pipeline.partition.assign import (
    Partition,
    PartitionOptions,
    as_layers,
    partition_layers,
    partition_model,
)
from hvtrain.pipeline.partition.guess import guess_profile, inherited_or
from hvtrain.pipeline.partition.laps import duplicated_share, may_take_laps, split_by_laps
from hvtrain.pipeline.partition.layout import Layout
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.partition.profile import (
    Chain,
    Profile,
    profile_model,
    same_weights,
    without_sizes,
)
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.runner import Runner
from hvtrain.pipeline.slicing import slices_for
from hvtrain.pipeline.starting_weights import StartingWeights
from hvtrain.pipeline.whole_model import WholeModel
from hvtrain.randomness import derive_seed, python_seeded
from hvtrain.tensor_parallel.in_step import obstacle_to_pass
from hvtrain.tensor_parallel.slices import Slices
from hvtrain.weights.levels import LEVELS, OptLevel
from hvtrain.weights.masters import MasterWeights
from hvtrain.weights.saved import Saved

log = logging.getLogger("hvtrain")

_DUPLICATED = (
    "%.0f%% of the model's layers are used by stages on several devices, and each of those needs a "
    "copy, so the split saves little memory. If forward() calls one model several times, pass "
    "schedule='interleaved' and sample=: each call then goes round the devices."
)


class SplitModel:
    """Call `divide`, `place` and then `connect` before anything else."""

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        layout: Layout,
        options: PartitionOptions,
        *,
        may_add_laps: bool,
    ) -> None:
        self.model = model
        self.mesh = mesh
        self.layout = layout
        self._options = options
        self._device = next(iter(layout.workers.values())).device
        self.precision = OptLevel()
        self.masters = MasterWeights()
        self.slices = Slices()
        self._sample: Any = None
        self._may_add_laps = may_add_laps
        self._unsettled: set[bool] = set()  # values of `model.training` that wait for a batch
        self._unloaded: list[Tensor] = []
        self.head = Head(model)
        self.starting_weights = StartingWeights(model)
        self.as_loaded = list(left_in_evaluation_mode(model))  # until the program chooses a mode

    def partition(self, sample: Any) -> Partition:
        """It moves nothing. `sample` is the inputs of a typical micro-batch, or None."""
        model = self.model
        options = self._options
        world = self.mesh.world
        self._sample = sample
        if (layers := as_layers(model, options)) is not None:
            profile = None
            if sample is not None:
                profile = self._measure(Chain(layer for _, layer in layers), sample)
            return partition_layers(model, layers, options, profile)
        if sample is not None:
            return self._partition_by(inherited_or(model, partial(self._measure, model, sample)))
        if not self.layout.cuts_forward:
            self._unsettled = {False, True}
        elif guess := inherited_or(model, lambda: guess_profile(model, self._device, world)):
            with suppress(InputError):  # those inputs may not reach the split
                return self._partition_by(guess)
        elif self._may_add_laps and may_take_laps(model, self.layout.worker_count):
            self._unsettled = {False, True}
        return self._partition_by(None)

    def _partition_by(self, profile: Profile | None) -> Partition:
        """In laps, if the model takes them and the schedule allows it."""
        if self._may_add_laps and (split := self._laps_for(self._options.split, profile)):
            self._take_laps(split)
        return partition_model(self.model, self._options, profile)

    def _laps_for(self, cuts: Sequence[str] | None, profile: Profile | None) -> list[str] | None:
        count = self.layout.worker_count
        held = self._options.microbatches_held[:count]
        one_lap = replace(self._options, stages=count, split=cuts, microbatches_held=held, laps=1)
        split = split_by_laps(self.model, one_lap, profile)
        if split is None or (cuts is not None and len(split) < len(cuts)):
            return None
        return split

    def _take_laps(self, split: list[str]) -> None:
        self.layout = layout = self.layout.with_laps((len(split) + 1) // self.layout.worker_count)
        self._options = replace(self._options, stages=layout.stages, split=split, laps=layout.laps)

    def divide(self, partition: Partition) -> None:
        """Keep only this tensor rank's slices of the weights."""
        with set_up_guard(self.mesh) if self.mesh.tensor_ranks > 1 else nullcontext():
            self.slices = slices_for(self.model, self.mesh, partition, self._sample)
        self._sample = None

    @property
    def is_split(self) -> bool:
        """Into stages or among tensor ranks, so that there is something to prove."""
        return self.layout.stages > 1 or self.mesh.tensor_ranks > 1

    def connect(self, through_host: set[Edge], microbatches: int) -> None:
        mesh = self.mesh
        self._through_host = through_host
        self._microbatches = microbatches
        if mesh.own_replica.size == 1:
            self._router = Router(self.layout.workers, {}, through_host, mesh.progress)
        else:
            self._router = self._connect_ranks(microbatches)
        self._runner = Runner(self.placement, self._router, mesh.progress)

    def _connect_ranks(self, microbatches: int) -> Router:
        mesh = self.mesh
        transport = choose_transport(mesh, self._device.torch_device)
        routes = {"HVTRAIN_TRANSPORT": transport, "through_host": sorted(self._through_host)}
        # Ranks that disagreed would make different groups and channels below, and hang.
        mesh.world.require_agreement(self.description(microbatches) | routes)
        with set_up_guard(mesh):
            # Ranks that were in different replicas may have run different numbers of passes.
            mesh.progress.passes = max(mesh.world.gather(mesh.progress.passes))
            # Every rank takes part in making each group, even one that it is not in.
            groups = [mesh.group(replica=replica) for replica in range(mesh.replicas)]
            for own in range(mesh.tensor_ranks):
                groups += [
                    self.placement.group_of(t, own) for t in self.placement.partition.holders
                ]
                groups += [mesh.group(stage=s, tensor_rank=own) for s in range(mesh.stages)]
                groups += [mesh.group(replica=r, tensor_rank=own) for r in range(mesh.replicas)]
            mesh.add_groups(groups)
            return Connector(mesh, self.layout, self._through_host).connect(transport)

    def profile(self, inputs: Any) -> Profile | None:
        saved = Saved.take([self.model], [self._device], inputs)
        try:
            with self.slices.set_aside():
                twin = same_weights(self.model)
                profile = profile_model(twin, inputs, self._device, self.precision)
            return without_sizes(profile)
        except Exception:  # the real pass will meet the same error, and say where it arose
            return None
        finally:
            saved.restore()

    @property
    def is_settled(self) -> bool:
        """Whether the split needs no batch to show how `forward` runs in the present mode."""
        return self.model.training not in self._unsettled

    def settle(self, profile: Profile | None) -> None:
        """Follow a first batch's profile. With one rank per stage, every rank calls this."""
        self._unsettled.discard(self.model.training)
        if not self.layout.cuts_forward:
            self._unsettled.clear()
            if profile is not None:  # each parameter moves to the stage that uses it first
                self.place(partition_model(self.model, self._options, profile))
                self._runner = Runner(self.placement, self._router, self.mesh.progress)
        elif profile is not None:
            self._settle_laps(profile)

    def settle_together(self, inputs: Any) -> None:
        """Every rank calls this, with the inputs of a micro-batch or None."""
        profile = None if inputs is None else self.profile(inputs)
        # One replica's batch stands for all, which must keep the same stages.
        self.settle(next(filter(None, self.mesh.world.gather(profile)), None))

    def _settle_laps(self, profile: Profile) -> None:
        """The weights stay on their ranks, where the optimizer has them."""
        before = self.placement.partition
        if not (split := self._laps_for(before.split, profile)):
            return
        self._take_laps(split)
        partition = partition_model(self.model, self._options, profile)
        count = self.layout.worker_count
        for tensor, stages in partition.holders.items():
            devices = {stage % count for stage in before.holders.get(tensor, stages)}
            if {stage % count for stage in stages} != devices:
                every = range(self.layout.stages)
                partition.holders[tensor] = [stage for stage in every if stage % count in devices]
        self.place(partition)
        self.connect(self._through_host, self._microbatches)

    def require_values(self) -> None:
        """Of the weights that were built on the meta device."""
        self.placement.require_values(self._unloaded)
        self._unloaded = []

    def run(self, current: Pass) -> Failure | None:
        if error := self._obstacle_to(current):
            self._runner.run(replace(current, abandoned=True))  # the peers are waiting
            return Failure(error, Position("set-up"))
        with ExitStack() as stack:
            if self.mesh.tensor_ranks > 1:
                stack.enter_context(self.slices.in_use(self._device.generators()))
                # All must take the same path, even through a model that asks Python for its draws.
                stack.enter_context(python_seeded(derive_seed(*current.seed)))
            if self._has_large_table and current.gradients is not None:
                stack.enter_context(adding_rows())
            if current.defers_logits:
                situation = partial(self._inputs_on_last_stage, current)
                stack.enter_context(self.head.deferring(situation, self.slices.vocabularies))
            failure = self._runner.run(current)
        if failure is None:
            self.head.compute_those_kept()
        return failure

    def _obstacle_to(self, current: Pass) -> Exception | None:
        batch = [part[:2] for part in current.microbatches if not current.abandoned]
        try:
            self.require_values()
        except InputError as error:
            obstacle_to_pass(self.mesh, [])
            return error
        return obstacle_to_pass(self.mesh, batch)

    def _inputs_on_last_stage(self, current: Pass) -> Any:
        """None on an earlier one, since deferred logits cannot cross a cut."""
        position = self.mesh.progress.position
        if position.stage != self.layout.stages - 1 or position.microbatch is None:
            return None
        return current.microbatches[position.microbatch].inputs

    def race_checked(self) -> AbstractContextManager[Any]:
        return self._device.checked()

    def roots(self) -> list[nn.Module]:
        """The model, and the layers that `pipeline_layers()` may have made around its modules."""
        return [self.model, *(layer for own in self.placement.layers.values() for layer in own)]

    def settings_in_use(self) -> list[str]:
        """As advice would spell them, so that it does not."""
        is_on = {
            "recompute=True": len(self.layout.recomputed) == self.layout.stages,
            "opt_level='bf16'": self.precision.autocast_dtype == LEVELS["bf16"].autocast_dtype,
            "HVTRAIN_TRANSPORT=host": os.environ.get("HVTRAIN_TRANSPORT") == "host",
            "HVTRAIN_CHECK_STREAMS=1": os.environ.get("HVTRAIN_CHECK_STREAMS") == "1"
            and self._device.torch_device.type == "cpu",
        }
        edges = [f"through_host=[{edge}]" for edge in self._through_host]
        return [setting for setting, on in is_on.items() if on] + edges

    def description(self, microbatches: int) -> dict[str, Any]:
        """What all ranks must agree on."""
        options = {"split": self.placement.partition.split, "schedule": self.layout.schedule.name}
        if self.mesh.own_replica.size > 1:
            options["microbatches"] = str(microbatches)
        for name, parameter in self.model.named_parameters():
            text = f"{list(self.slices.whole_shape(parameter))} {parameter.dtype}"
            if not parameter.requires_grad:
                text += " frozen"
            options[f"parameter '{name}'"] = text
        return options

    def _measure(self, model: nn.Module, sample: Any) -> Profile:
        timed = self._options.balance_by == "time"

        def measure() -> Profile:
            twin = same_weights(model)
            try:
                return profile_model(twin, sample, self._device, self.precision, timed=timed)
            except Exception as error:
                raise InputError(
                    f"The model failed on `sample`, in a pass without gradients: {headline(error)}"
                ) from error

        # Rank 0 measures for all, since ranks with timings of their own would split differently.
        return self.mesh.world.from_first(measure)

    def place(self, partition: Partition) -> None:
        self.placement = Placement(self.model, partition, self.layout, self.mesh, self.slices)
        share = duplicated_share(self.model, partition, self.layout)
        if share > 0.5 and self.mesh.rank == 0:
            log.warning(_DUPLICATED, 100 * share)
        self._unloaded += self.placement.move_tensors()
        self._has_large_table = has_large_table_on_cpu(self.model)
        self.whole = WholeModel(self.placement, self.mesh.pipeline)

"""This rank's share of a split model: what `Pipeline` and `Trainer` both work with."""

import os
from contextlib import AbstractContextManager, ExitStack, suppress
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
from hvtrain.pipeline.partition.guess import guess_profile
from hvtrain.pipeline.partition.layout import Layout
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.partition.profile import (
    LayerCost,
    Profile,
    measure_layers,
    profile_model,
    same_weights,
    without_sizes,
)
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.runner import Runner
from hvtrain.pipeline.starting_weights import StartingWeights
from hvtrain.pipeline.whole_model import WholeModel
from hvtrain.weights.levels import LEVELS, OptLevel
from hvtrain.weights.masters import MasterWeights
from hvtrain.weights.saved import Saved


class SplitModel:
    """Call `place` and then `connect` before anything else."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, layout: Layout, options: PartitionOptions
    ) -> None:
        self.model = model
        self.mesh = mesh
        self.layout = layout
        self._options = options
        self._device = next(iter(layout.workers.values())).device
        self.precision = OptLevel()
        self.masters = MasterWeights()
        self.is_settled = True  # on one rank, an unmodified model's split may wait for a batch
        self._unloaded: list[Tensor] = []
        self.head = Head(model)
        self.starting_weights = StartingWeights(model)
        self.as_loaded = list(left_in_evaluation_mode(model))  # until the program chooses a mode

    def partition(self, sample: Any) -> Partition:
        """It moves nothing. `sample` is the inputs of a typical micro-batch, or None."""
        model = self.model
        options = self._options
        world = self.mesh.world
        # Rank 0 measures for all, since ranks with timings of their own would split differently.
        if (layers := as_layers(model, options)) is not None:
            measured = None
            if sample is not None:
                modules = [layer for _, layer in layers]
                rows = world.from_first(lambda: measure_layers(modules, sample, self._device))
                measured = [LayerCost(*row) for row in rows]
            return partition_layers(model, layers, options, measured)
        if sample is not None:
            return partition_model(model, options, world.from_first(lambda: self._measure(sample)))
        self.is_settled = self.layout.cuts_forward
        if self.is_settled and (guess := guess_profile(model, self._device, world)):
            with suppress(InputError):  # those inputs may not reach the split
                return partition_model(model, options, guess)
        return partition_model(model, options, None)

    def connect(self, through_host: set[Edge], microbatches: int) -> None:
        mesh = self.mesh
        self._through_host = through_host
        if mesh.stages == 1:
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
            groups = [self.placement.group_of(t) for t in self.placement.partition.holders]
            groups += [mesh.group(stage=stage) for stage in range(mesh.stages)]
            groups += [mesh.group(replica=replica) for replica in range(mesh.replicas)]
            mesh.add_groups(groups)
            return Connector(mesh, self.layout, self._through_host).connect(transport)

    def profile(self, inputs: Any) -> Profile | None:
        saved = Saved.take([], [self._device], inputs)  # the model may add to a cache among them
        try:
            return without_sizes(profile_model(self._copy(), inputs, self._device, self.precision))
        except Exception:  # the real pass will meet the same error, and say where it arose
            return None
        finally:
            saved.restore()

    def settle(self, profile: Profile | None) -> None:
        """Move each parameter of an unmodified model to the stage that uses it first."""
        if profile is not None:
            self.place(partition_model(self.model, self._options, profile))
            self._runner = Runner(self.placement, self._router, self.mesh.progress)
        self.is_settled = True

    def require_values(self) -> None:
        """Of the weights that were built on the meta device."""
        self.placement.require_values(self._unloaded)
        self._unloaded = []

    def run(self, current: Pass) -> Failure | None:
        try:
            self.require_values()
        except InputError as error:
            self._runner.run(replace(current, abandoned=True))  # the peers are waiting
            return Failure(error, Position("set-up"))
        with ExitStack() as stack:
            if self._has_large_table and current.gradients is not None:
                stack.enter_context(adding_rows())
            if current.defers_logits:
                situation = partial(self._inputs_on_last_stage, current)
                stack.enter_context(self.head.deferring(situation))
            failure = self._runner.run(current)
        if failure is None:
            self.head.compute_those_kept()
        return failure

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
        if self.mesh.stages > 1:
            options["microbatches"] = str(microbatches)
        for name, parameter in self.model.named_parameters():
            text = f"{list(parameter.shape)} {parameter.dtype}"
            if not parameter.requires_grad:
                text += " frozen"
            options[f"parameter '{name}'"] = text
        return options

    def _measure(self, sample: Any) -> Profile:
        timed = self._options.balance_by == "time"
        try:
            return profile_model(self._copy(), sample, self._device, self.precision, timed=timed)
        except Exception as error:
            raise InputError(
                f"The model failed on `sample`, in a pass without gradients: {headline(error)}"
            ) from error

    def _copy(self) -> nn.Module:
        """For a trial, because forward() may count its calls."""
        with suppress(InputError):
            return same_weights(self.model)
        return self.model

    def place(self, partition: Partition) -> None:
        self.placement = Placement(self.model, partition, self.layout, self.mesh)
        self._unloaded += self.placement.move_tensors()
        self._has_large_table = has_large_table_on_cpu(self.model)
        self.whole = WholeModel(self.placement, self.mesh.own_replica)

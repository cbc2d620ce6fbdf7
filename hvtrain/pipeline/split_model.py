"""This rank's share of a split model: what `Pipeline` and `Trainer` both work with."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from hvtrain.comm.mesh import Mesh
from hvtrain.errors import InputError
from hvtrain.faults.exceptions import Failure
from hvtrain.faults.watchdog import set_up_guard
from hvtrain.optim.levels import OptLevel
from hvtrain.pipeline.channels.connect import Connector, choose_transport
from hvtrain.pipeline.channels.router import Edge, Router
from hvtrain.pipeline.partition.assign import (
    Partition,
    PartitionOptions,
    as_layers,
    partition_layers,
    partition_model,
)
from hvtrain.pipeline.partition.layout import Layout
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.partition.profile import Profile, measure_layers, profile_model
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.runner import Runner
from hvtrain.pipeline.weights import WholeModel


class SplitModel:
    """Call `split` and then `connect` before anything else."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, layout: Layout, options: PartitionOptions
    ) -> None:
        self.model, self.mesh, self.layout, self._options = model, mesh, layout, options
        self._device = next(iter(layout.workers.values())).device
        self.precision = OptLevel()
        self.master_of: Callable[[Tensor], Tensor] = lambda tensor: tensor
        self.is_settled = True  # an unmodified model's split waits for a batch

    def split(self, sample: Any) -> None:
        """`sample` is the inputs of a typical micro-batch, or None."""
        model, options, device, world = self.model, self._options, self._device, self.mesh.world
        measured = None
        if (layers := as_layers(model, options)) is not None:
            if sample is not None:
                modules = [layer for _, layer in layers]
                measured = world.from_first(lambda: measure_layers(modules, sample, device))
            self._place(partition_layers(model, layers, options, measured))
            return
        if self.mesh.columns > 1 or self.layout.schedule.name not in ("gpipe", "1f1b"):
            need = f"schedule={self.layout.schedule.name!r}"
            raise InputError(
                f"{'One rank per stage' if self.mesh.columns > 1 else need} needs a layer sequence "
                "that is split between its layers: an nn.Sequential, or a model with "
                f"pipeline_layers(). A {type(model).__name__} can run with all its stages in one "
                "rank, under 'gpipe' or '1f1b'."
            )
        self.is_settled = sample is not None
        if sample is not None:
            measured = world.from_first(
                lambda: profile_model(model, sample, device, self.precision, timed=True)
            )
        self._place(partition_model(model, options, measured))

    def connect(self, through_host: set[Edge], microbatches: int) -> None:
        mesh, placement = self.mesh, self.placement
        if mesh.columns == 1:
            self._router = Router(self.layout.workers, {}, through_host, mesh.progress)
        else:
            transport = choose_transport(mesh, self._device.torch_device)
            routes = {"HVTRAIN_TRANSPORT": transport, "through_host": sorted(through_host)}
            mesh.world.require_agreement(self.description(microbatches) | routes)
            with set_up_guard(mesh):
                holders = map(placement.group_of, placement.partition.holders)
                mesh.add_groups([*holders, *map(mesh.row, range(mesh.replicas))])
                self._router = Connector(mesh, self.layout, through_host).connect(transport)
        self._runner = Runner(placement, self._router, mesh.progress)

    def profile(self, inputs: Any) -> Profile | None:
        try:
            return profile_model(self.model, inputs, self._device, self.precision)
        except Exception:  # the real pass will meet the same error, and say where it arose
            return None

    def settle(self, profile: Profile | None) -> None:
        """Move each parameter of an unmodified model to the stage that uses it first."""
        if profile is not None:
            self._place(partition_model(self.model, self._options, profile))
            self._runner = Runner(self.placement, self._router, self.mesh.progress)
        self.is_settled = True

    def run(self, current: Pass) -> Failure | None:
        self.placement.require_loaded()
        return self._runner.run(current)

    def race_checked(self) -> AbstractContextManager[Any]:
        return self._device.checked()

    def roots(self) -> list[nn.Module]:
        """The model, and the layers that `pipeline_layers()` may have made around its modules."""
        return [self.model, *(layer for own in self.placement.layers.values() for layer in own)]

    def description(self, microbatches: int) -> dict[str, Any]:
        """What all ranks must agree on."""
        options = {"split": self.placement.partition.split, "schedule": self.layout.schedule.name}
        if self.mesh.columns > 1:
            options["microbatches"] = str(microbatches)
        return options | {
            f"parameter '{name}'": f"{list(p.shape)} {p.dtype}" + " frozen" * (not p.requires_grad)
            for name, p in self.model.named_parameters()
        }

    def _place(self, partition: Partition) -> None:
        self.placement = Placement(self.model, partition, self.layout, self.mesh)
        self.placement.move_tensors()
        self.whole = WholeModel(self.placement, self.mesh.row(self.mesh.replica))

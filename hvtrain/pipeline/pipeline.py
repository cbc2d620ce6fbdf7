"""The public face of a split model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn

from hvtrain.comm.job import current_job
from hvtrain.devices.choose import DeviceName
from hvtrain.errors import InputError, TrainingFault, require_choice, require_count
from hvtrain.pipeline.anatomy import find_modules
from hvtrain.pipeline.batches import Microbatch, cut
from hvtrain.pipeline.layer_executor import LayerExecutor
from hvtrain.pipeline.layout import lay_out, microbatches_held, recomputed_stages
from hvtrain.pipeline.model_executor import ModelExecutor
from hvtrain.pipeline.outputs import concatenate
from hvtrain.pipeline.partition import (
    Partition,
    Wishes,
    as_layers,
    partition_layers,
    partition_model,
)
from hvtrain.pipeline.placement import Placement
from hvtrain.pipeline.plan import AsGiven, Failure, Plan, Precision
from hvtrain.pipeline.schedules import SCHEDULES
from hvtrain.pipeline.survey import Survey, measure_layers, survey_model
from hvtrain.pipeline.transfers import Transfers
from hvtrain.pipeline.weights import Source, WholeModel
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.readout import Readout
from hvtrain.trace.transfer_faults import transfer_report
from hvtrain.trace.watchdog import start_watchdog


class Pipeline:
    """A model split into stages. docs/pipelines.md explains the arguments."""

    def __init__(
        self,
        model: nn.Module,
        devices: Sequence[DeviceName] | None = None,
        split: Sequence[str] | None = None,
        microbatches: int | None = None,
        schedule: str = "1f1b",
        recompute: bool | Sequence[int] = False,
        *,
        stages: int | None = None,
        balance: str = "parameters",
        sample: Any = None,
        memory_limit: float | None = None,
        through_host: Sequence[tuple[int, int]] = (),
    ) -> None:
        _check_arguments(model, split, schedule, balance, sample, memory_limit)
        self.model, self.schedule = model, schedule
        self._job = job = current_job()
        self._layout = layout = lay_out(job, devices, stages, split, schedule)
        self.num_stages = layout.stages
        workers = layout.worker_count
        default = 1 if workers == 1 else 2 * workers
        self.microbatches = default if microbatches is None else microbatches
        require_count("microbatches", self.microbatches)
        self._recomputed = recomputed_stages(recompute, layout.stages)
        held = microbatches_held(
            schedule, workers, layout.stages, self.microbatches, self._recomputed
        )
        limit = memory_limit and memory_limit * workers / layout.stages
        self._wishes = Wishes(layout.stages, split, balance, held, limit)
        self._precision: Precision = AsGiven()
        self._master_of: Callable[[Tensor], Tensor] = lambda tensor: tensor
        self._calls = 0
        self._surveyed = True
        self._place(self._first_partition(sample))
        staged = _check_edges(through_host, layout.stages)
        job._add_groups(self._placement.holders.values())
        if job.stages > 1:
            job._require_agreement(self._description())
            start_watchdog(job)  # a receive would wait for ever for a rank that has left
        self._transfers = Transfers(layout.workers, layout.stages, job, staged)

    @property
    def split(self) -> list[str]:
        """The names of the modules that begin the stages after the first."""
        return list(self._partition.split)

    @property
    def devices(self) -> list[torch.device]:
        return [worker.device.torch_device for worker in self._placement.distinct_workers()]

    @property
    def training(self) -> bool:
        return self.model.training

    def train(self, mode: bool = True) -> Self:
        for module in (self.model, *(m for ms in self._placement.layers.values() for m in ms)):
            module.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, under the model's own names."""
        home = self._placement.home
        return ((name, p) for name, p in self.model.named_parameters() if p in home)

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def state_dict(self) -> dict[str, Any]:
        """The whole model on the CPU. With one rank per stage, every rank calls this."""
        return self._whole.collect(self._master_of, self._precision.cast_outputs)

    def load_state_dict(self, source: Source, strict: bool = True) -> tuple[list[str], list[str]]:
        """Load this rank's part of a state dict, a weights file or a folder of safetensors.

        Returns the missing and the unexpected names.
        """
        return self._whole.load(source, self._master_of, strict)

    def __call__(self, inputs: Any) -> Any:
        """The output, without gradients. With one rank per stage, None except on the last."""
        batch = cut(inputs, None, self.microbatches) or [Microbatch(inputs, None, 0)]
        if not self._surveyed:
            self._settle(self._survey(batch[0].inputs))
        outputs: dict[int, Any] = {}
        self._calls += 1
        plan = Plan([batch], lambda index, output, _: outputs.update({index: output}))
        plan.seed, plan.step = torch.initial_seed(), self._calls
        with self._checked():
            failure, mismatches = self._run_probed(plan)
            if failure:
                raise failure.error
            if mismatches:
                raise TrainingFault(transfer_report(0, self._job.rank, mismatches[0], None))
            if outputs:
                return concatenate(list(outputs.values()), [part.examples for part in batch])
        return None

    def __repr__(self) -> str:
        return (
            f"Pipeline({type(self.model).__name__}, devices={list(map(str, self.devices))}, "
            f"split={self.split}, microbatches={self.microbatches}, schedule={self.schedule!r})"
        )

    def _run(self, plan: Plan) -> Failure | None:
        self._require_loaded()
        plan.precision = self._precision
        executor = LayerExecutor if self._placement.layers else ModelExecutor
        return executor(self._placement, self._transfers, self._job, plan).run()

    def _run_probed(
        self, plan: Plan, also_read: Callable[[Readout], None] = lambda _: None
    ) -> tuple[Failure | None, list[dict[str, Any]]]:
        readout = Readout()
        plan.observer = probes = BoundaryProbes(readout)
        failure = self._run(plan)
        also_read(readout)
        readout.fetch()
        return failure, probes.mismatches()

    def _checked(self) -> AbstractContextManager[Any]:
        return self._placement.distinct_workers()[0].device.checked()

    def _first_partition(self, sample: Any) -> Partition:
        job, model, wishes = self._job, self.model, self._wishes
        layers = as_layers(model, wishes)
        inputs = None if sample is None else cut(sample, None, self.microbatches)[0].inputs
        device = next(iter(self._layout.workers.values())).device
        if layers is not None:
            modules = [layer for _, layer in layers]
            measured = None
            if sample is not None:
                measured = job._from_first_rank(lambda: measure_layers(modules, inputs, device))
            return partition_layers(model, layers, wishes, measured)
        if job.stages > 1 or self.schedule not in ("gpipe", "1f1b"):
            need = "One rank per stage" if job.stages > 1 else f"schedule={self.schedule!r}"
            raise InputError(
                f"{need} needs a layer sequence that is split between its layers: an "
                f"nn.Sequential, or a model with pipeline_layers(). A {type(model).__name__} can "
                "run with all its stages in one rank, under 'gpipe' or '1f1b'."
            )
        self._surveyed = sample is not None
        survey = None
        if sample is not None:
            survey = job._from_first_rank(
                lambda: survey_model(model, inputs, device, self._precision, timed=True)
            )
        return partition_model(model, wishes, survey)

    def _survey(self, inputs: Any) -> Survey | None:
        device = self._placement.workers[0].device
        try:
            return survey_model(self.model, inputs, device, self._precision)
        except Exception:  # the real pass will meet the same error, and say where it arose
            return None

    def _settle(self, survey: Survey | None) -> None:
        """Move each parameter of an unmodified model to the stage that uses it first."""
        if survey is not None:
            self._place(partition_model(self.model, self._wishes, survey))
        self._surveyed = True

    def _place(self, partition: Partition) -> None:
        workers, worker_count, _ = self._layout
        self._partition = partition
        self._placement = Placement(
            self.model, partition, workers, worker_count, self.schedule, self._recomputed
        )
        self._whole = WholeModel(self._placement, self._job)

    def _require_loaded(self) -> None:
        placement = self._placement
        for tensor in placement.unloaded:
            if tensor.numel() and tensor.isnan().all():
                raise InputError(
                    f"'{placement.names[tensor]}' was built on the meta device and has no value. "
                    "Call pipe.load_state_dict(path) or initialise it, before the first step."
                )
        placement.unloaded = []

    def _description(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        options = {"split": self.split, "schedule": self.schedule}
        if self._job.stages > 1:
            options["microbatches"] = str(self.microbatches)
        return options | {
            f"parameter '{name}'": f"{list(p.shape)} {p.dtype}" + " frozen" * (not p.requires_grad)
            for name, p in self.model.named_parameters()
        }


def _check_arguments(
    model: nn.Module,
    split: Sequence[str] | None,
    schedule: str,
    balance: str,
    sample: Any,
    memory_limit: float | None,
) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"Pipeline needs a torch.nn.Module, not a {type(model).__name__}.")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise InputError("The model has lazy modules. Call it once before making the Pipeline.")
    if split is not None:
        find_modules(model, split)
    require_choice("schedule", schedule, SCHEDULES)
    require_choice("balance", balance, ("parameters", "time"))
    if balance == "time" and sample is None:
        raise InputError("balance='time' needs sample=, the inputs of a typical batch.")
    if memory_limit is not None and not (
        isinstance(memory_limit, int | float) and memory_limit > 0
    ):
        raise InputError(f"memory_limit={memory_limit!r} must be a number of bytes for one device.")


def _check_edges(edges: Sequence[tuple[int, int]], stages: int) -> set[tuple[int, int]]:
    for edge in edges:
        is_pair = isinstance(edge, tuple | list) and len(edge) == 2
        if not is_pair or not all(stage in range(stages) for stage in edge):
            raise InputError(
                f"through_host={edges!r} must list pairs of stages below {stages}, as in [(0, 1)]."
            )
    return {(source, target) for source, target in edges}

"""Totals over a data set. Replicas need not have equal shares: they meet only at the end."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from hvtrain.errors import InputError, TrainingFault
from hvtrain.faults.checks.changed_transfer import transfer_report
from hvtrain.faults.checks.different_work import unequal_batches
from hvtrain.faults.exceptions import Failure, own_error, shared_report
from hvtrain.faults.log import FaultLog
from hvtrain.pipeline.batches import Microbatch, as_pair, cut
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.readout import Readings, Readout

MetricsFunction = Callable[[Any, Any], Mapping[str, Any]]


class Evaluation:
    def __init__(
        self, model: SplitModel, metrics_fn: MetricsFunction, step: int, seed: int
    ) -> None:
        self._model, self._metrics_fn, self._step = model, metrics_fn, step
        self._seed = seed, step, model.mesh.replica
        self._device = model.layout.distinct_workers()[-1].device
        self._totals: dict[str, float] = defaultdict(float)
        self._microbatches = 0
        self._readout = Readout()
        self._readings: list[tuple[str, Readings]] = []
        self._failure: Failure | None = None
        self._mismatches: list[dict[str, Any]] = []

    def run(self, loader: Iterable[Any], microbatches: int, faults: FaultLog) -> dict[str, float]:
        roots, progress = self._model.roots(), self._model.mesh.progress
        modes = {module: module.training for root in roots for module in root.modules()}
        try:
            for root in roots:
                root.eval()
            progress.at("loading")
            for item in loader:
                self._evaluate(cut(*as_pair(item), microbatches))
                progress.at("loading")
        finally:
            for module, training in modes.items():
                module.training = training
        return self._agree(faults)

    def _evaluate(self, batch: list[Microbatch]) -> None:
        model, probes = self._model, BoundaryProbes(self._readout)
        self._microbatches += len(batch)
        current = Pass([batch], self._measure, model.precision, self._seed, probes)
        # Earlier stages do not know of a failure, and go on sending; this rank goes on declining.
        current.abandoned = self._failure is not None
        with model.race_checked():
            failure = model.run(current)
            self._readout.fetch()
        self._failure = self._failure or failure
        self._mismatches = self._mismatches or probes.mismatches()[:1]
        for name, [value] in self._readings:
            self._totals[name] += float(value)
        self._readings = []

    def _measure(self, _: int, output: Any, target: Any) -> None:
        metrics = self._metrics_fn(output, target)
        if not isinstance(metrics, Mapping):
            raise InputError(
                f"metrics_fn must return a dict of sums, not a {type(metrics).__name__}."
            )
        for name, value in metrics.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise InputError(f"metrics_fn gave shape {list(value.shape)} for {name!r}; sum it.")
            number = value.detach().reshape(()) if isinstance(value, Tensor) else float(value)
            self._readings.append((name, self._readout.add(self._device, [number])))

    def _agree(self, faults: FaultLog) -> dict[str, float]:
        mesh, step, failure = self._model.mesh, self._step, self._failure
        if failure:
            failure = Failure(failure.error, failure.position._replace(phase="evaluation"))
        report = shared_report(mesh.world, step, failure)
        rows = mesh.world.gather([self._totals, self._microbatches, self._mismatches])
        report = report or unequal_batches(mesh, step, [f"{row[1]} micro-batches" for row in rows])
        totals: dict[str, float] = defaultdict(float)
        for rank, (sums, _, mismatches) in enumerate(rows):
            for mismatch in mismatches:
                report = report or transfer_report(step, rank, mismatch)
            for name, value in sums.items():
                totals[name] += value
        if report:
            raise TrainingFault(faults.file(report, [])) from own_error(failure)
        return dict(totals)

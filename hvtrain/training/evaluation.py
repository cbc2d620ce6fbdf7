"""Totals over a data set. Replicas need not have equal shares: they meet only at the end."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from hvtrain.comm.progress import Position
from hvtrain.errors import InputError, TrainingFault
from hvtrain.pipeline.batches import as_pair, cut
from hvtrain.pipeline.pipeline import Pipeline
from hvtrain.pipeline.plan import Failure, PeerAbortedError, Plan
from hvtrain.trace.error_faults import describe_failure, error_report, raise_bad_input
from hvtrain.trace.readout import Readings, Readout
from hvtrain.trace.transfer_faults import transfer_report
from hvtrain.training.diagnosis import diagnose_unequal_batches
from hvtrain.training.fault_log import FaultLog

MetricsFunction = Callable[[Any, Any], Mapping[str, Any]]


class Evaluation:
    def __init__(self, pipe: Pipeline, metrics_fn: MetricsFunction, step: int, seed: int) -> None:
        self._pipe, self._metrics_fn, self._step, self._seed = pipe, metrics_fn, step, seed
        self._totals: dict[str, float] = defaultdict(float)
        self._on_device: list[tuple[str, Tensor]] = []
        self._microbatches = 0
        self._readings: list[tuple[str, Readings]] = []
        self._failure: Failure | None = None
        self._mismatches: list[dict[str, Any]] = []

    def run(self, loader: Iterable[Any], faults: FaultLog) -> dict[str, float]:
        pipe, job = self._pipe, self._pipe._job
        layers = [layer for layers in pipe._placement.layers.values() for layer in layers]
        modes = {m: m.training for root in (pipe.model, *layers) for m in root.modules()}
        pipe.eval()
        try:
            job._progress.at("loading")
            for item in loader:
                self._evaluate_batch(*as_pair(item))
                job._progress.at("loading")
        finally:
            for module, training in modes.items():
                module.training = training
        return self._agree(faults)

    def _evaluate_batch(self, inputs: Any, target: Any) -> None:
        pipe = self._pipe
        plan = Plan([cut(inputs, target, pipe.microbatches)], self._measure)
        self._microbatches += len(plan.rounds[0])
        plan.step, plan.seed = self._step, self._seed
        if self._failure is not None:
            # Earlier stages do not know, and go on sending; this rank goes on declining.
            plan.abandoned = True
        with pipe._checked():
            failure, mismatches = pipe._run_probed(plan, self._defer)
        self._failure = self._failure or failure
        self._mismatches = self._mismatches or mismatches
        for name, readings in self._readings:
            self._totals[name] += readings.values[0]

    def _measure(self, _: int, output: Any, target: Any) -> None:
        metrics = self._metrics_fn(output, target)
        if not isinstance(metrics, Mapping):
            raise InputError(
                f"metrics_fn must return a dict of sums, not a {type(metrics).__name__}."
            )
        for name, value in metrics.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise InputError(f"metrics_fn gave shape {list(value.shape)} for {name!r}; sum it.")
            if isinstance(value, Tensor) and value.device == self._pipe.devices[-1]:
                self._on_device.append((name, value.detach().reshape(())))
            else:
                self._totals[name] += float(value)

    def _defer(self, readout: Readout) -> None:
        device = self._pipe._placement.distinct_workers()[-1].device
        self._readings = [(name, readout.add(device, [value])) for name, value in self._on_device]
        self._on_device = []

    def _agree(self, faults: FaultLog) -> dict[str, float]:
        error = self._failure.error if self._failure else None
        own = None
        if self._failure and not isinstance(error, PeerAbortedError):
            own = describe_failure(self._failure.error, _in_evaluation(self._failure.position))
        rows = self._pipe._job.gather([self._totals, own, self._mismatches[:1]])
        counts = [f"{n} micro-batches" for n in self._pipe._job.gather(self._microbatches)]
        if any(failure for _, failure, _ in rows):
            failures = [failure for _, failure, _ in rows]
            raise_bad_input(failures, error)
            report = faults.file(error_report(self._step, failures), [])
            raise TrainingFault(report) from (error if own else None)
        if unequal := diagnose_unequal_batches(self._pipe._job, self._step, counts):
            raise TrainingFault(faults.file(unequal, []))
        totals: dict[str, float] = defaultdict(float)
        for rank, (sums, _, mismatches) in enumerate(rows):
            if mismatches:
                report = transfer_report(self._step, rank, mismatches[0], None)
                raise TrainingFault(faults.file(report, []))
            for name, value in sums.items():
                totals[name] += value
        return dict(totals)


def _in_evaluation(position: Position) -> Position:
    return position._replace(phase="evaluation")

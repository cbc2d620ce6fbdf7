"""Totals or predictions over a data set. Replicas meet only at the end, so shares may differ."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from hvtrain.checkpoint.encoding import UnencodableError, decode, encode
from hvtrain.errors import InputError, TrainingFault
from hvtrain.faults.checks.changed_transfer import transfer_report
from hvtrain.faults.checks.different_work import unequal_batches
from hvtrain.faults.exceptions import Failure, own_error, shared_report
from hvtrain.faults.log import FaultLog
from hvtrain.pipeline.batches import Microbatches, as_pair, cut
from hvtrain.pipeline.outputs import concatenate
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.randomness import derive_seed
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.readout import Readings, Readout
from hvtrain.tree import map_tensors

MetricsFunction = Callable[[Any, Any], Mapping[str, Any]]


class Evaluation(ABC):
    """Runs the model in evaluation mode over this replica's batches."""

    def __init__(
        self, model: SplitModel, fn: Callable[[Any, Any], Any], step: int, seed: int
    ) -> None:
        self._model, self._fn, self._step = model, fn, step
        self._seed = seed
        self._device = model.layout.workers[max(model.layout.workers)].device
        self._microbatches = 0
        self._readout = Readout()
        self._failure: Failure | None = None
        self._mismatches: list[dict[str, Any]] = []

    def run(self, loader: Iterable[Any], microbatches: int, faults: FaultLog) -> Any:
        roots, progress = self._model.roots(), self._model.mesh.progress
        modes = {module: module.training for root in roots for module in root.modules()}
        common: set[Any] = set()
        try:
            for root in roots:
                root.eval()
            progress.at("loading")
            for item in loader:
                self._pair = as_pair(item)
                self._batch = cut(*self._pair, microbatches, common)
                self._evaluate()
                progress.at("loading")
        finally:
            for module, training in modes.items():  # parents first, and by their own methods
                if module.training != training:
                    module.train(training)
        self._agree(faults)
        return self._result()

    @abstractmethod
    def _take(self, index: int, output: Any, target: Any) -> None:
        """One micro-batch, on the last stage."""

    @abstractmethod
    def _result(self) -> Any:
        """The same on every rank."""

    def _evaluate(self) -> None:
        model, probes = self._model, BoundaryProbes(self._readout)
        seed = derive_seed(self._seed, self._microbatches), self._step, model.mesh.replica
        self._microbatches += len(self._batch)
        current = Pass([self._batch], self._take, model.precision, seed, probes)
        # Earlier stages do not know of a failure, and go on sending; this rank goes on declining.
        current.abandoned = self._failure is not None
        with model.race_checked():
            failure = model.run(current)
            self._readout.fetch()
        self._failure = self._failure or failure
        self._mismatches = self._mismatches or probes.mismatches()[:1]

    def _agree(self, faults: FaultLog) -> None:
        mesh, step, failure = self._model.mesh, self._step, self._failure
        if failure:
            failure = Failure(failure.error, failure.position._replace(phase="evaluation"))
        report = shared_report(mesh.world, step, failure)
        rows = mesh.world.gather([self._microbatches, self._mismatches])
        report = report or unequal_batches(mesh, step, [f"{row[0]} micro-batches" for row in rows])
        for rank, (_, mismatches) in enumerate(rows):
            for mismatch in mismatches:
                report = report or transfer_report(step, rank, mismatch)
        if report:
            raise TrainingFault(faults.file(report, [])) from own_error(failure)


class Totals(Evaluation):
    def __init__(self, model: SplitModel, fn: MetricsFunction, step: int, seed: int) -> None:
        super().__init__(model, fn, step, seed)
        self._readings: list[tuple[str, Readings]] = []

    def _take(self, index: int, output: Any, target: Any) -> None:
        metrics = self._fn(output, target)
        if not isinstance(metrics, Mapping):
            raise InputError(
                f"metrics_fn must return a dict of sums, not a {type(metrics).__name__}."
            )
        for name, value in metrics.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise InputError(f"metrics_fn gave shape {list(value.shape)} for {name!r}; sum it.")
            number = value.detach().reshape(()) if isinstance(value, Tensor) else float(value)
            self._readings.append((name, self._readout.add(self._device, [number])))

    def _result(self) -> dict[str, float]:
        own = _sums((name, float(value)) for name, [value] in self._readings)
        return _sums(item for sums in self._model.mesh.world.gather(own) for item in sums.items())


class Predictions(Evaluation):
    def __init__(
        self, model: SplitModel, fn: Callable[[Any, Any], Any], step: int, seed: int
    ) -> None:
        super().__init__(model, fn, step, seed)
        self._outputs: list[Any] = []
        self._encoded: list[Any] = []
        self._tensors: dict[str, Tensor] = {}

    def _take(self, index: int, output: Any, target: Any) -> None:
        inputs, whole_target = self._pair
        if not isinstance(inputs, Microbatches):
            self._outputs.append(output)
            if index < len(self._batch) - 1:
                return
            output = concatenate(self._outputs, [part.examples for part in self._batch])
            target, self._outputs = map_tensors(self._device.upload, whole_target), []
        try:
            self._encoded.append(encode(self._fn(output, target), self._tensors, "fn's result"))
        except UnencodableError as error:
            raise InputError(
                f"predict cannot send {error.what} between ranks. fn may return only numbers, "
                "strings, dense tensors, arrays and containers of them."
            ) from None

    def _result(self) -> list[Any]:
        """Every replica's first batch, then every replica's second, and so on."""
        mesh, by_rank = self._model.mesh, list[tuple[int, Any]]()
        kinds = {
            key: [str(t.dtype).removeprefix("torch."), t.shape] for key, t in self._tensors.items()
        }
        for rank, (encoded, layout) in enumerate(mesh.world.gather([self._encoded, kinds])):
            tensors = self._tensors
            if rank != mesh.rank:
                tensors = {
                    k: torch.empty(shape, dtype=getattr(torch, t))
                    for k, (t, shape) in layout.items()
                }
            mesh.world.broadcast(list(tensors.values()), rank)
            by_rank += enumerate(decode(encoded, tensors))
        return [value for _, value in sorted(by_rank, key=itemgetter(0))]


def _sums(items: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for name, value in items:
        totals[name] += value
    return dict(totals)

"""Totals or predictions over a data set. Replicas meet only at the end, so shares may differ."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.checkpoint.encoding import UnencodableError, decode, encode
from hvtrain.comm.progress import Position
from hvtrain.control.exceptions import Failure, own_error
from hvtrain.data.loader import one_pass
from hvtrain.errors import InputError, shared
from hvtrain.faults.judge import Judge
from hvtrain.faults.log import FaultLog
from hvtrain.faults.record import Record
from hvtrain.faults.status import Flag, Row
from hvtrain.pipeline.batches import Microbatch, Microbatches, as_pair
from hvtrain.pipeline.cutting import Cutting
from hvtrain.pipeline.label_counts import loss_in
from hvtrain.pipeline.outputs import Outputs, sum_of
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.proof.prover import Prover
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.randomness import derive_seed
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.checksum import batch_checksum
from hvtrain.trace.readout import Readings
from hvtrain.training.batch import checksum_across_stages
from hvtrain.training.losses import LossFunction, term_of
from hvtrain.training.whole_batch import as_leaf
from hvtrain.tree import flatten, map_tensors

MetricsFunction = Callable[[Any, Any], Mapping[str, Any]]

_UNDIVIDED = (
    "All {replicas} replicas read the same batches, so each example would count {replicas} times. "
    "Use job.loader(dataset, batch_size), or batches[job.replica :: job.replicas]."
)


class EvaluationSetting(NamedTuple):
    model: SplitModel
    prover: Prover
    number: int  # of this evaluation, among the Trainer's
    step: int
    seed: int
    must_stop: Callable[[], bool] | None  # this rank's own view; None if it cannot be stopped


class InterruptedEvaluationError(Exception):
    """On every rank, so that all can save."""


class Evaluation(ABC):
    """Runs the model in evaluation mode over this replica's batches."""

    counts_examples = True  # so that one which two replicas read would change the result
    wants_only_own_loss = False

    def __init__(self, setting: EvaluationSetting) -> None:
        self._model, self._prover, self._number, self._step, self._seed, self._must_stop = setting
        self._is_interrupted = self._has_more = False
        self._checksums: list[Callable[[], int]] = []  # of what a replica's ranks must share
        self._read: list[int | None] = []  # of each whole batch, if it is on the host
        self._device = self._model.layout.workers[max(self._model.layout.workers)].device
        self._microbatches = 0
        # One record stands for all the batches. None is kept, so nothing can be run again.
        self._record = Record(self._model.mesh, self._step, meeting="the end of an evaluation")
        self._is_refused = False

    def run(self, loader: Iterable[Any], faults: FaultLog) -> Any:
        roots = self._model.roots()
        progress = self._model.mesh.progress
        modes = {module: module.training for root in roots for module in root.modules()}
        try:
            for root in roots:
                root.eval()
            progress.at("loading")
            for item in self._until_stopped(self._settling(one_pass(loader))):
                with self._model.race_checked():
                    self._evaluate(*as_pair(item))
                if self._is_refused:
                    break
                progress.at("loading")
        finally:
            for module, training in modes.items():  # parents first, and by their own methods
                if module.training != training:
                    module.train(training)
        self._judge(faults)
        return self._result()

    def _settling(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The first batch may show that `forward` takes more laps."""
        model = self._model
        if model.is_settled or model.mesh.stages == 1:
            return batches
        first = list(islice(batches, 1))
        inputs = None
        with suppress(InputError, IndexError):  # the pass will say what is wrong with the batch
            inputs = self._prover.cut(*as_pair(first[0])).parts[0].inputs
        model.settle_together(inputs)
        return chain(first, batches)

    def _until_stopped(self, batches: Iterator[Any]) -> Iterator[Any]:
        replica = self._model.mesh.own_replica
        while True:
            items = list(islice(batches, 1))
            # A replica's ranks must leave at the same batch, or one would wait for the other.
            must_stop = self._must_stop is not None and self._must_stop()
            wish = bytes([must_stop, not items])
            wishes = replica.gather_bytes(wish, "the next batch of an evaluation", agreed=True)
            self._is_interrupted = any(stops for stops, _ in wishes)
            if self._is_interrupted or any(has_ended for _, has_ended in wishes):
                self._has_more = bool(items) and not self._is_interrupted
                return
            yield items[0]

    def _add(self, index: int, output: Any, target: Any) -> None:
        """One micro-batch, on the last stage."""
        cutting = self._cutting
        self._outputs.add(index, output)
        if not cutting.is_cut:
            self._take(self._outputs, cutting.parts[index]._replace(target=target))
        elif self._outputs.is_complete:
            target = map_tensors(self._device.upload, cutting.target)
            self._take(self._outputs, Microbatch(cutting.inputs, target, cutting.examples))

    @abstractmethod
    def _take(self, outputs: Outputs, batch: Microbatch) -> None:
        """A whole batch, or a micro-batch that the caller has cut."""

    @abstractmethod
    def _result(self) -> Any:
        """The same on every rank."""

    def _evaluate(self, inputs: Any, target: Any) -> None:
        model = self._model
        record = self._record
        probes = BoundaryProbes(record.readout)
        try:
            cutting = self._prover.proved_cut(inputs, target, self._number)
        except InputError as error:  # on all ranks of this replica; the others learn at the end
            record.failure = record.failure or Failure(error, Position("evaluation"))
            self._is_refused = True
            return
        seed = derive_seed(self._seed, self._microbatches), self._step, model.mesh.here.replica
        self._microbatches += len(cutting.parts)
        current = Pass([cutting.parts], self._add, model.precision, seed, probes)
        current.defers_logits = self.wants_only_own_loss
        # Earlier stages do not know of a failure, and go on sending; this rank goes on declining.
        current.abandoned = record.failure is not None
        self._cutting: Cutting = cutting
        self._outputs = Outputs(model.model, cutting.parts)
        with self._outputs.counting():
            failure = model.run(current)
        if model.mesh.stages > 1 and failure is None:
            self._checksums.append(checksum_across_stages([cutting], model, record.readout))
        if model.mesh.replicas > 1:
            self._read.append(_checksum_on_host(inputs, target))
        record.readout.fetch()
        if failure and not record.failure:
            record.failure = Failure(failure.error, failure.position._replace(phase="evaluation"))
        if not record.mismatches:
            record.mismatches = [found | {"order": 0} for found in probes.mismatches()[:1]]

    def _judge(self, faults: FaultLog) -> None:
        record = self._record
        facts = {
            Flag.ERROR: own_error(record.failure) is not None,
            Flag.TRANSFER_CHANGED: record.mismatches,
            Flag.MORE_BATCHES: self._has_more,
            Flag.STOP_REQUESTED: self._is_interrupted,
        }
        flags = sum(flag for flag, holds in facts.items() if holds)
        targets = batch_checksum([checksum() for checksum in self._checksums])
        record.row = Row(self._step, flags, self._microbatches, targets=targets)
        judge = Judge(faults, findings=False)
        judge.agree(record)
        judge.conclude(record)
        if Flag.STOP_REQUESTED in record.status.flags:
            raise InterruptedEvaluationError
        if self.counts_examples:
            self._require_divided()

    def _gather(self, own: Any) -> dict[int, Any]:
        """By rank. Those of a stage's other tensor ranks would only repeat the first's."""
        mesh = self._model.mesh
        found = mesh.world.gather(own)
        return {rank: found[rank] for rank in mesh.select(tensor_rank=0)}

    def _require_divided(self) -> None:
        mesh = self._model.mesh
        read = None
        if self._read and None not in self._read:
            read = sum(filter(None, self._read))
        reads = mesh.world.gather(read)
        if None not in reads and len(set(reads)) == 1:
            raise shared(InputError(_UNDIVIDED.format(replicas=mesh.replicas)))


class Totals(Evaluation):
    def __init__(self, setting: EvaluationSetting, fn: MetricsFunction) -> None:
        super().__init__(setting)
        self._fn = fn
        self._readings: list[tuple[str, Readings]] = []

    def _take(self, outputs: Outputs, batch: Microbatch) -> None:
        metrics = self._fn(outputs.take(), batch.target)
        if not isinstance(metrics, Mapping):
            raise InputError(
                f"metrics_fn must return a dict of sums, not a {type(metrics).__name__}."
            )
        for name, value in metrics.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise InputError(f"metrics_fn gave shape {list(value.shape)} for {name!r}; sum it.")
            number = value.detach().reshape(()) if isinstance(value, Tensor) else float(value)
            self._readings.append((name, self._record.readout.add(self._device, [number])))

    def _result(self) -> dict[str, float]:
        own = _sums((name, float(value)) for name, [value] in self._readings)
        return _sums(item for sums in self._gather(own).values() for item in sums.items())


class MeanLoss(Evaluation):
    """That of `loss_fn`, or the model's own, over all targets that count."""

    counts_examples = False

    def __init__(self, setting: EvaluationSetting, loss_fn: LossFunction | None) -> None:
        super().__init__(setting)
        self._loss_fn = loss_fn
        self.wants_only_own_loss = loss_fn is None
        self._readings: list[Readings] = []

    def _add(self, index: int, output: Any, target: Any) -> None:
        if self._loss_fn is not None:
            super()._add(index, output, target)
            return
        # The model's own loss needs no joined outputs, which would hold the batch's logits.
        self._outputs.add(index, output)
        self._take(self._outputs, self._cutting.parts[index])

    def _take(self, outputs: Outputs, batch: Microbatch) -> None:
        count = outputs.count()
        output = outputs.take()
        own = loss_in(output)
        if self.wants_only_own_loss:
            output = own  # to touch its logits would compute them

        def with_graph(tensor: Tensor) -> Tensor:
            if tensor is not own or count is None:
                return as_leaf(tensor)
            total = as_leaf(sum_of(tensor, count))
            return total.sum() / count

        with torch.enable_grad():  # the graph tells what the loss is a mean over
            output = map_tensors(with_graph, output)
            term = term_of(self._loss_fn, self._model.model, output, batch._replace(weight=None))
        self._readings.append(
            self._record.readout.add(self._device, [term.total.detach(), term.count])
        )

    def _result(self) -> dict[str, float]:
        own = [sum(reading[index] for reading in self._readings) for index in (0, 1)]
        total, count = map(sum, zip(*self._gather(own).values(), strict=True))
        return {"loss": total / count if count else math.nan}


class Predictions(Evaluation):
    def __init__(self, setting: EvaluationSetting, fn: Callable[[Any, Any], Any]) -> None:
        super().__init__(setting)
        self._fn = fn
        self._encoded: list[Any] = []
        self._tensors: dict[str, Tensor] = {}

    def _take(self, outputs: Outputs, batch: Microbatch) -> None:
        try:
            result = self._fn(outputs.take(), batch.target)
            self._encoded.append(encode(result, self._tensors, "fn's result"))
        except UnencodableError as error:
            raise InputError(
                f"predict cannot send {error.what} between ranks. fn may return only numbers, "
                "strings, dense tensors, arrays and containers of them."
            ) from None

    def _result(self) -> list[Any]:
        """Every replica's first batch, then every replica's second, and so on."""
        mesh = self._model.mesh
        by_rank = list[tuple[int, Any]]()
        kinds = {
            key: [str(t.dtype).removeprefix("torch."), t.shape] for key, t in self._tensors.items()
        }
        for rank, (encoded, layout) in self._gather([self._encoded, kinds]).items():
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


def _checksum_on_host(inputs: Any, target: Any) -> int | None:
    """None for a batch on a card, whose values could not be read without waiting for it."""
    batch = inputs.pairs if isinstance(inputs, Microbatches) else (inputs, target)
    tensors = flatten(batch)[0]
    if tensors and all(tensor.is_cpu for tensor in tensors):
        return batch_checksum(batch)
    return None

"""One try at a step on this rank: its pass, and the record that it leaves."""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from hvtrain.comm.progress import Position
from hvtrain.control.exceptions import Failure, is_out_of_memory, own_error
from hvtrain.errors import InputError
from hvtrain.faults.record import (
    Contribution,
    Fingerprint,
    Record,
    RecordSource,
    Rerun,
    Size,
    take_seconds,
)
from hvtrain.faults.status import Flag, Row
from hvtrain.pipeline.batches import MAX_SHRINK
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.proof.prover import NOT_A_COUNT
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.module_probes import ModuleProbes
from hvtrain.trace.observer import Observer
from hvtrain.trace.origins import OriginTracker
from hvtrain.trace.readout import Readout
from hvtrain.training.batch import Batch, checksum_across_stages
from hvtrain.training.losses import Losses, Weighting
from hvtrain.training.model_state import ModelState
from hvtrain.training.whole_batch import run_twice
from hvtrain.weights.saved import Saved

_HOST_PHASES = ("loading", "input", "between steps", "on_step", "optimizer")
_EXAMPLES_NAMED = 5


class Attempt(RecordSource):
    """`flags` are those that are known beforehand."""

    def __init__(
        self,
        state: ModelState,
        batch: Batch,
        weighting: Weighting,
        seed: int,
        step: int,
        flags: Flag,
    ) -> None:
        self._mesh = state.model.mesh
        self._step = step
        self._readout = Readout()
        self.batch = batch
        self.weighting = weighting
        self._state = state
        self._model = state.model
        self._gradients = state.update.gradients
        self._seed = (seed, step, self._mesh.here.replica)
        self._flags = flags
        self.probes = BoundaryProbes(self._readout)
        self._module_probes = ModuleProbes(
            self._mesh.progress, self._model.layout.workers, self._readout
        )
        self._checksum: Callable[[], int] = lambda: 0
        self._sizes_before_rerun: list[Size] = []

    def run(self, trace: str) -> Record:
        """The schedule and the allreduce. Every rank runs one, even with no data."""
        state = self._state
        model = self._model
        readout = self._readout
        observer = Observer()
        self._is_traced = trace != "off"
        if self._is_traced:
            observer = self.probes
        current, self.losses = self._pass(self.weighting, observer)
        current.gradients = self._gradients
        current.defers_logits = self.weighting.loss_fn is None and trace != "module"
        self._stopwatch = current.stopwatch
        self._gradients.begin(keep_own=trace != "off")
        attached = self._module_probes.attached(model.model, unseen=model.layout.cuts_forward)
        with attached if trace == "module" else nullcontext():
            self.failure = self._run(current) or self.batch.failure
        self._mesh.progress.at("verdict")
        if last := model.layout.workers.get(model.layout.stages - 1):
            self.losses.defer(readout, last.device)
        self._norms = {b: readout.add(b.worker.device, [b.norm()]) for b in self._gradients.buckets}
        self._own_norms = {
            bucket: readout.add(bucket.worker.device, [bucket.own_norms()])
            for bucket in self._gradients.buckets
            if bucket.group.size > 1 and trace != "off"
        }
        state.update.edits.probe(readout)
        if self._mesh.stages > 1 and self.failure is None:
            self._checksum = checksum_across_stages(self.batch.cuttings, model, readout)
        record = Record(
            self._mesh,
            self._step,
            source=self,
            readout=readout,
            undoes_overflow=True,
            devices=state.devices,
            without_masks=state.inventory.without_masks,
            learners=state.inventory.trained,
            reduced=state.gradients,
            gradient_factor=state.update.factor,
            used=self._gradients.used,
            first_batch=[part[:2] for part in self.batch.microbatches[:1]],
        )
        if trace != "off" and self.failure is None:
            record.weights = state.inventory.checked
            record.buffers = state.inventory.buffers()
        return record

    def complete(self, record: Record) -> None:
        # The passes are timed on their devices, which the host runs ahead of.
        spent = take_seconds(self._mesh.progress)
        on_host = {work: spent[work] for work in spent if work[0] in _HOST_PHASES}
        record.seconds = on_host | self._stopwatch.seconds()
        if self.failure is None and self.losses.has_false_count():
            self.failure = Failure(InputError(NOT_A_COUNT), Position("forward"))
        record.failure = self.failure
        rank_of = self._model.layout.rank_of
        record.mismatches = [
            found | {"order": _order(found), "sender": rank_of(found["source"], self._mesh.rank)}
            for found in self.probes.mismatches()
        ]
        record.contribution = self.contribution()
        record.fingerprints = self.fingerprints()
        record.row = self._row(record)

    def _row(self, record: Record) -> Row:
        batch = self.batch
        rank = self._mesh.rank
        flags = self._flags
        if error := own_error(self.failure):
            # A loader that has raised cannot be asked again: a generator would just be empty.
            if is_out_of_memory(error) and batch.failure is None:
                flags |= Flag.OUT_OF_MEMORY
            else:
                flags |= Flag.ERROR
        symptoms = {
            Flag.TRANSFER_CHANGED: record.mismatches,
            Flag.NONFINITE_LOSS: self.losses.nonfinite(),
            Flag.HAS_METRICS: self.losses.metrics(),
            Flag.LOADED: batch.cuttings,
            Flag.UNEVEN_TERMS: self._has_uneven_terms(),
            Flag.NONFINITE_GRADIENT: not all(map(math.isfinite, self.stage_norms().values())),
        }
        totals = self.losses.totals()
        if self._mesh.here.tensor_rank:  # its loss is the first tensor rank's over again
            totals = 0.0, 0.0
        return Row(
            self._step,
            flags | sum(flag for flag, present in symptoms.items() if present),
            len(batch.microbatches),
            batch.loss_id,
            any(microbatch.weight is not None for microbatch in batch.microbatches),
            max([MAX_SHRINK, *(part.max_shrink for part in batch.given)]),
            self._checksum(),
            0,
            *totals,
            sum(n * n for bucket, [n] in self._norms.items() if bucket.group.ranks[0] == rank),
        )

    def fingerprints(self) -> list[Fingerprint]:
        """Of what this rank's stages have sent, and of its losses."""
        layout = self._model.layout
        if self._mesh.tensor_ranks == 1 or self.failure is not None or not self._is_traced:
            return []
        found = [
            Fingerprint(_order(seen := crossing._asdict()), _sent_by(seen, index), value)
            for crossing, index, value in self.probes.fingerprints()
            if crossing.source in layout.workers and crossing.microbatch is not None
        ]
        last = layout.stages - 1
        for index, loss in self.losses.values().items():
            place = {"stage": last, "microbatch": index, "phase": "forward", "tensor": None}
            bits = int.from_bytes(struct.pack("d", loss))
            found.append(Fingerprint([0, index, last], place, bits))
        return found

    def stage_norms(self) -> dict[int, float]:
        """Of the reduced gradients, still scaled."""
        squares: dict[int, float] = defaultdict(float)
        for bucket, [norm] in self._norms.items():
            squares[bucket.stage] += norm * norm
        return {stage: math.sqrt(square) for stage, square in squares.items()}

    def rerun(self, *, follow: str | None = None, unscaled: bool = False) -> Rerun:
        if follow is not None:
            return self._follow(follow, unscaled)
        again = Attempt(self._state, self.batch, self.weighting, self._seed[0], self._step, Flag(0))
        again.probes.serialise = True  # so that a race cannot make two reruns differ
        with self._gradients.set_aside(), self._from_the_start() as saved:
            again.run("stage").readout.fetch()
            if again.failure is not None:
                return Rerun()
            return Rerun(
                again.contribution(),
                again.sizes(),
                has_loss=True,
                has_drawn=saved.has_drawn(),
                fingerprints=again.fingerprints(),
            )

    def _follow(self, phase: str, unscaled: bool) -> Rerun:
        probes = BoundaryProbes(readout := Readout())
        buckets = self._gradients.buckets
        is_own = all(b.group.size == 1 or b in self._own_norms for b in buckets)
        if is_own and not self._sizes_before_rerun:
            self._sizes_before_rerun = self.sizes()  # the rerun overwrites the gradients
        tracker = OriginTracker(self._model.model, self._mesh.progress, probes)
        weighting = self.weighting
        if unscaled:
            weighting = replace(weighting, scale=1.0)
        current, losses = self._pass(weighting, tracker)
        self._gradients.begin(reduce=False)
        sums: AbstractContextManager[None] = nullcontext()
        if self._mesh.tensor_ranks > 1:
            sums = self._mesh.open_tensor_group().observed(tracker.summing)
        with self._from_the_start(), tracker.tracking(), sums:
            failure = self._run(current)
        readout.fetch()
        with self._mesh.progress.busy():
            examples = [name for part in self.batch.given for name in part.describe_nonfinite()]
        error = None
        if failure is not None:
            error = f"{type(failure.error).__name__}: {failure.error}"
        if phase == "forward":
            results = list(losses.tensors.values())
        else:
            results = [bucket.summable for bucket in buckets]
        return Rerun(
            origins=list(filter(None, map(tracker.origin_of, results))),
            sent=tracker.sent,
            examples=examples[:_EXAMPLES_NAMED],
            mismatches=probes.mismatches(),
            links=None,
            sighting=self.sighting(),
            error=error,
            is_oversized=any(bucket.is_oversized() for bucket in buckets),
        )

    def batches(self) -> list[Any]:
        return self.batch.microbatches

    def context(self) -> dict[str, Any]:
        layout = self._model.layout
        return {
            "stages": layout.stages,
            "workers": layout.worker_count,
            "schedule": layout.schedule.name,
            "microbatches": len(self.batch.microbatches),
            "nonfinite_transfers": self.probes.nonfinite(),
            "nonfinite_losses": self.losses.nonfinite(),
        }

    def contribution(self) -> Contribution:
        if self.failure is not None or not self.batch.rounds:
            return Contribution()
        norms = []
        for bucket, [reduced] in self._norms.items():
            if bucket in self._own_norms:
                norms += self._own_norms[bucket][0]
            else:  # no other rank has added to it
                norms.append(reduced)
        norm = math.hypot(*norms) / self.weighting.scale
        loss, count = self.losses.totals()
        if self.batch.microbatches[0].weight is not None:
            return Contribution(loss, float(bool(self.losses.tensors)), norm)
        return Contribution(loss, count, norm * self.weighting.expected_count)

    def sizes(self) -> list[Size]:
        sizes = [
            Size(_order(seen := crossing._asdict()), _sent_by(seen, index), max(-low, high))
            for crossing, index, low, high in self.probes.ranges()
            if crossing.microbatch is not None and low > -math.inf
        ]
        for bucket in self._gradients.buckets:
            [norms] = self._own_norms.get(bucket) or [bucket.own_norms().tolist()]
            for weight, norm in zip(bucket.weights, norms, strict=True):
                place = {"stage": weight.stage, "module": weight.name, "phase": "backward"}
                sizes.append(Size([2, 0, -weight.stage, -weight.number], place, norm))
        return sizes

    @contextmanager
    def _from_the_start(self) -> Iterator[Saved]:
        """Around another run. Afterwards the model's state is as the first run left it."""
        saved = Saved.take([*self._model.roots(), self.weighting.loss_fn], self._state.devices)
        self._state.restore()
        try:
            yield saved
        finally:
            saved.restore()

    def _has_uneven_terms(self) -> bool:
        cuttings = self.batch.cuttings
        if self.failure is not None:
            return False
        if self.losses.nonfinite() and any(cutting.has_blank_microbatch() for cutting in cuttings):
            return True
        return self.losses.least_alike(cuttings) is not None

    def _pass(self, weighting: Weighting, observer: Observer) -> tuple[Pass, Losses]:
        parts = self.batch.microbatches
        if weighting.groups is not None:
            parts = [group.whole for group in weighting.groups]
        losses = Losses(weighting, parts, observer)
        precision = self._model.precision
        rounds = self.batch.rounds
        return Pass(rounds, losses.compute, precision, self._seed, observer, training=True), losses

    def _run(self, current: Pass) -> Failure | None:
        if self.weighting.groups is not None:
            return run_twice(self._model, current, self.weighting.groups, self._state.restore)
        return self._model.run(current)

    def sighting(self) -> dict[str, Any] | None:
        """Where the step's own probes first met a non-finite value on this rank."""
        # The orders are causal: forward before backward, then along the stages.
        sightings: list[dict[str, Any]] = []
        if seen := self._module_probes.first_nonfinite():
            sightings.append(seen | {"order": [0, seen["microbatch"] or 0, seen["stage"] or 0, 0]})
        for seen in self.probes.nonfinite():
            is_mask = seen["phase"] == "forward" and seen["max"] < math.inf
            if seen["microbatch"] is not None and not is_mask:
                sightings.append(seen | {"stage": seen["source"], "order": [*_order(seen), 1]})
        last = self._model.layout.stages - 1
        for index in self.losses.nonfinite():
            place = {"stage": last, "microbatch": index, "phase": "forward"}
            sightings.append(place | {"order": [0, index, last, 1]})
        for stage, norm in self.stage_norms().items():
            if not math.isfinite(norm):  # the allreduce spreads it, so this is the last resort
                sightings.append({"stage": stage, "phase": "backward", "order": [3, 0, -stage, 1]})
        sent_back = [seen for seen in sightings if seen["order"][0] == 1]
        for order, place, size in sorted(self._sizes_before_rerun, key=lambda size: size.order):
            if (name := str(place.get("module", ""))) and not math.isfinite(size):
                module = name.rpartition(".")[0] or name
                for seen in (seen for seen in sent_back if seen["stage"] == place["stage"]):
                    seen.setdefault("module", module)
                sightings.append(place | {"module": module, "order": order})
        return min(sightings, key=lambda seen: seen["order"], default=None)


def _sent_by(seen: dict[str, Any], index: int) -> dict[str, Any]:
    return seen | {"stage": seen["source"], "tensor": index}


def _order(seen: dict[str, Any]) -> list[int]:
    microbatch = seen["microbatch"] or 0
    if seen["phase"] == "backward":
        return [1, microbatch, -seen["source"]]
    return [0, microbatch, seen["source"]]

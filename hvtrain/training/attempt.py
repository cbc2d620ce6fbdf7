"""One try at a step on this rank: its pass, and the evidence that it leaves."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from hvtrain.comm.progress import Position
from hvtrain.control.exceptions import Failure, is_out_of_memory, own_error
from hvtrain.errors import InputError
from hvtrain.faults.origins import oversized_report
from hvtrain.faults.races import vanished_report
from hvtrain.faults.record import Contribution, Record, Repeated, Replayed, Size
from hvtrain.faults.status import Flag, Row
from hvtrain.pipeline.batches import MAX_SHRINK
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.proof.prover import NOT_A_COUNT
from hvtrain.report import Report, make_report, place_of
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.module_probes import ModuleProbes
from hvtrain.trace.observer import Observer
from hvtrain.trace.origins import OriginTracker
from hvtrain.trace.readout import Readout
from hvtrain.training.batch import Batch, checksum_across_stages
from hvtrain.training.losses import Losses, Weighting
from hvtrain.training.model_state import ModelState
from hvtrain.training.whole_batch import run_twice
from hvtrain.tree import flatten
from hvtrain.weights.saved import Saved
from hvtrain.weights.weight import Weight

_HOST_PHASES = ("loading", "input", "between steps", "on_step", "optimizer")
_EXAMPLES_NAMED = 5


class Attempt(Record):
    """`flags` are those that are known beforehand."""

    closing = False

    def __init__(
        self,
        state: ModelState,
        batch: Batch,
        weighting: Weighting,
        seed: int,
        step: int,
        flags: Flag,
    ) -> None:
        super().__init__(state.model.mesh, step, (), state.inventory.without_masks)
        self.batch = batch
        self.weighting = weighting
        self._state = state
        self._model = state.model
        self._gradients = state.update.gradients
        self._seed = (seed, step, self.mesh.here.replica)
        self._flags = flags
        self.probes = BoundaryProbes(self.readout)
        self._module_probes = ModuleProbes(
            self.mesh.progress, self._model.layout.workers, self.readout
        )
        self._checksum: Callable[[], int] = lambda: 0
        self._marks_before_replay: list[Size] = []
        self.learners = state.inventory.trained
        self.devices = state.devices

    def run(self, trace: str) -> None:
        """The schedule and the allreduce. Every rank runs one, even with no data."""
        model = self._model
        readout = self.readout
        observer = Observer()
        if trace != "off":
            observer = self.probes
        current, self.losses = self._pass(self.weighting, observer)
        current.gradients = self._gradients
        self._stopwatch = current.stopwatch
        self._gradients.begin(keep_own=trace != "off")
        attached = self._module_probes.attached(model.model, unseen=model.layout.cuts_forward)
        with attached if trace == "module" else nullcontext():
            self.failure = self._run(current) or self.batch.failure
        self.mesh.progress.at("verdict")
        self.used = self._gradients.used
        if last := model.layout.workers.get(model.layout.stages - 1):
            self.losses.defer(readout, last.device)
        self._norms = {b: readout.add(b.worker.device, [b.norm()]) for b in self._gradients.buckets}
        self._own_norms = {
            bucket: readout.add(bucket.worker.device, [bucket.own_norms()])
            for bucket in self._gradients.buckets
            if bucket.group.size > 1 and trace != "off"
        }
        self._state.update.edits.probe(readout)
        if trace != "off" and self.failure is None:
            self.weights = self._state.inventory.checked
            self.buffers = self._state.inventory.buffers()
        if self.mesh.stages > 1 and self.failure is None:
            self._checksum = checksum_across_stages(self.batch.cuttings, self._model, self.readout)

    def take_stock(self) -> None:
        """The passes are timed on their devices, which the host runs ahead of."""
        super().take_stock()
        on_host = {work: spent for work, spent in self.seconds.items() if work[0] in _HOST_PHASES}
        self.seconds = on_host | self._stopwatch.seconds()

    def row(self) -> Row:
        batch = self.batch
        rank = self.mesh.rank
        flags = self._flags
        if self.failure is None and self.losses.has_false_count():
            self.failure = Failure(InputError(NOT_A_COUNT), Position("forward"))
        if error := own_error(self.failure):
            # A loader that has raised cannot be asked again: a generator would just be empty.
            can_retry = is_out_of_memory(error) and batch.failure is None
            if can_retry:
                flags |= Flag.OUT_OF_MEMORY
            else:
                flags |= Flag.ERROR
        self.mismatches = [
            found
            | {"order": _order(found), "sender": self._model.layout.rank_of(found["source"], rank)}
            for found in self.probes.mismatches()
        ]
        symptoms = {
            Flag.TRANSFER_CHANGED: self.mismatches,
            Flag.NONFINITE_LOSS: self.losses.nonfinite(),
            Flag.HAS_METRICS: self.losses.metrics(),
            Flag.LOADED: batch.cuttings,
            Flag.UNEVEN_TERMS: self._has_uneven_terms(),
            Flag.NONFINITE_GRADIENT: not all(map(math.isfinite, self.stage_norms().values())),
        }
        return Row(
            self.step,
            flags | sum(flag for flag, present in symptoms.items() if present),
            len(batch.microbatches),
            batch.loss_id,
            any(microbatch.weight is not None for microbatch in batch.microbatches),
            max([MAX_SHRINK, *(part.max_shrink for part in batch.given)]),
            self._checksum(),
            0,
            *self.losses.totals(),
            sum(n * n for bucket, [n] in self._norms.items() if bucket.group.ranks[0] == rank),
        )

    def stage_norms(self) -> dict[int, float]:
        """Of the reduced gradients, still scaled."""
        squares: dict[int, float] = defaultdict(float)
        for bucket, [norm] in self._norms.items():
            squares[bucket.stage] += norm * norm
        return {stage: math.sqrt(square) for stage, square in squares.items()}

    def replay(self, *, unscaled: bool = False) -> Replayed:
        probes = BoundaryProbes(readout := Readout())
        buckets = self._gradients.buckets
        is_own = all(b.group.size == 1 or b in self._own_norms for b in buckets)
        if is_own and not self._marks_before_replay:
            self._marks_before_replay = self.marks()
        tracker = OriginTracker(self._model.model, self.mesh.progress, probes)
        if unscaled:
            weighting = replace(self.weighting, scale=1.0)
        else:
            weighting = self.weighting
        current, losses = self._pass(weighting, tracker)
        self._gradients.begin(reduce=False)
        with self._from_the_start(), tracker.tracking():
            failure = self._run(current)
        readout.fetch()
        with self.mesh.progress.busy():
            examples = [name for part in self.batch.given for name in part.describe_nonfinite()]
        return {
            "error": failure and f"{type(failure.error).__name__}: {failure.error}",
            "mismatches": probes.mismatches(),
            "sent": tracker.sent,
            "losses": [o for loss in losses.tensors.values() if (o := tracker.origin_of(loss))],
            "gradients": [o for bucket in buckets if (o := tracker.origin_of(bucket.summable))],
            "oversized": any(bucket.is_oversized() for bucket in buckets),
            "examples": examples[:_EXAMPLES_NAMED],
        }

    def repeat(self) -> Repeated | None:
        again = Attempt(self._state, self.batch, self.weighting, self._seed[0], self.step, Flag(0))
        again.probes.serialise = True  # so that a race cannot make two repeats differ
        with self._gradients.set_aside(), self._from_the_start() as saved:
            again.run("stage")
            again.readout.fetch()
            if again.failure is not None:
                return None
            return Repeated(again.share(), again.marks(), saved.has_drawn())

    def twice(self) -> tuple[float, float]:
        current, losses = self._pass(self.weighting, Observer())
        self._state.restore()
        self._gradients.begin(reduce=False)
        if self._run(current) is not None:
            return super().twice()
        first, second = (sum(map(float, run.tensors.values())) for run in (self.losses, losses))
        return first, second

    def explain(self, symptom: str, replays: list[Replayed], *, scaled: bool) -> Report | None:
        if scaled:
            return None
        ranks, seen = self.first_sighting()
        if symptom == "gradients" and any(found["oversized"] for found in replays):
            return oversized_report(self.step, ranks, seen.get("stage"))
        if symptom == "losses":
            phase = "forward"
        else:
            phase = "backward"
        errors = [found["error"] for found in replays if found["error"]]
        if errors:
            return make_report(  # an error inside diagnosis must not hide the fault
                f"nonfinite-{phase}",
                f"the {phase} pass made a value that is not finite. The replay that would have "
                f"named its cause failed with {errors[0]}",
                "Run with trace='module' to see the module without a replay.",
                step=self.step,
                ranks=ranks,
                evidence={"replay_error": errors[0]},
                **place_of(seen | {"phase": phase}),
            )
        return vanished_report(self, ranks, symptom, seen)

    def first_sighting(self) -> tuple[list[int], dict[str, Any]]:
        """Where the step's own probes first met a non-finite value, and on which ranks."""
        own = min(self._sightings(), key=lambda seen: seen["order"], default=None)
        found = {rank: seen for rank, seen in enumerate(self.mesh.world.gather(own)) if seen}
        if not found:
            return list(range(self.mesh.size)), {}
        first = min(seen["order"] for seen in found.values())
        ranks = [rank for rank, seen in found.items() if seen["order"] == first]
        return ranks, found[ranks[0]]

    def context(self) -> dict[str, Any]:
        """What a report's page needs in order to draw the step."""
        layout = self._model.layout
        return {
            "stages": layout.stages,
            "workers": layout.worker_count,
            "schedule": layout.schedule.name,
            "microbatches": len(self.batch.microbatches),
            "nonfinite_transfers": self.probes.nonfinite(),
            "nonfinite_losses": self.losses.nonfinite(),
        }

    def share(self) -> Contribution:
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

    def marks(self) -> list[Size]:
        marks = [
            Size(_order(seen := crossing._asdict()), _sent_by(seen, index), max(-low, high))
            for crossing, index, low, high in self.probes.ranges()
            if crossing.microbatch is not None and low > -math.inf
        ]
        for bucket in self._gradients.buckets:
            [norms] = self._own_norms.get(bucket) or [bucket.own_norms().tolist()]
            for weight, norm in zip(bucket.weights, norms, strict=True):
                place = {"stage": weight.stage, "module": weight.name, "phase": "backward"}
                marks.append(Size([2, 0, -weight.stage, -weight.number], place, norm))
        return marks

    def gradient_of(self, learner: Weight) -> tuple[Tensor | None, float]:
        return self._state.gradients[learner.number], self._state.update.factor

    def got_gradient(self, learner: Weight) -> bool:
        return self.status.was_used(learner.number)

    def batch_tensors(self) -> list[Tensor]:
        return flatten([part[:2] for part in self.batch.microbatches[:1]])[0]

    @contextmanager
    def _from_the_start(self) -> Iterator[Saved]:
        """Around another run. Afterwards the model's state is as the first run left it."""
        saved = Saved.take([*self._model.roots(), self.weighting.loss_fn], self.devices)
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

    def _sightings(self) -> list[dict[str, Any]]:
        """Their orders are causal: forward before backward, then along the stages."""
        sightings: list[dict[str, Any]] = []
        if seen := self._module_probes.first_nonfinite():
            sightings.append(seen | {"order": [0, seen["microbatch"], seen["stage"], 0]})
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
        for order, place, size in sorted(self._marks_before_replay, key=lambda mark: mark.order):
            if (name := str(place.get("module", ""))) and not math.isfinite(size):
                module = name.rpartition(".")[0] or name
                for seen in (seen for seen in sent_back if seen["stage"] == place["stage"]):
                    seen.setdefault("module", module)
                sightings.append(place | {"module": module, "order": order})
        return sightings


def _sent_by(seen: dict[str, Any], index: int) -> dict[str, Any]:
    return seen | {"stage": seen["source"], "tensor": index}


def _order(seen: dict[str, Any]) -> list[int]:
    microbatch = seen["microbatch"] or 0
    if seen["phase"] == "backward":
        return [1, microbatch, -seen["source"]]
    return [0, microbatch, seen["source"]]

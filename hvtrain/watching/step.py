"""What one rank knows of a step of the user's own loop."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor, nn

from hvtrain.comm.mesh import Mesh
from hvtrain.devices.base import Device
from hvtrain.devices.choose import device_of
from hvtrain.faults.record import (
    Contribution,
    LastUpdate,
    Record,
    RecordSource,
    Rerun,
    ScaledNorms,
    Size,
    take_seconds,
)
from hvtrain.faults.status import Flag, Row
from hvtrain.trace.readout import Readings, Readout
from hvtrain.trace.weights import confirm_nonfinite
from hvtrain.watching.backwards import Backward, Backwards
from hvtrain.watching.blame import blame_gradient, blame_loss
from hvtrain.watching.copies import Copies
from hvtrain.watching.inventory import WatchedInventory
from hvtrain.watching.own_gradients import OwnGradients
from hvtrain.watching.passes import KeptCall, Passes
from hvtrain.watching.probes import Probe, Stages, gradient_norms, unobserved
from hvtrain.watching.rerunner import Rerunner


class Watched(NamedTuple):
    """The user's model, and the recorders that follow it."""

    mesh: Mesh
    model: nn.Module
    stages: Stages
    inventory: WatchedInventory
    passes: Passes
    backwards: Backwards
    copies: Copies
    rerunner: Rerunner
    own_gradients: OwnGradients


class Scale(NamedTuple):
    value: Tensor | float = 1.0
    dynamic: bool = False
    overflowed: bool = False  # where the scaler has said so


class WatchedStep(RecordSource):
    """Every rank makes one before each update, and one with no `scale` as it leaves the block."""

    def __init__(self, watched: Watched, step: int, scale: Scale | None) -> None:
        self._watched = watched
        self._step = step
        self._closing = scale is None
        self._scale = scale or Scale()
        self._readout = Readout()
        self._norms: list[tuple[Device, Readings]] = []
        self._backwards: list[tuple[Backward, list[Readings], list[Readings]]] = []

    def record(self, last_update: LastUpdate) -> Record:
        """It starts the measurements that `complete` reads."""
        watched = self._watched
        inventory = watched.inventory
        inventory.refresh()
        record = Record(
            watched.mesh,
            self._step,
            source=self,
            readout=self._readout,
            closing=self._closing,
            may_skip_steps=True,
            last_update=last_update,
            devices=watched.stages.devices,
            weights=inventory.checked,
            buffers=inventory.buffers(),
            without_masks=inventory.without_masks,
            learners=inventory.trained,
        )
        if self._closing:
            record.meeting = "the end of watch"
            record.shared_buffers = inventory.shared_buffers()
        else:
            self._add_step(record)
        self._before_unscaling = self._read(watched.backwards.before_unscaling)
        scale = self._scale.value
        self._scales = [scale]
        if isinstance(scale, Tensor):
            self._scales = self._readout.add(device_of(scale), [scale.reshape(())])
        watched.copies.read(self._readout)
        self._own = self._read_own(self._readout)
        return record

    def _add_step(self, record: Record) -> None:
        watched = self._watched
        inventory = watched.inventory
        if watched.mesh.size > 1:
            record.gradients = inventory.gradients()
            # Horovod sends zeros for a frozen weight and updates it anyway, so copies stay equal.
            shared = (item for item in record.weights if item.copies.size > 1)
            record.frozen = [item.name for item in shared if not item.tensor.requires_grad]
        record.reduced = {
            weight.number: gradient
            for weight in inventory.trained
            if (gradient := inventory.gradient_of(weight.updated)) is not None
        }
        record.used = record.reduced.keys()
        if watched.passes.kept:
            first = watched.passes.kept[0]
            record.first_batch = first.given() + first.targets
            record.randomness = first.drawn_from
        for probe in gradient_norms(inventory.updated()):
            self._norms.append((probe.device, probe.read(self._readout)))
        for done in watched.backwards.done:
            self._backwards.append((done, self._read(done.losses), self._read(done.norms)))

    def complete(self, record: Record) -> None:
        watched = self._watched
        backwards = self._backwards
        record.seconds = take_seconds(watched.mesh.progress)
        record.mismatches = [found | {"order": 0} for found in watched.copies.mismatches()[:1]]
        self.scale = float(self._scales[0])
        self.norms: dict[int, float] = defaultdict(float)
        for device, [norm] in self._norms:
            stage = watched.stages.of_device(device) or 0
            self.norms[stage] = math.hypot(self.norms[stage], norm)
        self.loss = sum(_total(losses) for _, losses, _ in backwards) / (self.scale or math.nan)
        self._spoilt = {  # the backward passes that began with a non-finite value, or left one
            "forward": [done for done, losses, _ in backwards if not math.isfinite(_total(losses))],
            "backward": [done for done, _, left in backwards if not math.isfinite(_total(left))],
        }
        overflowed = self._scale.overflowed or not math.isfinite(sum(self.norms.values()))
        facts = {
            Flag.TRANSFER_CHANGED: record.mismatches,
            Flag.NONFINITE_LOSS: self._spoilt["forward"],
            Flag.NONFINITE_GRADIENT: overflowed,
            Flag.SCALE_CAN_FALL: self._scale.dynamic and self.scale > 1,
            Flag.CLOSING: self._closing,
        }
        record.row = Row(self._step, sum(flag for flag, holds in facts.items() if holds))
        if self._closing:
            return
        record.row = record.row._replace(abandoned=watched.passes.abandoned())
        record.contribution = self._contribution_of(self._own)
        if backwards and self._before_unscaling:
            _, _, left = backwards[-1]
            record.scaled_norms = ScaledNorms(
                _norm(left), _norm(self._before_unscaling), self.scale
            )

    def rerun(self, *, follow: str | None = None, unscaled: bool = False) -> Rerun:
        """Only the model's calls are run again, and not the code around them."""
        if follow is not None:
            return self._follow(follow, unscaled)
        watched = self._watched
        if watched.rerunner.sharded:
            return Rerun()
        watched.own_gradients.take()  # those of an earlier rerun
        watched.rerunner.trace(backward=True)
        with unobserved():
            own = self._read_own(readout := Readout())
            readout.fetch()
        is_whole = not (watched.passes.lost or watched.backwards.bypassed or watched.rerunner.error)
        is_whole &= not any(call.unscaled or call.computed for call in watched.passes.kept)
        is_whole &= [name for name, _ in own] == [name for name, _ in self._own]
        if not is_whole:
            return Rerun()
        has_drawn = watched.rerunner.has_drawn
        return Rerun(self._contribution_of(own), self._sizes_of(own), has_drawn=has_drawn)

    def _follow(self, phase: str, unscaled: bool) -> Rerun:
        watched = self._watched
        backward = phase == "backward"
        reached = [call for call in watched.passes.kept if call.reached]
        if unscaled:
            own = watched.rerunner.trace(backward=backward, scale=self.scale)
            others = []
        else:
            own = watched.rerunner.trace(backward=backward)
            others = watched.rerunner.trace_others(backward=backward)
        sighting = None
        behind: set[KeptCall] = set()
        if self._spoilt[phase]:
            first = self._spoilt[phase][0]
            sighting = {"microbatch": first.microbatch, "phase": phase, "order": 0}
            behind = first.passes
        if backward:
            blamed = blame_gradient(own, others)
        else:
            blamed = blame_loss(own, others, behind)
        with unobserved():
            watched.copies.read(readout := Readout())
            readout.fetch()
        spoilt = [found["name"] for found in confirm_nonfinite(watched.inventory.gradients())]
        return blamed._replace(
            mismatches=watched.copies.mismatches(),
            links=watched.copies.links(),
            sighting=sighting,
            gap=self._gap(reached),
            is_chained=backward and any(call.computed for call in reached),
            is_oversized=not spoilt,
            spoilt_gradient=next(reversed(spoilt), None),
            spoilt_here=next((name for name, [norm] in self._own if not math.isfinite(norm)), None),
        )

    def _gap(self, reached: list[KeptCall]) -> str | None:
        watched = self._watched
        unfed = any(not call.gradients for call in reached)
        if watched.passes.lost:
            return "the step's earliest micro-batches were too large to keep"
        if watched.backwards.bypassed or unfed or not watched.backwards.done:
            return "the loss does not depend on the weights through the model's output alone"
        if watched.rerunner.error:
            return f"it failed with {watched.rerunner.error}"
        return None

    def find_race(self) -> dict[str, Any] | None:
        return self._watched.rerunner.find_race()

    def sizes(self) -> list[Size]:
        return self._sizes_of(self._own)

    def batches(self) -> list[Any]:
        with unobserved():
            return [
                (call.arguments(call.inputs()[0]), call.targets)
                for call in self._watched.passes.kept
            ]

    def _contribution_of(self, own: list[tuple[str, Readings]]) -> Contribution:
        """The loss is taken for a mean over the first input's rows."""
        firsts = (next(iter(call.given()), None) for call in self._watched.passes.kept)
        examples = sum(len(t) for t in firsts if t is not None and t.dim()) or 1
        norms = [norm for _, [norm] in own] or self.norms.values()
        return Contribution(
            self.loss * examples, examples, math.hypot(*norms) / (self.scale or 1) * examples
        )

    def _sizes_of(self, own: list[tuple[str, Readings]]) -> list[Size]:
        sizes: dict[str, float] = defaultdict(float)
        for name, [norm] in own:
            sizes[name] = math.hypot(sizes[name], norm)
        stages = {item.name: item.stage for item in self._watched.inventory.trained}
        return [
            Size([order], {"module": name, "stage": stages.get(name), "phase": "backward"}, size)
            for order, (name, size) in enumerate(sizes.items())
        ]

    def _read_own(self, readout: Readout) -> list[tuple[str, Readings]]:
        return [(name, probe.read(readout)) for name, probe in self._watched.own_gradients.take()]

    def _read(self, probes: list[Probe]) -> list[Readings]:
        return [probe.read(self._readout) for probe in probes]


def _norm(readings: list[Readings]) -> float:
    return math.hypot(*(value for [value] in readings))


def _total(readings: list[Readings]) -> float:
    return sum(value for [value] in readings)

"""Fill in the record of each step of the user's own loop."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from hvtrain.comm.group import Group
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


class Scale(NamedTuple):
    value: Tensor | float = 1.0
    dynamic: bool = False
    overflowed: bool = False  # where the scaler has said so


class Recorder(RecordSource):
    """The loop's hooks feed its parts. `replicas` are the ranks whose weights must stay equal."""

    def __init__(self, mesh: Mesh, model: nn.Module, optimizer: Optimizer, replicas: Group) -> None:
        self._mesh = mesh
        self.stages = Stages(model)
        self.passes = Passes(model, self.stages)
        self.inventory = WatchedInventory(model, optimizer, self.stages, mesh, replicas)
        self.copies = Copies(self.stages, mesh.progress)
        self.rerunner = Rerunner(mesh, model, self.stages, self.passes, self.copies)
        self.backwards = Backwards(model, self.passes)
        self.own_gradients = OwnGradients(model)

    def record(self, step: int, scale: Scale | None, last_update: LastUpdate) -> Record:
        """Before each update, and with no `scale` at the end. `complete` reads what this starts."""
        inventory = self.inventory
        inventory.refresh()
        record = Record(
            self._mesh,
            step,
            source=self,
            closing=scale is None,
            may_skip_steps=True,
            last_update=last_update,
            devices=self.stages.devices,
            weights=inventory.checked,
            buffers=inventory.buffers(),
            without_masks=inventory.without_masks,
            learners=inventory.trained,
        )
        readout = record.readout
        self._norms: list[tuple[Device, Readings]] = []
        self._backwards: list[tuple[Backward, list[Readings], list[Readings]]] = []
        if record.closing:
            record.meeting = "the end of watch"
            record.shared_buffers = inventory.shared_buffers()
        else:
            self._add_step(record)
        self._before_unscaling = _read(self.backwards.before_unscaling, readout)
        self._scale = scale or Scale()
        value = self._scale.value
        self._scales = [value]
        if isinstance(value, Tensor):
            self._scales = readout.add(device_of(value), [value.reshape(())])
        self.copies.read(readout)
        self._own = self._read_own(readout)
        return record

    def _add_step(self, record: Record) -> None:
        readout = record.readout
        if self._mesh.size > 1:
            record.gradients = self.inventory.gradients()
            # Horovod sends zeros for a frozen weight and updates it anyway, so copies stay equal.
            shared = (item for item in record.weights if item.copies.size > 1)
            record.frozen = [item.name for item in shared if not item.tensor.requires_grad]
        record.reduced = {
            weight.number: gradient
            for weight in record.learners
            if (gradient := self.inventory.gradient_of(weight.updated)) is not None
        }
        record.used = record.reduced.keys()
        if self.passes.kept:
            first = self.passes.kept[0]
            record.first_batch = first.given() + first.targets
            record.randomness = first.drawn_from
        for probe in gradient_norms(self.inventory.updated()):
            self._norms.append((probe.device, probe.read(readout)))
        for done in self.backwards.done:
            self._backwards.append((done, _read(done.losses, readout), _read(done.norms, readout)))

    def complete(self, record: Record) -> None:
        backwards = self._backwards
        record.seconds = take_seconds(self._mesh.progress)
        record.mismatches = [found | {"order": 0} for found in self.copies.mismatches()[:1]]
        self.scale = float(self._scales[0])
        self.norms: dict[int, float] = defaultdict(float)
        for device, [norm] in self._norms:
            stage = self.stages.of_device(device) or 0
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
            Flag.CLOSING: record.closing,
        }
        record.row = Row(record.step, sum(flag for flag, holds in facts.items() if holds))
        if record.closing:
            return
        record.row = record.row._replace(abandoned=self.passes.abandoned())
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
        if self.rerunner.sharded:
            return Rerun()
        self.own_gradients.take()  # those of an earlier rerun
        self.rerunner.trace(backward=True)
        with unobserved():
            own = self._read_own(readout := Readout())
            readout.fetch()
        is_whole = not (self.passes.lost or self.backwards.bypassed or self.rerunner.error)
        is_whole &= not any(call.unscaled or call.computed for call in self.passes.kept)
        is_whole &= [name for name, _ in own] == [name for name, _ in self._own]
        if not is_whole:
            return Rerun()
        has_drawn = self.rerunner.has_drawn
        return Rerun(self._contribution_of(own), self._sizes_of(own), has_drawn=has_drawn)

    def _follow(self, phase: str, unscaled: bool) -> Rerun:
        backward = phase == "backward"
        reached = [call for call in self.passes.kept if call.reached]
        if unscaled:
            own = self.rerunner.trace(backward=backward, scale=self.scale)
            others = []
        else:
            own = self.rerunner.trace(backward=backward)
            others = self.rerunner.trace_others(backward=backward)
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
            self.copies.read(readout := Readout())
            readout.fetch()
        spoilt = [found["name"] for found in confirm_nonfinite(self.inventory.gradients())]
        return blamed._replace(
            mismatches=self.copies.mismatches(),
            links=self.copies.links(),
            sighting=sighting,
            gap=self._gap(reached),
            is_chained=backward and any(call.computed for call in reached),
            is_oversized=not spoilt,
            spoilt_gradient=next(reversed(spoilt), None),
            spoilt_here=next((name for name, [norm] in self._own if not math.isfinite(norm)), None),
        )

    def _gap(self, reached: list[KeptCall]) -> str | None:
        unfed = any(not call.gradients for call in reached)
        if self.passes.lost:
            return "the step's earliest micro-batches were too large to keep"
        if self.backwards.bypassed or unfed or not self.backwards.done:
            return "the loss does not depend on the weights through the model's output alone"
        if self.rerunner.error:
            return f"it failed with {self.rerunner.error}"
        return None

    def find_race(self) -> dict[str, Any] | None:
        return self.rerunner.find_race()

    def sizes(self) -> list[Size]:
        return self._sizes_of(self._own)

    def batches(self) -> list[Any]:
        with unobserved():
            return [(call.arguments(call.inputs()[0]), call.targets) for call in self.passes.kept]

    def clear(self) -> None:
        self.passes.clear()
        self.backwards.clear()
        self.own_gradients.take()  # those of a rerun

    def _contribution_of(self, own: list[tuple[str, Readings]]) -> Contribution:
        """The loss is taken for a mean over the first input's rows."""
        firsts = (next(iter(call.given()), None) for call in self.passes.kept)
        examples = sum(len(t) for t in firsts if t is not None and t.dim()) or 1
        norms = [norm for _, [norm] in own] or self.norms.values()
        return Contribution(
            self.loss * examples, examples, math.hypot(*norms) / (self.scale or 1) * examples
        )

    def _sizes_of(self, own: list[tuple[str, Readings]]) -> list[Size]:
        sizes: dict[str, float] = defaultdict(float)
        for name, [norm] in own:
            sizes[name] = math.hypot(sizes[name], norm)
        stages = {item.name: item.stage for item in self.inventory.trained}
        return [
            Size([order], {"module": name, "stage": stages.get(name), "phase": "backward"}, size)
            for order, (name, size) in enumerate(sizes.items())
        ]

    def _read_own(self, readout: Readout) -> list[tuple[str, Readings]]:
        return [(name, probe.read(readout)) for name, probe in self.own_gradients.take()]


def settings_of(optimizer: Optimizer, scale: float) -> dict[str, Any]:
    """For `LastUpdate`. A tensor is copied and not read, for it may be on a device."""
    settings: dict[str, Any] = {"the loss scale": scale}
    for number, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            name = f"'{key}' of parameter group {number}"
            if key == "lr":
                name = f"the learning rate of parameter group {number}"
            if isinstance(value, Tensor):
                settings[name] = value.clone()
            elif isinstance(value, int | float | str | tuple):
                settings[name] = value
    return settings


def _read(probes: list[Probe], readout: Readout) -> list[Readings]:
    return [probe.read(readout) for probe in probes]


def _norm(readings: list[Readings]) -> float:
    return math.hypot(*(value for [value] in readings))


def _total(readings: list[Readings]) -> float:
    return sum(value for [value] in readings)

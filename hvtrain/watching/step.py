"""What one rank knows of a step of the user's own loop."""

import math
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn

from hvtrain.comm.mesh import Mesh
from hvtrain.control.exceptions import race_report
from hvtrain.devices.choose import device_of
from hvtrain.faults.origins import oversized_report
from hvtrain.faults.races import vanished_report
from hvtrain.faults.record import (
    Contribution,
    Record,
    Repeated,
    Replayed,
    ScaledNorms,
    Size,
)
from hvtrain.faults.status import Flag, Row
from hvtrain.report import Report
from hvtrain.trace.readout import Readings, Readout
from hvtrain.trace.weights import confirm_nonfinite
from hvtrain.watching import reports
from hvtrain.watching.backwards import Backwards
from hvtrain.watching.blame import blame_gradient, blame_loss
from hvtrain.watching.copies import Copies
from hvtrain.watching.inventory import WatchedInventory
from hvtrain.watching.own_gradients import OwnGradients
from hvtrain.watching.passes import Passes
from hvtrain.watching.probes import Probe, Stages, gradient_norms, unobserved
from hvtrain.watching.replay import Replay
from hvtrain.weights.weight import Weight


class Watched(NamedTuple):
    """The user's model, and the recorders that follow it."""

    mesh: Mesh
    model: nn.Module
    stages: Stages
    inventory: WatchedInventory
    passes: Passes
    backwards: Backwards
    copies: Copies
    replay: Replay
    own_gradients: OwnGradients


class Scale(NamedTuple):
    value: Tensor | float = 1.0
    dynamic: bool = False
    overflowed: bool = False  # where the scaler has said so


class WatchedStep(Record):
    """Every rank makes one before each update, and one with no `scale` as it leaves the block."""

    own_loop = True

    def __init__(self, watched: Watched, step: int, scale: Scale | None) -> None:
        inventory = watched.inventory
        inventory.refresh()
        super().__init__(watched.mesh, step, inventory.checked, inventory.without_masks)
        self._watched = watched
        self.closing = scale is None
        self._scale = scale or Scale()
        self.learners = inventory.trained
        self.devices = watched.stages.devices
        if self.closing:
            self.shared_buffers = inventory.shared_buffers()
        else:
            self.shared_buffers = ()

    def probe(self) -> None:
        watched = self._watched
        scale = self._scale.value
        self.buffers = watched.inventory.buffers()
        if not self.closing and self.mesh.size > 1:
            self.gradients = watched.inventory.gradients()
        norms = []
        if not self.closing:
            norms = gradient_norms(watched.inventory.updated())
        self._norms = [(probe.device, probe.read(self.readout)) for probe in norms]
        self._backwards = []
        if not self.closing:
            for done in watched.backwards.done:
                self._backwards.append((done, self._read(done.losses), self._read(done.norms)))
        self._before_unscaling = self._read(watched.backwards.before_unscaling)
        self._scales = [scale]
        if isinstance(scale, Tensor):
            self._scales = self.readout.add(device_of(scale), [scale.reshape(())])
        watched.copies.read(self.readout)
        self._own = self._read_own(self.readout)

    def row(self) -> Row:
        watched = self._watched
        backwards = self._backwards
        self.scale = float(self._scales[0])
        self.mismatches = [found | {"order": 0} for found in watched.copies.mismatches()[:1]]
        self.norms: dict[int, float] = defaultdict(float)
        for device, [norm] in self._norms:
            stage = watched.stages.of_device(device) or 0
            self.norms[stage] = math.hypot(self.norms[stage], norm)
        self.loss = sum(_total(losses) for _, losses, _ in backwards) / (self.scale or math.nan)
        self._bad_losses = [i for i, losses, _ in backwards if not math.isfinite(_total(losses))]
        self._bad_backwards = [i for i, _, left in backwards if not math.isfinite(_total(left))]
        overflowed = self._scale.overflowed or not math.isfinite(sum(self.norms.values()))
        facts = {
            Flag.TRANSFER_CHANGED: self.mismatches,
            Flag.NONFINITE_LOSS: self._bad_losses,
            Flag.NONFINITE_GRADIENT: overflowed,
            Flag.SCALE_CAN_FALL: self._scale.dynamic and self.scale > 1,
            Flag.CLOSING: self.closing,
        }
        flags = sum(flag for flag, holds in facts.items() if holds)
        if self.closing:
            return Row(self.step, flags)
        return Row(self.step, flags, abandoned=watched.passes.abandoned())

    def replay(self, *, unscaled: bool = False) -> Replayed:
        """With what the step itself showed, and whether the replay repeated all of it."""
        watched = self._watched
        bad_loss = Flag.NONFINITE_LOSS in self.status.flags
        if bad_loss:
            bad = self._bad_losses
        else:
            bad = self._bad_backwards
        reached = [record for record in watched.passes.kept if record.reached]
        own = watched.replay.trace(backward=not bad_loss, scale=self.scale if unscaled else 1)
        others = []
        if not unscaled:
            others = watched.replay.trace_others(backward=not bad_loss)
        found: Replayed = {"losses": [], "gradients": [], "outside": None}
        if bad_loss:
            found |= blame_loss(own, others, bad[0].passes if bad else ())
        else:
            found |= blame_gradient(own, others)
        with unobserved():
            watched.copies.read(readout := Readout())
            readout.fetch()
        spoilt = confirm_nonfinite(watched.inventory.gradients())
        unfed = any(not record.gradients for record in reached)
        gap = None
        if watched.passes.lost:
            gap = "the step's earliest micro-batches were too large to keep"
        elif watched.backwards.bypassed or unfed or not watched.backwards.done:
            gap = "the loss does not depend on the weights through the model's output alone"
        return found | {
            "mismatches": watched.copies.mismatches(),
            "links": watched.copies.links(),
            "error": watched.replay.error,
            "chained": not bad_loss and any(record.computed for record in reached),
            "seen": bool(bad),
            "microbatch": bad[0].microbatch if bad else None,
            "parameter": spoilt[-1]["name"] if spoilt else None,
            "gap": gap,
        }

    def explain(self, symptom: str, replays: list[Replayed], *, scaled: bool) -> Report | None:
        step = self.step
        if symptom == "losses":
            phase = "forward"
        else:
            phase = "backward"
        outside = {rank: own["outside"] for rank, own in enumerate(replays) if own["outside"]}
        if outside and not any(found["gap"] or found["error"] for found in replays):
            # A race may have given the loss finite values that were wrong.
            race = self.find_race()
            return race or reports.loss_function_report(step, list(outside), outside[min(outside)])
        if scaled:
            return None
        ranks = [rank for rank, found in enumerate(replays) if found["seen"]]
        holders = self.status.ranks_with(Flag.NONFINITE_GRADIENT)
        first = replays[(ranks or holders)[0]]
        if phase == "backward" and not any(found["parameter"] for found in replays):
            return oversized_report(step, holders, None)
        for found in replays:
            if gap := found["gap"] or (found["error"] and f"it failed with {found['error']}"):
                return reports.untraced_report(step, ranks or holders, phase, first, gap)
        if not ranks:
            return reports.after_backward_report(step, holders, first["parameter"])
        if any(found["chained"] for found in replays):
            gap = "the gradient also passed through code before a call"
            return reports.untraced_report(step, ranks, phase, first, gap)
        seen = {"microbatch": first["microbatch"], "phase": phase}
        spoilt = next((name for name, [norm] in self._own if not math.isfinite(norm)), None)
        if makers := {r: n for r, n in enumerate(self.mesh.world.gather(spoilt)) if n}:
            ranks = list(makers)  # the reduction has spread it since
            name = makers[min(makers)]
            if phase == "backward":
                seen["module"] = name.rpartition(".")[0] or name
            else:
                seen["module"] = None
        return self.find_race() or vanished_report(self, ranks, symptom, seen)

    def find_race(self) -> Report | None:
        races = enumerate(self.mesh.world.gather(self._watched.replay.find_race()))
        return next((race_report(self.step, rank, race) for rank, race in races if race), None)

    def share(self) -> Contribution:
        return self._share_of(self._own)

    def marks(self) -> list[Size]:
        return self._marks_of(self._own)

    def repeat(self) -> Repeated | None:
        watched = self._watched
        if watched.replay.sharded:
            return None
        watched.own_gradients.take()  # those of an earlier replay
        watched.replay.trace(backward=True)
        with unobserved():
            own = self._read_own(readout := Readout())
            readout.fetch()
        is_whole = not (watched.passes.lost or watched.backwards.bypassed or watched.replay.error)
        is_whole &= not any(record.unscaled or record.computed for record in watched.passes.kept)
        is_whole &= [name for name, _ in own] == [name for name, _ in self._own]
        if not is_whole:
            return None
        return Repeated(self._share_of(own), self._marks_of(own), watched.replay.has_drawn)

    def twice(self) -> tuple[float, float]:
        if again := self.repeat():
            return self.share().gradient, again.share.gradient
        return super().twice()

    def scaled_norms(self) -> ScaledNorms | None:
        if not (self._backwards and self._before_unscaling):
            return None
        _, _, after_backward = self._backwards[-1]
        return ScaledNorms(_norm(after_backward), _norm(self._before_unscaling), self.scale)

    def gradient_of(self, learner: Weight) -> tuple[Tensor | None, float]:
        return self._watched.inventory.gradient_of(learner.updated), 1.0

    def got_gradient(self, learner: Weight) -> bool:
        return self.gradient_of(learner)[0] is not None

    def batch_tensors(self) -> list[Tensor]:
        first = next(iter(self._watched.passes.kept), None)
        if first:
            return first.given() + first.targets
        return []

    def randomness(self) -> bytes:
        return next((record.drawn_from for record in self._watched.passes.kept), b"")

    def _share_of(self, own: list[tuple[str, Readings]]) -> Contribution:
        """The loss is taken for a mean over the first input's rows."""
        firsts = (next(iter(record.given()), None) for record in self._watched.passes.kept)
        examples = sum(len(t) for t in firsts if t is not None and t.dim()) or 1
        norms = [norm for _, [norm] in own] or self.norms.values()
        return Contribution(
            self.loss * examples, examples, math.hypot(*norms) / (self.scale or 1) * examples
        )

    def _marks_of(self, own: list[tuple[str, Readings]]) -> list[Size]:
        sizes: dict[str, float] = defaultdict(float)
        for name, [norm] in own:
            sizes[name] = math.hypot(sizes[name], norm)
        stages = {item.name: item.stage for item in self.learners}
        return [
            Size([order], {"module": name, "stage": stages.get(name), "phase": "backward"}, size)
            for order, (name, size) in enumerate(sizes.items())
        ]

    def _read_own(self, readout: Readout) -> list[tuple[str, Readings]]:
        return [(name, probe.read(readout)) for name, probe in self._watched.own_gradients.take()]

    def _read(self, probes: list[Probe]) -> list[Readings]:
        return [probe.read(self.readout) for probe in probes]


def _norm(readings: list[Readings]) -> float:
    return math.hypot(*(value for [value] in readings))


def _total(readings: list[Readings]) -> float:
    return sum(value for [value] in readings)

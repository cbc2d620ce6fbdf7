"""What one rank knows of a step of the user's own loop."""

import math
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn

from hvtrain.comm.mesh import Mesh
from hvtrain.devices.choose import device_of
from hvtrain.faults.evidence import Evidence, Findings
from hvtrain.faults.origins import oversized_report
from hvtrain.faults.races import race_report, vanished_report
from hvtrain.faults.report import Report
from hvtrain.faults.status import Flag, Row
from hvtrain.trace.readout import Readings, Readout
from hvtrain.trace.weights import confirm_nonfinite
from hvtrain.watching import reports
from hvtrain.watching.backwards import Backwards
from hvtrain.watching.blame import blame_gradient, blame_loss
from hvtrain.watching.copies import Copies
from hvtrain.watching.passes import Passes
from hvtrain.watching.probes import Probe, Stages, gradient_norms, unobserved
from hvtrain.watching.replay import Replay
from hvtrain.watching.weights import Weights


class Watched(NamedTuple):
    """The user's model, and the recorders that follow it."""

    mesh: Mesh
    model: nn.Module
    stages: Stages
    weights: Weights
    passes: Passes
    backwards: Backwards
    copies: Copies
    replay: Replay


class Scale(NamedTuple):
    value: Tensor | float = 1.0
    dynamic: bool = False
    overflowed: bool = False  # where the scaler has said so


class WatchedStep(Evidence):
    """Every rank makes one before each update, and one with no `scale` as it leaves the block."""

    own_loop = True

    def __init__(self, watched: Watched, step: int, scale: Scale | None) -> None:
        weights = watched.weights
        super().__init__(watched.mesh, step, weights.parameters(), weights.without_masks)
        self._watched, self.closing, self._scale = watched, scale is None, scale or Scale()

    def probe(self) -> None:
        watched, scale = self._watched, self._scale.value
        self.buffers = watched.weights.buffers()
        if not self.closing and self.mesh.size > 1:
            self.gradients = watched.weights.gradients()
        norms = [] if self.closing else gradient_norms(watched.weights.updated())
        self._norms = [(probe.device, probe.read(self.readout)) for probe in norms]
        self._backwards = [
            (done, self._read(done.losses), self._read(done.norms))
            for done in (() if self.closing else watched.backwards.done)
        ]
        self._scales = [scale]
        if isinstance(scale, Tensor):
            self._scales = self.readout.add(device_of(scale), [scale.reshape(())])
        watched.copies.read(self.readout)

    def row(self) -> Row:
        watched, backwards = self._watched, self._backwards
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
        return Row(self.step, flags, abandoned=0 if self.closing else watched.passes.abandoned())

    def replay(self, *, unscaled: bool = False) -> Findings:
        """With what the step itself showed, and whether the replay repeated all of it."""
        watched, bad_loss = self._watched, Flag.NONFINITE_LOSS in self.status.flags
        bad = self._bad_losses if bad_loss else self._bad_backwards
        reached = [record for record in watched.passes.kept if record.reached]
        own = watched.replay.trace(backward=not bad_loss, scale=self.scale if unscaled else 1)
        others = [] if unscaled else watched.replay.trace_others(backward=not bad_loss)
        findings: Findings = {"losses": [], "gradients": [], "outside": None}
        if bad_loss:
            findings |= blame_loss(own, others, bad[0].passes if bad else ())
        else:
            findings |= blame_gradient(own, others)
        with unobserved():
            watched.copies.read(readout := Readout())
            readout.fetch()
        spoilt = confirm_nonfinite(watched.weights.gradients())
        unfed = any(not record.gradients for record in reached)
        gap = None
        if watched.passes.lost:
            gap = "the step's earliest micro-batches were too large to keep"
        elif watched.backwards.bypassed or unfed or not watched.backwards.done:
            gap = "the loss does not depend on the weights through the model's output alone"
        return findings | {
            "mismatches": watched.copies.mismatches(),
            "links": watched.copies.links(),
            "error": watched.replay.error,
            "chained": not bad_loss and any(record.computed for record in reached),
            "seen": bool(bad),
            "microbatch": bad[0].microbatch if bad else None,
            "parameter": spoilt[-1]["name"] if spoilt else None,
            "gap": gap,
        }

    def explain(self, symptom: str, findings: list[Findings], *, scaled: bool) -> Report | None:
        step, phase = self.step, "forward" if symptom == "losses" else "backward"
        outside = {rank: own["outside"] for rank, own in enumerate(findings) if own["outside"]}
        if outside and not any(found["gap"] or found["error"] for found in findings):
            # A race may have given the loss finite values that were wrong.
            race = self.find_race()
            return race or reports.loss_function_report(step, list(outside), outside[min(outside)])
        if scaled:
            return None
        ranks = [rank for rank, found in enumerate(findings) if found["seen"]]
        holders = self.status.ranks_with(Flag.NONFINITE_GRADIENT)
        first = findings[(ranks or holders)[0]]
        if phase == "backward" and not any(found["parameter"] for found in findings):
            return oversized_report(step, holders, None)
        for found in findings:
            if gap := found["gap"] or (found["error"] and f"it failed with {found['error']}"):
                return reports.untraced_report(step, ranks or holders, phase, first, gap)
        if not ranks:
            return reports.after_backward_report(step, holders, first["parameter"])
        if any(found["chained"] for found in findings):
            gap = "the gradient also passed through code before a call"
            return reports.untraced_report(step, ranks, phase, first, gap)
        seen = {"microbatch": first["microbatch"], "phase": phase}
        return self.find_race() or vanished_report(step, ranks, symptom, seen, own_loop=True)

    def find_race(self) -> Report | None:
        races = enumerate(self.mesh.world.gather(self._watched.replay.find_race()))
        return next((race_report(self.step, rank, race) for rank, race in races if race), None)

    def _read(self, probes: list[Probe]) -> list[Readings]:
        return [probe.read(self.readout) for probe in probes]


def _total(readings: list[Readings]) -> float:
    return sum(value for [value] in readings)

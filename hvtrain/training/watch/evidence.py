"""A watched step's one read from each device, and its one small allgather."""

import math
import struct
from collections import defaultdict
from functools import reduce
from operator import or_
from typing import NamedTuple

from torch import Tensor, nn

from hvtrain.comm.exchange import gather_bytes
from hvtrain.comm.job import Job
from hvtrain.trace.readout import Readings, Readout
from hvtrain.trace.weight_checks import PRIME, WeightCheck
from hvtrain.training.verdict import Flag
from hvtrain.training.watch.backwards import Backwards
from hvtrain.training.watch.copies import Copies
from hvtrain.training.watch.passes import Passes
from hvtrain.training.watch.probes import Probe, Stages, gradient_norms, home, unobserved
from hvtrain.training.watch.weights import Weights


class Watched(NamedTuple):
    """The user's model, and the recorders that follow it."""

    job: Job
    model: nn.Module
    stages: Stages
    weights: Weights
    passes: Passes
    backwards: Backwards
    copies: Copies


class Scale(NamedTuple):
    value: Tensor | float = 1.0
    dynamic: bool = False
    overflowed: bool = False  # where the scaler has said so


class Row(NamedTuple):
    step: int
    leaving: bool
    flags: int
    abandoned: int
    drift: int
    dynamic: bool
    scale: float


_ROW = struct.Struct("<q?3q?d")


class Evidence:
    """Every rank makes one before each update, and one with no `scale` as it leaves the block."""

    def __init__(self, watched: Watched, step: int, scale: Scale | None) -> None:
        self.step, self._watched = step, watched
        leaving, scale = scale is None, scale or Scale()
        with unobserved():
            self._read(scale.value, leaving)
        symptoms = {
            Flag.TRANSFER_CHANGED: self.mismatches,
            Flag.NONFINITE_LOSS: self.bad_losses,
            Flag.NONFINITE_GRADIENT: scale.overflowed
            or not math.isfinite(sum(self.norms.values())),
            Flag.SUSPECT_WEIGHT: self.suspect_weights,
            Flag.SUSPECT_BUFFER: self.buffers.suspects(),
        }
        flags = sum(flag for flag, present in symptoms.items() if present)
        job, abandoned = watched.job, 0 if leaving else watched.passes.abandoned()
        drift = self.weights.drift(job.rank)
        row = Row(step, leaving, flags, abandoned, drift, scale.dynamic, self.scale)
        with job._progress.collective("the end of watch" if leaving else "the verdict"):
            gathered = gather_bytes(job._engine, _ROW.pack(*row))
        self.rows = [Row(*_ROW.unpack(data)) for data in gathered]
        self.flags = Flag(reduce(or_, (row.flags for row in self.rows)))
        self.drifted = sum(row.drift for row in self.rows) % PRIME != 0
        self.scale_can_fall = any(row.dynamic and row.scale > 1 for row in self.rows)

    def ranks_with(self, flag: Flag) -> list[int]:
        return [rank for rank, row in enumerate(self.rows) if row.flags & flag]

    def _read(self, scale: Tensor | float, leaving: bool) -> None:
        watched, readout = self._watched, Readout()
        weights = watched.weights
        self.weights = WeightCheck(weights.parameters(), readout, thorough=leaving)
        self.buffers = WeightCheck(weights.buffers(), readout, thorough=False)
        compared = [] if leaving or watched.job.size == 1 else weights.gradients()
        gradients = WeightCheck(compared, readout, thorough=False)
        norms = [] if leaving else gradient_norms(weights.updated())
        norm_readings = _read_all(norms, readout)
        backwards = [
            (done.microbatch, _read_all(done.losses, readout), _read_all(done.norms, readout))
            for done in (() if leaving else watched.backwards.done)
        ]
        scales = Readings([scale])
        if isinstance(scale, Tensor):
            scales = readout.add(home(scale), [scale.reshape(())])
        watched.copies.read(readout)
        readout.fetch()
        self.scale: float = scales.values[0]
        self.suspect_weights = weights.without_masks(self.weights.suspects())
        self.mismatches = watched.copies.mismatches()
        self.gradient_checksums = gradients.checksums()
        self.norms: dict[int, float] = defaultdict(float)
        for probe, norm in zip(norms, norm_readings, strict=True):
            stage = watched.stages.of_device(probe.device) or 0
            self.norms[stage] = math.hypot(self.norms[stage], norm.values[0])
        self.loss = sum(_total(losses) for _, losses, _ in backwards) / (self.scale or math.nan)
        self.bad_losses = [i for i, losses, _ in backwards if not math.isfinite(_total(losses))]
        self.bad_backwards = [i for i, _, left in backwards if not math.isfinite(_total(left))]


def _read_all(probes: list[Probe], readout: Readout) -> list[Readings]:
    return [probe.read(readout) for probe in probes]


def _total(readings: list[Readings]) -> float:
    return sum(reading.values[0] for reading in readings)

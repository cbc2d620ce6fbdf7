"""A rank that the others wait for. Only a rank's own work is timed, so a bubble never counts."""

import time
from collections import defaultdict
from typing import Any

import numpy as np

from hvtrain.comm.grid import Grid
from hvtrain.faults.check import Finding, Numbers
from hvtrain.faults.record import Record
from hvtrain.report import Report, make_report

WINDOW = 25  # steps; a straggler must show in two of these in a row
_LEAST_SHARE = 0.2  # of a window's time
_LEAST_SECONDS = 0.25  # in a window
_BESIDE_A_TWIN = 1.5  # times as slow
_BESIDE_ANOTHER_STAGE = 4.0
_SLOW_DEVICE = (
    "Look for a throttled or shared device (`nvidia-smi -q -d PERFORMANCE`), and for longer "
    "examples on this rank."
)
_UNEVEN_STAGES = " If this stage is simply heavier, use balance='time', or move the split."
PHASES = {  # what the runtime calls each, and its remedy
    "loading": (("loading", "input"), "Look at this rank's loader: its disk, workers and cores."),
    "between steps": (
        ("between steps", "on_step", "after backward"),
        "Look at what this rank alone does between steps, such as loading or logging.",
    ),
    "forward": (("forward",), _SLOW_DEVICE),
    "backward": (("backward",), _SLOW_DEVICE),
    "optimizer": (("optimizer", "update"), _SLOW_DEVICE),
}
_NUMBERS = {name: n for n, (names, _) in enumerate(PHASES.values()) for name in names}


class Straggler(Finding):
    kinds = ("straggler",)
    fields = "f" * (1 + len(PHASES))

    def __init__(self) -> None:
        self._window: list[list[Numbers]] = []
        self._by_stage: dict[str, float] = defaultdict(float)
        self._latest = time.perf_counter()
        self._suspect: tuple[int, int] | None = None

    def summarise(self, record: Record) -> Numbers:
        spent = [0.0] * len(PHASES)
        before = self._latest
        self._latest = time.perf_counter()
        for (phase, stage), seconds in record.seconds.items():
            if phase in _NUMBERS:
                spent[_NUMBERS[phase]] += seconds
                self._by_stage[f"{_NUMBERS[phase]} {stage}"] += seconds
        return self._latest - before, *spent

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        if len(summaries) == 1 or len({bool(row.microbatches) for row in record.status.rows}) > 1:
            return None  # a replica has run out of data
        self._window.append(summaries)
        if len(self._window) < WINDOW:
            return None
        times: Any = np.array(self._window)  # by step, rank and phase
        self._window = []
        by_stage = self._by_stage
        self._by_stage = defaultdict(float)
        found = _slowest(times[..., 1:], times[..., 0].min(1).sum(), record.mesh)
        before = self._suspect
        self._suspect = found and found[:2]
        if found is None or found[:2] != before:
            return None
        rank, number, share, own, usual = found
        phase = list(PHASES)[number]
        is_alone = record.mesh.replicas == 1
        return make_report(
            "straggler",
            f"the other ranks wait for this one in phase '{phase}', which costs {share:.0%} of the "
            f"time. It takes {1000 * own:.0f} ms a step here, and {1000 * usual:.0f} ms elsewhere.",
            PHASES[phase][1] + _UNEVEN_STAGES * (is_alone and PHASES[phase][1] is _SLOW_DEVICE),
            step=record.step,
            ranks=[rank],
            stage=_slow_stage(record.mesh.world.gather(by_stage), rank, number),
            phase=phase,
            evidence={"share_lost": share, "seconds": own, "usual_seconds": usual},
        )


def _slowest(times: Any, total: float, grid: Grid) -> tuple[int, int, float, float, float] | None:
    """Its rank and phase, the share of time lost, and its seconds a step beside the usual."""
    steps = len(times)
    sums = times.sum(0)
    ratios = np.full(len(PHASES), _BESIDE_A_TWIN)
    # Ranks that hold the same stages are compared with each other, if any do.
    peers = [grid.select(stage=stage) for stage in range(grid.stages)]
    if grid.replicas == 1:
        peers = [grid.select()]
        ratios[2:] = _BESIDE_ANOTHER_STAGE
    usual = np.empty_like(sums)
    for ranks in map(list, peers):
        usual[ranks] = np.quantile(sums[ranks], 0.5, axis=0, method="lower")
    lost = sums - usual
    lasting = lost - (times.max(0) - usual / steps)  # one hiccup is no straggler
    is_slow = (sums > ratios * usual) & (lasting > max(_LEAST_SECONDS, _LEAST_SHARE * total) / 2)
    is_slow &= lost > max(_LEAST_SECONDS, _LEAST_SHARE * total)
    if not is_slow.any():
        return None
    rank, phase = map(int, np.unravel_index(np.argmax(lost * is_slow), lost.shape))
    share = min(1.0, float(lost[rank, phase] / total))
    return rank, phase, share, float(sums[rank, phase] / steps), float(usual[rank, phase] / steps)


def _slow_stage(by_rank: list[dict[str, float]], rank: int, phase: int) -> int | None:
    def excess(key: str) -> float:
        twins = [own[key] for other, own in enumerate(by_rank) if other != rank and key in own]
        return by_rank[rank][key] - min(twins, default=0.0)

    keys = (key for key in by_rank[rank] if key.startswith(f"{phase} "))
    stage = max(keys, key=excess).split()[1]
    if stage.isdigit():
        return int(stage)
    return None


CHECK = Straggler

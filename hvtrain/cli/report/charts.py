"""The geometry of small charts over steps. The template turns it into SVG."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median
from typing import Any

from hvtrain.cli.report.reading import Fault

WIDTH = 340
HEIGHT = 110
LEFT = 58
RIGHT = 330
TOP = 10
BOTTOM = 90
_MOST_STAGES = 256  # that are charted, each over all the steps
_STRETCH_FROM = 100  # times the typical size, past which one outlier would flatten all the rest

Ranges = dict[int, tuple[float, float]]  # by step; a single value is a range of no width


@dataclass(frozen=True)
class Chart:
    title: str
    outline: str  # an SVG path, broken wherever a value is not finite
    nonfinite: list[tuple[float, int]]  # x and step, like the next three
    events: list[tuple[float, int]]
    overflows: list[tuple[float, int]]
    steps: list[tuple[float, int]]
    levels: list[tuple[float, str]]  # y and label


@dataclass(frozen=True)
class Charts:
    run: list[Chart]
    stages: dict[int, list[Chart | None]]
    ranks: dict[int, list[Chart | None]]
    last_step: int


def chart_history(fault: Fault, event_steps: Iterable[int | None]) -> Charts | None:
    records = [record for steps in fault.by_rank("history") for record in steps]
    if not records:
        return None
    steps = [int(record["step"]) for record in records]
    first = min(steps)
    last = max(steps)
    events = sorted({s for s in event_steps if s is not None and first <= s <= last})

    scales = {int(record["step"]): float(record.get("loss_scale") or 1) for record in records}
    overflows = [step for step, scale in scales.items() if scales.get(step + 1, scale) == scale / 2]

    def draw(title: str, values: Iterable[tuple[int, Any]]) -> Chart | None:
        ranges = {step: _range(v) for step, v in values if v is not None and first <= step <= last}
        if not ranges:
            return None
        return _chart(title, ranges, (first, last), events, overflows)

    def chart(title: str, key: str, entries: Sequence[Mapping[str, Any]]) -> Chart | None:
        return draw(title, zip(steps, (entry.get(key) for entry in entries), strict=True))

    by_stage = [record.get("stages", {}) for record in records]
    stages = {}
    for stage in sorted({int(stage) for own in by_stage for stage in own})[:_MOST_STAGES]:
        entries = [own.get(str(stage), {}) for own in by_stage]
        stages[stage] = [
            chart("Activations sent on", "forward", entries),
            chart("Gradients sent back, with loss scale", "backward", entries),
            chart("Norm of the weights' gradients", "norm", entries),
        ]
    squares: dict[int, float] = defaultdict(float)  # each rank of the replica has its own weights
    for step, record in zip(steps, records, strict=True):
        if record.get("weights") is not None:
            squares[step] += float(record["weights"]) ** 2
    run = [chart("Loss", "loss", records)]
    if set(scales.values()) != {1}:
        run.append(chart("Loss scale", "loss_scale", records))
    run += [
        chart("Learning rate", "rate", records),
        draw("Norm of the weights", ((step, square**0.5) for step, square in squares.items())),
    ]
    ranks = {
        int(rank): [
            draw("Own work, in ms", ((step, 1000 * seconds) for step, seconds, _ in load[1:])),
            draw("Memory in use, in MiB", ((step, used / 2**20) for step, _, used in load)),
        ]
        for rank, load in (fault.evidence.get("load") or {}).items()
    }
    return Charts([own for own in run if own], stages, ranks, last)


def _range(value: Any) -> tuple[float, float]:
    if not isinstance(value, list):
        return float(value), float(value)
    low, high = value
    return float(low), float(high)


def _chart(
    title: str, ranges: Ranges, span: tuple[int, int], events: list[int], overflows: list[int]
) -> Chart:
    def x(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * _fraction(step, *span), 1)

    def is_finite(step: int) -> bool:
        return all(map(math.isfinite, ranges[step]))

    values = [value for step in ranges if is_finite(step) for value in ranges[step]]
    stretch = _stretch(values)
    low = min(values, default=0.0)
    high = max(values, default=0.0)
    if high - low < 1e-5 * max(abs(low), abs(high)):  # only rounding, which is not worth a slope
        high = low
    scale = stretch or float

    def y(value: float) -> float:
        height = _fraction(scale(value), scale(low), scale(high))
        return round(BOTTOM - (BOTTOM - TOP) * height, 1)

    outlines = []
    for finite, group in groupby(sorted(ranges), is_finite):
        if finite:
            run = list(group)
            edge = [(s, ranges[s][1]) for s in run] + [(s, ranges[s][0]) for s in reversed(run)]
            outlines.append("M" + "L".join(f"{x(s):g} {y(value):g}" for s, value in edge) + "Z")
    levels = [low, high] if values else []
    if low < 0 < high and TOP + 12 < y(0) < BOTTOM - 12:
        levels.append(0.0)
    spoilt = [step for step in sorted(ranges) if not is_finite(step)]
    if stretch:
        title += " (log-like axis)"
    return Chart(
        title=title,
        outline="".join(outlines),
        nonfinite=[(x(step), step) for step in spoilt if step not in overflows],
        events=[(x(step), step) for step in events],
        overflows=[(x(step), step) for step in spoilt if step in overflows],
        steps=[(x(step), step) for step in sorted(set(span))],
        levels=[(y(value), label) for value, label in _labels(sorted(set(levels)))],
    )


def _stretch(values: list[float]) -> Callable[[float], float] | None:
    sizes = [abs(value) for value in values if value]
    if not sizes or max(sizes) < _STRETCH_FROM * (typical := median(sizes)):
        return None
    # Like a logarithm for large values, but it takes zero and negative ones too.
    return lambda value: math.copysign(math.log(abs(value) + typical) - math.log(typical), value)


def _fraction(value: float, low: float, high: float) -> float:
    # Halved, because the difference of two huge values could overflow.
    if high / 2 > low / 2:
        return (value / 2 - low / 2) / (high / 2 - low / 2)
    return 0.5


def _label(value: float, digits: int) -> str:
    if 100 <= abs(value) < 1e6 and abs(value) >= 10 ** (digits - 1):
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def _labels(values: list[float]) -> list[tuple[float, str]]:
    """With as many digits as it takes to tell them apart."""
    for digits in range(3, 8):
        labels = [_label(value, digits) for value in values]
        if len(set(labels)) == len(labels):
            break
    return list(zip(values, labels, strict=True))

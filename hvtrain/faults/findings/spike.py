"""A loss or a gradient far outside its recent range, on the rank that made it.

The step is run again. A spike that recurs is due to the data or the model; any other to the device.
"""

import math
from collections import defaultdict, deque
from statistics import median
from typing import Any, NamedTuple

from hvtrain.faults.check import Finding, Numbers
from hvtrain.faults.evidence import Evidence, Mark, Share
from hvtrain.faults.races import unrepeatable_report
from hvtrain.faults.report import Report, make_report, place_of

WINDOW, WARM_UP = 100, 20  # steps
FACTOR = 8  # times the window's largest gradient, or its range of losses
_DIFFERENT = 1.5  # a ratio between two runs that no order of summing explains


class _Range:
    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._at_first = math.inf  # a model that has converged may return to this, now and then

    def add(self, value: float) -> None:
        self._recent.append(value)
        if len(self._recent) == WARM_UP and self._at_first == math.inf:
            self._at_first = median(self._recent)

    def limit(self, *, is_loss: bool) -> float:
        if self._at_first == math.inf:
            return math.inf
        high = max(self._recent)
        margin = max(FACTOR * (high - min(self._recent)), 2 * abs(high))
        limit = high + margin if is_loss else FACTOR * high
        return max(limit, self._at_first + abs(self._at_first)) or math.inf


class _Outlier(NamedTuple):
    rank: int
    what: str  # "loss" or "gradient"
    value: float
    limit: float


class Spike(Finding):
    kinds, fields = ("spike", "unrepeatable-result"), "ddd"

    def __init__(self) -> None:
        self._ranges: dict[Any, _Range] = defaultdict(_Range)  # by loss_id, column and kind
        self._fullest = 0.0
        self._first: tuple[int, _Outlier, list[Mark]] | None = None  # of a step that ran twice

    def summarise(self, evidence: Evidence) -> Numbers:
        return Share() if evidence.closing else evidence.share()

    def doubts(self, evidence: Evidence, summaries: list[Numbers]) -> bool:
        is_second = self._first is not None and self._first[0] == evidence.step
        if is_second or (outlier := self._outlier(evidence, summaries)) is None:
            return False
        self._first = evidence.step, outlier, evidence.marks()
        return True

    def diagnose(self, evidence: Evidence, summaries: list[Numbers]) -> Report | None:
        again: tuple[Any, list[Mark]] | None = None
        if evidence.own_loop and self.doubts(evidence, summaries):
            replays = evidence.mesh.world.gather((again := evidence.repeat()) and again[0])
            again = (replays, again[1]) if again and all(replays) else None
        elif self._first is not None and self._first[0] == evidence.step:
            again = summaries, evidence.marks()
        first, self._first = self._first, None
        report = None
        if first is not None and first[0] == evidence.step:
            report = self._explain(evidence, *first[1:], again)
        for _, key, value in self._values(evidence, summaries):
            self._ranges[key].add(value)
        return report

    def _explain(
        self, evidence: Evidence, outlier: _Outlier, marks: list[Mark], again: Any
    ) -> Report:
        rank, what, value, limit = outlier
        seen = f"the {what} was {value:.3g}, where over {limit:.3g} is far outside its recent range"
        values = self._values(evidence, again[0] if again else [])
        second = next((found for r, key, found in values if (r, key[2]) == (rank, what)), value)
        figures = {"measure": what, "value": value, "limit": limit, "repeated": again and second}
        mesh, largest = evidence.mesh, max(marks, key=_size_of_gradient, default=None)
        if second < limit and _differ(value, second):
            sizes = {str(mark.place): mark.size for mark in again[1]}
            changed = [m for m in marks if _differ(m.size, sizes.get(str(m.place), m.size))]
            own = min(changed, key=lambda mark: mark.order, default=None)
            found = [(m[0], r, m[1]) for r, m in enumerate(mesh.world.gather(own)) if m]
            _, rank, place = min(found, key=lambda f: f[:2], default=(0, rank, {}))
            outcome = (
                "The update holds it." if evidence.own_loop else "The sound result was applied."
            )
            text = f"{seen}. Computed again, it was {second:.3g}. {outcome}"
            return unrepeatable_report(evidence, [rank], text, place, figures)
        place = mesh.world.gather(largest and largest.place)[rank] or {}
        holder = f" The largest part is that of '{place['module']}'." if place.get("module") else ""
        cause = " It recurs, so the data or the model is the cause." * bool(again)
        return make_report(
            "spike",
            f"on replica {rank // mesh.columns}, {seen}.{holder}{cause}",
            "Look at the batch, which is saved beside the report if there is an output_dir. If it "
            "is sound, lower the learning rate or clip the gradient.",
            step=evidence.step,
            ranks=[rank],
            evidence=figures | {"replica": rank // mesh.columns},
            **place_of(place),
        )

    def _outlier(self, evidence: Evidence, summaries: list[Numbers]) -> _Outlier | None:
        """The gradient that is furthest out, or else the loss."""
        limits: dict[Any, float] = {}
        found = []
        for rank, key, value in self._values(evidence, summaries):
            if key not in limits:
                limits[key] = self._ranges[key].limit(is_loss=key[2] == "loss")
            if value > limits[key]:
                found.append(_Outlier(rank, key[2], value, limits[key]))
        return max(found, key=lambda o: (o.what != "loss", abs(o.value / o.limit)), default=None)

    def _values(self, evidence: Evidence, summaries: list[Numbers]) -> list[tuple[int, Any, float]]:
        """Each is comparable between batches of any size: the noise of a sum grows by the root."""
        columns, loss_id = evidence.mesh.columns, evidence.status.loss_id
        values: list[tuple[int, Any, float]] = []
        for first in range(0, len(summaries), columns):
            losses, counts, norms = zip(*summaries[first : first + columns], strict=True)
            if (count := sum(counts)) <= 0:
                continue
            self._fullest = max(self._fullest, count)
            for column, norm in enumerate(norms):
                value = norm / math.sqrt(count * self._fullest)
                values.append((first + column, (loss_id, column, "gradient"), value))
            if 2 * count >= self._fullest:
                last = first + counts.index(max(counts))
                values.append((last, (loss_id, None, "loss"), sum(losses) / count))
        return values


def _size_of_gradient(mark: Mark) -> float:
    return mark.size if mark.place.get("module") else -1.0


def _differ(first: float, second: float) -> bool:
    return abs(first - second) > (_DIFFERENT - 1) * min(abs(first), abs(second))


CHECK = Spike

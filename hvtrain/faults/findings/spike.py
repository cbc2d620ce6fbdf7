"""A loss or a gradient far outside its recent range, on the rank that made it.

The step is run again. A spike that recurs is due to the data or the model. If it has gone, a third
run tells a model that is random from a device that has erred.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from hvtrain.faults.check import Finding, Numbers
from hvtrain.faults.races import is_random, unrepeatable_report
from hvtrain.faults.record import Record, Size
from hvtrain.report import Report, make_report, place_of

WINDOW = 100  # steps
WARM_UP = 20  # steps
FACTOR = 8  # times the window's largest gradient, or its range of losses
_RECURRING = 4  # times as much again, since healthy gradients have a long tail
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
        if is_loss:
            limit = high + margin
        else:
            limit = FACTOR * high
        return max(limit, self._at_first + abs(self._at_first)) or math.inf


class _Outlier(NamedTuple):
    rank: int
    what: str  # "loss" or "gradient"
    value: float
    limit: float
    is_extreme: bool = True  # so that it is worth a report even if it recurs

    def describe(self) -> str:
        return (
            f"the {self.what} was {self.value:.3g}, where over {self.limit:.3g} is far outside its "
            "recent range"
        )

    def figures(self, repeated: float | None) -> dict[str, Any]:
        return {
            "measure": self.what,
            "value": self.value,
            "limit": self.limit,
            "repeated": repeated,
        }


class Spike(Finding):
    kinds = ("spike", "unrepeatable-result")
    fields = "ddd"

    def __init__(self) -> None:
        self._ranges: dict[Any, _Range] = defaultdict(_Range)  # by loss_id, stage and kind
        self._fullest = 0.0
        self._examined: int | None = None  # the step, until its report has been handed over
        self._report: Report | None = None

    def summarise(self, record: Record) -> Numbers:
        return record.contribution

    def doubts(self, record: Record, summaries: list[Numbers]) -> bool:
        if self._examined == record.step:
            return False
        outlier = self._outlier(record, summaries)
        if outlier is None:
            return False
        self._examined = record.step
        self._report = self._examine(record, outlier)
        return self._report is not None and self._report["kind"] == "unrepeatable-result"

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        self.doubts(record, summaries)  # in case the loop has not asked
        report = None
        if self._examined == record.step:
            report = self._report
        self._examined = self._report = None
        if report is not None and report["kind"] == "unrepeatable-result":
            if self._outlier(record, summaries) is None:
                report["message"] += " The sound result was applied."
            else:
                report["message"] += " The update holds the spike."
        for _, key, value in self._values(record, summaries):
            self._ranges[key].add(value)
        return report

    def _examine(self, record: Record, outlier: _Outlier) -> Report | None:
        sizes = record.source.sizes()
        again = record.source.rerun()
        contributions = record.mesh.world.gather(again.contribution)
        if not all(contributions):
            return _spike_report(record, outlier, sizes, None, "")
        second = outlier.value
        for rank, key, value in self._values(record, contributions):
            if (rank, key[2]) == (outlier.rank, outlier.what):
                second = value
        if not (second < outlier.limit and _differ(outlier.value, second)):
            cause = " It recurs, so the data or the model is the cause."
        elif is_random(record, again):
            cause = " The model draws random numbers of its own, and with others it does not recur."
        else:
            return _device_report(record, outlier, sizes, again.sizes, second)
        return _spike_report(record, outlier, sizes, second, cause)

    def _outlier(self, record: Record, summaries: list[Numbers]) -> _Outlier | None:
        """The gradient that is furthest out, or else the loss."""
        limits: dict[Any, float] = {}
        found = []
        for rank, key, value in self._values(record, summaries):
            if key not in limits:
                limits[key] = self._ranges[key].limit(is_loss=key[2] == "loss")
            if value > limits[key]:
                found.append(_Outlier(rank, key[2], value, limits[key]))
        if not found:
            return None
        is_extreme = any(o.what == "loss" or o.value > _RECURRING * o.limit for o in found)
        furthest = max(found, key=lambda o: (o.what != "loss", abs(o.value / o.limit)))
        return furthest._replace(is_extreme=is_extreme)

    def _values(self, record: Record, summaries: list[Numbers]) -> list[tuple[int, Any, float]]:
        """Each is comparable between batches of any size: the noise of a sum grows by the root."""
        mesh = record.mesh
        loss_id = record.status.loss_id
        values: list[tuple[int, Any, float]] = []
        for replica in range(mesh.replicas):
            ranks = mesh.select(replica=replica)
            losses, counts, norms = zip(*(summaries[rank] for rank in ranks), strict=True)
            if (count := sum(counts)) <= 0:
                continue
            self._fullest = max(self._fullest, count)
            for rank, norm in zip(ranks, norms, strict=True):
                value = norm / math.sqrt(count * self._fullest)
                values.append((rank, (loss_id, mesh.place_of(rank).stage, "gradient"), value))
            if 2 * count >= self._fullest:
                last = ranks[counts.index(max(counts))]
                values.append((last, (loss_id, None, "loss"), sum(losses) / count))
        return values


def _spike_report(
    record: Record, outlier: _Outlier, sizes: list[Size], second: float | None, cause: str
) -> Report | None:
    if not outlier.is_extreme:
        return None
    largest = max(sizes, key=_size_of_gradient, default=None)
    place = record.mesh.world.gather(largest and largest.place)[outlier.rank] or {}
    replica = record.mesh.place_of(outlier.rank).replica
    message = f"on replica {replica}, {outlier.describe()}."
    if place.get("module"):
        message += f" The largest part is that of '{place['module']}'."
    return make_report(
        "spike",
        message + cause,
        "Look at the batch, which is saved beside the report if there is an output_dir. If it "
        "is sound, lower the learning rate or clip the gradient.",
        step=record.step,
        ranks=[outlier.rank],
        evidence=outlier.figures(second) | {"replica": replica},
        **place_of(place),
    )


def _device_report(
    record: Record, outlier: _Outlier, sizes: list[Size], repeated: Sequence[Size], second: float
) -> Report:
    """It names the earliest value, on any rank, in which the two runs differ."""
    again = {str(size.place): size.value for size in repeated}
    changed = [
        size for size in sizes if _differ(size.value, again.get(str(size.place), size.value))
    ]
    own = min(changed, key=lambda size: size.order, default=None)
    found = {rank: Size(*m) for rank, m in enumerate(record.mesh.world.gather(own)) if m}
    rank = outlier.rank
    place: dict[str, Any] = {}
    if found:
        rank = min(found, key=lambda rank: found[rank].order)
        place = found[rank].place
    text = f"{outlier.describe()}. Computed again, it was {second:.3g}."
    return unrepeatable_report(record, [rank], text, place, outlier.figures(second))


def _size_of_gradient(size: Size) -> float:
    if size.place.get("module"):
        return size.value
    return -1.0


def _differ(first: float, second: float) -> bool:
    return abs(first - second) > (_DIFFERENT - 1) * min(abs(first), abs(second))


CHECK = Spike

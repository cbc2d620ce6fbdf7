"""A loss or a gradient that is NaN or infinite. A rerun finds the operation that made it so."""

from collections import Counter

from hvtrain.faults.check import Check, Numbers
from hvtrain.faults.origins import origin_report, trace_back
from hvtrain.faults.record import Record, Rerun
from hvtrain.faults.status import Flag
from hvtrain.faults.untraced import blame_loss_function, explain_untraced
from hvtrain.report import Report

_OVERFLOWS_BEFORE_RERUN = 3


class NonfiniteValues(Check):
    order = 50

    def __init__(self) -> None:
        self._overflows: Counter[int] = Counter()  # in a row, for each loss_id

    def doubts_overflow(self, loss_id: int = 0) -> bool:
        """Whether one more overflow will be run again at scale 1."""
        return (self._overflows[loss_id] + 1) % _OVERFLOWS_BEFORE_RERUN == 0

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        """None too for an overflow that a lower loss scale may cure."""
        status = record.status
        if record.closing:
            return None
        if not status.flags & (Flag.NONFINITE_LOSS | Flag.NONFINITE_GRADIENT):
            self._overflows[status.loss_id] = 0
            return None
        # Overflows are how a loss scale finds its level, so only several in a row are looked into.
        scaled = status.spoilt_phase == "backward" and Flag.SCALE_CAN_FALL in status.flags
        if scaled and not self.doubts_overflow(status.loss_id):
            self._overflows[status.loss_id] += 1
            return None
        self._overflows[status.loss_id] = 0
        return _find_cause(record, scaled=scaled)


def _find_cause(record: Record, *, scaled: bool) -> Report | None:
    # Every rank runs the step again under an `OriginTracker`, and all learn what each has found.
    own = record.source.rerun(follow=record.status.spoilt_phase, unscaled=scaled)
    reruns = [Rerun(*found) for found in record.mesh.world.gather(own)]
    if birth := trace_back(reruns, record.mesh):
        origin, ranks = birth
        if origin["cause"] == "input":
            origin["examples"] = reruns[ranks[0]].examples
        return origin_report(record, ranks, origin, scaled=scaled)
    if report := blame_loss_function(record, reruns):
        return report
    if scaled:  # without the loss scale nothing was found, so it was an overflow after all
        return None
    return explain_untraced(record, reruns)


CHECK = NonfiniteValues

"""A loss or a gradient that is NaN or infinite. A replay finds the operation that made it so."""

from collections import Counter

from hvtrain.faults.check import Check, Numbers
from hvtrain.faults.origins import origin_report, trace_back
from hvtrain.faults.record import Record
from hvtrain.faults.status import Flag
from hvtrain.report import Report

_OVERFLOWS_BEFORE_REPLAY = 3


class NonfiniteValues(Check):
    order = 50

    def __init__(self) -> None:
        self._overflows: Counter[int] = Counter()  # in a row, for each loss_id

    def doubts_overflow(self, loss_id: int = 0) -> bool:
        """Whether one more overflow will be replayed at scale 1."""
        return (self._overflows[loss_id] + 1) % _OVERFLOWS_BEFORE_REPLAY == 0

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        """None too for an overflow that a lower loss scale may cure."""
        flags = record.status.flags
        loss_id = record.status.loss_id
        if Flag.NONFINITE_LOSS in flags:
            symptom = "losses"
        else:
            symptom = "gradients"
        scaled = symptom == "gradients" and Flag.SCALE_CAN_FALL in flags
        is_finite = not flags & (Flag.NONFINITE_LOSS | Flag.NONFINITE_GRADIENT)
        if record.closing:
            return None
        if not is_finite and scaled and not self.doubts_overflow(loss_id):
            self._overflows[loss_id] += 1
            return None
        self._overflows[loss_id] = 0
        if is_finite:
            return None
        replays = record.mesh.world.gather(record.replay(unscaled=scaled))
        if birth := trace_back(replays, symptom, record.mesh):
            origin, ranks = birth
            if origin["cause"] == "input":
                origin["examples"] = replays[ranks[0]].get("examples", [])
            return origin_report(record.step, ranks, origin, symptom, scaled=scaled)
        return record.explain(symptom, replays, scaled=scaled)


CHECK = NonfiniteValues

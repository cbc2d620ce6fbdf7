"""Buffers, such as running statistics, that this step's forward pass has made NaN or infinite."""

from collections.abc import Sequence

from hvtrain.faults.check import Numbers
from hvtrain.faults.checks.nonfinite_weights import NonfiniteWeights
from hvtrain.faults.record import Record
from hvtrain.faults.status import Flag
from hvtrain.report import Report
from hvtrain.weights.weight import Weight


class NonfiniteBuffers(NonfiniteWeights):
    order = 60

    def tensors(self, record: Record) -> Sequence[Weight]:
        return record.buffers

    def changed_in(self, record: Record) -> int:
        return record.step - record.closing

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        if record.undoes_overflow and Flag.NONFINITE_GRADIENT in record.status.flags:
            return None
        return super().diagnose(record, summaries)


CHECK = NonfiniteBuffers

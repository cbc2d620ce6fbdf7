"""Buffers, such as running statistics, that this step's forward pass has made NaN or infinite."""

from collections.abc import Sequence

from hvtrain.faults.check import Numbers
from hvtrain.faults.checks.nonfinite_weights import NonfiniteWeights
from hvtrain.faults.evidence import Evidence
from hvtrain.faults.status import Flag
from hvtrain.report import Report
from hvtrain.trace.weights import Checked


class NonfiniteBuffers(NonfiniteWeights):
    order = 60

    def tensors(self, evidence: Evidence) -> Sequence[Checked]:
        return evidence.buffers

    def changed_in(self, evidence: Evidence) -> int:
        return evidence.step - evidence.closing

    def diagnose(self, evidence: Evidence, summaries: list[Numbers]) -> Report | None:
        is_undone = Flag.NONFINITE_GRADIENT in evidence.status.flags and not evidence.own_loop
        if is_undone:
            return None
        return super().diagnose(evidence, summaries)


CHECK = NonfiniteBuffers

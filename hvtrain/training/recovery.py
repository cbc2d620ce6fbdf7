"""Which faults a run survives, and how often. All ranks call each method together."""

from typing import Any

from hvtrain.faults.judge import failure_report
from hvtrain.faults.log import FaultLog
from hvtrain.faults.record import Record
from hvtrain.faults.status import Flag
from hvtrain.report import Report

_SKIPPABLE = ("bad-input", "nonfinite-forward", "nonfinite-backward", "out-of-memory")


class Recovery:
    """`max_skips` is zero unless on_fault="skip". `layout` decides what size fits."""

    def __init__(self, log: FaultLog, max_skips: int, layout: list[Any]) -> None:
        self._log = log
        self._max_skips = max_skips
        self._layout = layout
        self.shrink = 1  # how many times less is in flight, since running out of memory
        self._fitted = 1
        self._shortage: Report | None = None  # of the step's first try
        self._dropped = 0

    def shrinks(self, record: Record) -> bool:
        """Whether the try ran out of memory, and is to be tried with less in flight."""
        status = record.status
        is_short = status.flags & (Flag.OUT_OF_MEMORY | Flag.ERROR) == Flag.OUT_OF_MEMORY
        if is_short and self.shrink < max(row.max_shrink for row in status.rows):
            self._shortage = self._shortage or failure_report(record)
            self.shrink *= 2
            return True
        shortage = self._shortage
        self._shortage = None
        if status.failed:
            self.shrink = self._fitted
        elif status.has_data:
            self._fitted = self.shrink
            if shortage is not None:
                self._note_retry(shortage, max(row.microbatches for row in status.rows))
        return False

    def skip_or_raise(self, record: Record) -> None:
        """For a try in which some rank raised an exception."""
        report = failure_report(record)
        if Flag.ERROR in record.status.flags:
            self._log.file_fault(report, record)
        else:
            report["message"] += " The smallest micro-batches that are tried did not fit."
            self.drop_or_raise(report, record)

    def drop_or_raise(self, report: Report, record: Record) -> None:
        """For a fault of the batch, which `on_fault="skip"` may leave out."""
        limit = 0
        # A buffer is put back with the rest of the step, unlike a weight that an update spoilt.
        if report["kind"] in _SKIPPABLE or _spoils_a_buffer(report):
            limit = self._max_skips
        if self._dropped < limit:
            self._dropped += 1
            report["fatal"] = False
            report["advice"] = f"The batch was dropped ({self._dropped} of at most {limit})."
        elif limit:
            report["message"] += f" {limit} batches have been dropped already, which is the limit."
            report["advice"] = "Fix the cause, or raise max_skips."
        self._log.file_fault(report, record)

    def state_dict(self) -> dict[str, Any]:
        return {"dropped": self._dropped, "shrink": [self.shrink, self._layout]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # The cut decides dropout's masks, so an exact resume needs it. Another layout starts anew.
        shrink, layout = saved.get("shrink", (1, None))
        if layout != self._layout:
            shrink = 1
        self.shrink = self._fitted = shrink
        self._dropped = saved["dropped"]

    def _note_retry(self, report: Report, pieces: int) -> None:
        report["fatal"] = False
        report["evidence"]["shrink"] = self.shrink
        report["message"] += (
            f" All ranks tried again with 1/{self.shrink} as much in flight, which fit."
        )
        if "leak" not in report["evidence"]:
            report["advice"] = (
                f"Nothing: later steps keep this size. A run that cuts an update into {pieces} "
                "micro-batches from the start is spared the failed try."
            )
        self._log.file(report, [])


def _spoils_a_buffer(report: Report) -> bool:
    return report["kind"] == "nonfinite-update" and report["evidence"].get("role") == "buffer"

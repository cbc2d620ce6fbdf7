"""From each rank's record to one verdict, for the Trainer, evaluation and `watch` alike.

All checks share one read from each device and one allgather. Every rank calls each method.
"""

import struct
from functools import reduce
from operator import or_
from typing import TypeVar

from hvtrain.control.exceptions import shared_report
from hvtrain.faults.check import Check, Numbers, all_checks, wanted_findings
from hvtrain.faults.log import FaultLog
from hvtrain.faults.record import Record
from hvtrain.faults.status import ROW, Flag, Row, StepStatus
from hvtrain.report import Report

_CheckT = TypeVar("_CheckT", bound=Check)


class Judge:
    """`parameters` is how many the whole model has, where the status must say which were used.

    `in_lockstep` vouches that no rank is in another collective instead, which may be quicker.
    """

    def __init__(
        self, log: FaultLog, *, findings: bool, parameters: int = 0, in_lockstep: bool = False
    ) -> None:
        self._log = log
        self._checks = all_checks()
        self._findings = []
        if findings:
            self._findings = wanted_findings(log.on_finding)
        self._all = [*self._checks, *self._findings]
        self._fields = struct.Struct("<" + "".join(check.fields for check in self._all))
        self._bitmap_bytes = -(-parameters // 8)
        self._in_lockstep = in_lockstep
        self._summaries: dict[Check, list[Numbers]] = {}  # from each rank, as last agreed

    def agree(self, record: Record) -> StepStatus:
        """Read each device once, and tell every rank what was found."""
        for check in self._all:
            check.probe(record)
        record.readout.fetch()
        record.source.complete(record)
        record.memory = max((device.memory_in_use() for device in record.devices), default=0)
        record.ruled_out = self._log.ruled_out

        # Each rank sends its row, then every check's numbers, then a bit for each parameter.
        own = ROW.pack(*record.row)
        own += self._fields.pack(*(n for check in self._all for n in check.summarise(record)))
        if self._bitmap_bytes:
            own += sum(1 << number for number in record.used).to_bytes(self._bitmap_bytes)
        gathered = record.mesh.world.gather_bytes(own, record.meeting, agreed=self._in_lockstep)

        numbers = [self._fields.unpack_from(data, ROW.size) for data in gathered]
        start = 0
        for check in self._all:
            end = start + len(check.fields)
            self._summaries[check] = [of_rank[start:end] for of_rank in numbers]
            start = end
        rows = [Row(*ROW.unpack_from(data)) for data in gathered]
        bitmaps = (int.from_bytes(data[ROW.size + self._fields.size :]) for data in gathered)
        record.status = StepStatus(rows, reduce(or_, bitmaps))
        return record.status

    def conclude(self, record: Record) -> None:
        """For agreed work that cannot be undone: raise its fault, or else note its findings."""
        if report := self.diagnose(record):
            self._log.file_fault(report, record)
        elif not record.status.flags & Flag.SYMPTOMS:
            self.note_findings(record)

    def diagnose(self, record: Record) -> Report | None:
        """The first fault in what was last agreed. All ranks get the same."""
        if record.status.failed:
            return failure_report(record)
        for check in self._checks:
            if report := check.diagnose(record, self._summaries[check]):
                return report
        return None

    def doubts(self, record: Record) -> bool:
        """Whether a step without symptoms had better be tried anew."""
        if any(check.has_evidence(record, self._summaries[check]) for check in self._checks):
            return False
        return any(finding.doubts(record, self._summaries[finding]) for finding in self._findings)

    def note_findings(self, record: Record) -> None:
        """For a record in which `diagnose` found nothing, and no gradient overflowed."""
        due = [finding for finding in self._findings if finding.at_rest == record.closing]
        # Each sees the step before any is filed, since filing may raise.
        reports = [finding.diagnose(record, self._summaries[finding]) for finding in due]
        for report in filter(None, reports):
            self._log.note(report | {"fatal": False}, record.source.batches)

    def find(self, kind: type[_CheckT]) -> _CheckT:
        return next(check for check in self._checks if type(check) is kind)

    def close(self) -> None:
        for finding in self._findings:
            finding.close()


def failure_report(record: Record) -> Report:
    """For a record whose status says that some rank raised an exception."""
    report = shared_report(record.mesh.world, record.step, record.failure, record.ruled_out)
    assert report is not None
    return report

"""How a check is written, and how a step's checks share its one readout and its one allgather."""

import struct
from abc import ABC, abstractmethod
from functools import reduce
from itertools import islice
from operator import or_
from typing import Any, ClassVar, TypeVar

from hvtrain.discovery import collect
from hvtrain.faults.evidence import Evidence
from hvtrain.faults.report import Report
from hvtrain.faults.status import ROW, Row, StepStatus

Numbers = tuple[Any, ...]


class Check(ABC):
    """An instance lasts a whole run, and its methods are called in this order in every step."""

    order: ClassVar[int] = 100  # causes are diagnosed before their effects
    fields: ClassVar[str] = ""  # a `struct` letter for each number that `summarise` returns

    def probe(self, evidence: Evidence) -> None:  # noqa: B027
        """Start measurements on the devices, and add them to `evidence.readout`. Never wait."""

    def summarise(self, evidence: Evidence) -> Numbers:
        """What every rank is to learn from this one. The readout has been fetched."""
        return ()

    @abstractmethod
    def diagnose(self, evidence: Evidence, summaries: list[Numbers]) -> Report | None:
        """Branch only on what all ranks know: the summaries, the status, and what is gathered."""


_CheckT = TypeVar("_CheckT", bound=Check)


class Checks:
    """`parameters` is how many the whole model has, where the status must say which were used."""

    def __init__(self, parameters: int = 0) -> None:
        kinds = sorted(collect("hvtrain.faults.checks", "CHECK"), key=lambda kind: kind.order)
        self._checks: list[Check] = [kind() for kind in kinds]
        self._fields = struct.Struct("<" + "".join(check.fields for check in self._checks))
        self._bitmap_bytes = -(-parameters // 8)
        self._summaries: list[Numbers] = []

    def find(self, kind: type[_CheckT]) -> _CheckT:
        return next(check for check in self._checks if type(check) is kind)

    def agree(self, evidence: Evidence) -> StepStatus:
        """Read each device once, and tell every rank what was found."""
        for check in self._checks:
            check.probe(evidence)
        evidence.readout.fetch()
        row = ROW.pack(*evidence.row())
        row += self._fields.pack(*(n for check in self._checks for n in check.summarise(evidence)))
        used = sum(1 << number for number in evidence.used).to_bytes(self._bitmap_bytes)
        call = "the last check of the weights" if evidence.closing else "the step's status"
        rows = evidence.mesh.world.gather_bytes(row + used, call, agreed=not evidence.own_loop)
        self._summaries = [self._fields.unpack_from(data, ROW.size) for data in rows]
        used_anywhere = reduce(or_, (int.from_bytes(data[len(row) :]) for data in rows))
        evidence.status = StepStatus([Row(*ROW.unpack_from(data)) for data in rows], used_anywhere)
        return evidence.status

    def diagnose(self, evidence: Evidence) -> Report | None:
        """The first fault that a check finds in what was last agreed. All ranks get the same."""
        unread = [iter(numbers) for numbers in self._summaries]
        for check in self._checks:
            summaries = [tuple(islice(numbers, len(check.fields))) for numbers in unread]
            if report := check.diagnose(evidence, summaries):
                return report
        return None

"""How a check is written, and how a step's checks share its one readout and its one allgather."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import or_
from typing import Any, ClassVar, TypeVar

from hvtrain.discovery import collect
from hvtrain.errors import InputError, require_choice
from hvtrain.faults.record import Record
from hvtrain.faults.status import ROW, Row, StepStatus
from hvtrain.report import Report

Numbers = tuple[Any, ...]
_FINDINGS = "hvtrain.faults.findings"


class Check(ABC):
    """An instance lasts a whole run, and its methods are called in this order in every step."""

    order: ClassVar[int] = 100  # causes are diagnosed before their effects
    fields: ClassVar[str] = ""  # a `struct` letter for each number that `summarise` returns

    def probe(self, record: Record) -> None:  # noqa: B027
        """Start measurements on the devices, and add them to `record.readout`. Never wait."""

    def summarise(self, record: Record) -> Numbers:
        """What every rank is to learn from this one. The readout has been fetched."""
        return ()

    @abstractmethod
    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        """Branch only on what all ranks know: the summaries, the status, and what is gathered."""


class Finding(Check):
    """A check whose report does not stop training. It diagnoses only steps that are applied."""

    kinds: ClassVar[tuple[str, ...]]
    at_rest: ClassVar[bool] = False  # whether it looks at saves and evaluations, and at no step

    def doubts(self, record: Record, summaries: list[Numbers]) -> bool:
        """Whether the Trainer is to run the step again before `diagnose`."""
        return False

    def close(self) -> None:
        """Take away any hooks."""


def check_on_finding(on_finding: Any) -> dict[str, str]:
    if on_finding is None:
        return {}
    if not isinstance(on_finding, Mapping):
        raise InputError("on_finding must be a dict, such as {'straggler': 'ignore'}.")
    kinds = [kind for own in collect(_FINDINGS, "CHECK") for kind in own.kinds]
    for kind, action in on_finding.items():
        require_choice("on_finding's key", kind, kinds)
        require_choice(f"on_finding[{kind!r}]", action, ("ignore", "warn", "raise"))
    return dict(on_finding)


_CheckT = TypeVar("_CheckT", bound=Check)


class Checks:
    """`parameters` is how many the whole model has, where the status must say which were used.

    Without `on_finding`, no finding is looked for.
    """

    def __init__(self, parameters: int = 0, on_finding: Mapping[str, str] | None = None) -> None:
        kinds = sorted(collect("hvtrain.faults.checks", "CHECK"), key=lambda kind: kind.order)
        if on_finding is not None:
            ignored = {kind for kind, action in on_finding.items() if action == "ignore"}
            kinds += [own for own in collect(_FINDINGS, "CHECK") if set(own.kinds) - ignored]
        self._checks: list[Check] = [kind() for kind in kinds]
        self._fields = struct.Struct("<" + "".join(check.fields for check in self._checks))
        self._bitmap_bytes = -(-parameters // 8)
        self._summaries: list[Numbers] = []

    def find(self, kind: type[_CheckT]) -> _CheckT:
        return next(check for check in self._checks if type(check) is kind)

    def agree(self, record: Record) -> StepStatus:
        """Read each device once, and tell every rank what was found."""
        for check in self._checks:
            check.probe(record)
        record.readout.fetch()
        record.take_stock()
        row = ROW.pack(*record.row())
        row += self._fields.pack(*(n for check in self._checks for n in check.summarise(record)))
        used = sum(1 << number for number in record.used).to_bytes(self._bitmap_bytes)
        if record.own_loop:
            last = "the end of watch"
        else:
            last = "the last check of the weights"
        if record.closing:
            call = last
        else:
            call = "the step's status"
        rows = record.mesh.world.gather_bytes(row + used, call, agreed=not record.own_loop)
        self._summaries = [self._fields.unpack_from(data, ROW.size) for data in rows]
        used_anywhere = reduce(or_, (int.from_bytes(data[len(row) :]) for data in rows))
        record.status = StepStatus([Row(*ROW.unpack_from(data)) for data in rows], used_anywhere)
        return record.status

    def diagnose(self, record: Record) -> Report | None:
        """The first fault that a check finds in what was last agreed. All ranks get the same."""
        faults = (c.diagnose(record, own) for c, own in self._each() if not isinstance(c, Finding))
        return next(filter(None, faults), None)

    def doubt(self, record: Record) -> bool:
        return any(c.doubts(record, own) for c, own in self._each() if isinstance(c, Finding))

    def findings(self, record: Record) -> list[Report]:
        """For evidence in which `diagnose` found nothing, and no gradient overflowed."""
        return [
            report | {"fatal": False}
            for check, summaries in self._each()
            if isinstance(check, Finding) and check.at_rest == record.closing
            if (report := check.diagnose(record, summaries))
        ]

    def close(self) -> None:
        for check in self._checks:
            if isinstance(check, Finding):
                check.close()

    def _each(self) -> Iterator[tuple[Check, list[Numbers]]]:
        end = 0
        for check in self._checks:
            start = end
            end = end + len(check.fields)
            yield check, [numbers[start:end] for numbers in self._summaries]

"""How a check is written, and which there are."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from hvtrain.discovery import collect
from hvtrain.errors import InputError, require_choice
from hvtrain.faults.record import Record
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

    def has_evidence(self, record: Record, summaries: list[Numbers]) -> bool:
        """Whether it must diagnose this very try, so that the step may not be tried anew."""
        return False

    @abstractmethod
    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        """Branch only on what all ranks know: the summaries, the status, and what is gathered."""


class Finding(Check):
    """A check whose report does not stop training. It diagnoses only steps that are applied."""

    kinds: ClassVar[tuple[str, ...]]
    at_rest: ClassVar[bool] = False  # whether it looks at saves and evaluations, and at no step

    def doubts(self, record: Record, summaries: list[Numbers]) -> bool:
        """Whether the step should be tried anew. A loop that can do so asks before `diagnose`."""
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


def all_checks() -> list[Check]:
    kinds = collect("hvtrain.faults.checks", "CHECK")
    return [kind() for kind in sorted(kinds, key=lambda kind: kind.order)]


def wanted_findings(on_finding: Mapping[str, str]) -> list[Finding]:
    ignored = {kind for kind, action in on_finding.items() if action == "ignore"}
    return [finding() for finding in collect(_FINDINGS, "CHECK") if set(finding.kinds) - ignored]

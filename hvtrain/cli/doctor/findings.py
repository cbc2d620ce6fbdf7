"""What a check concludes, and how the ranks' conclusions are shown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from hvtrain.report import name_ranks

FINDINGS_VERSION = 1
FINDINGS_MARK = '"findings": ['


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "skipped", "warning", "error"]
    message: str
    remedy: str | None  # None only when all is well


def well(check: str, message: str) -> Finding:
    return Finding(check, "ok", message, None)


def headline(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def merge(by_rank: Mapping[int, Iterable[Sequence[Any]]]) -> dict[str, Any]:
    """A finding that several ranks share is given once."""
    ranks_of: dict[Finding, list[int]] = {}
    for rank, findings in by_rank.items():
        for finding in findings:
            ranks_of.setdefault(Finding(*finding), []).append(rank)
    checks = list(dict.fromkeys(finding.check for finding in ranks_of))
    ordered = sorted(ranks_of, key=lambda finding: checks.index(finding.check))
    return {
        "version": FINDINGS_VERSION,
        "ok": all(finding.status != "error" for finding in ordered),
        "findings": [finding._asdict() | {"ranks": ranks_of[finding]} for finding in ordered],
    }


def describe(result: Mapping[str, Any], size: int) -> Iterator[str]:
    for finding in result["findings"]:
        whose = ""
        if len(finding["ranks"]) < size:
            whose = f" ({name_ranks(finding['ranks'])})"
        yield f"{finding['status']:<8} {finding['check']}{whose}: {finding['message']}"
        if finding["remedy"]:
            yield f"{'':<8}   What to do: {finding['remedy']}"

"""A stage whose tensor ranks made different bits, as they do if one card computes wrongly.

They should all send the same tensors and get the same losses. Those have fingerprints already.
"""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from hvtrain.faults.check import Check, Numbers
from hvtrain.faults.record import Fingerprint, Record
from hvtrain.report import Report, make_report, place_of
from hvtrain.trace.fingerprint import as_hex

log = logging.getLogger("hvtrain")

_NOISE = 1e-2  # of the loss, from kernels that are not deterministic, even in bfloat16
_ONE_CARD = (
    "The step was not applied. Run the same command again to resume from the last checkpoint. If "
    "the same rank is named again, take its card out of service."
)
_UNKNOWN = (
    "The step was not applied. Look for a hook or a loss that depends on the rank, or that reads a "
    "divided weight. If there is none, suspect these ranks' cards, and run `hvtrain doctor`."
)
_NOT_DETERMINISTIC = (
    "This model's kernels do not repeat their results bit for bit, so the tensor ranks are no "
    "longer compared. torch.use_deterministic_algorithms(True) would allow it."
)


class _Difference(NamedTuple):
    """The fingerprints of one tensor, from each of a stage's tensor ranks."""

    order: list[int]
    place: dict[str, Any]
    by_rank: dict[int, int]


class UnequalTensorRanks(Check):
    order = 45  # before a value that is not finite, which a wrong bit may have made
    fields = "Q"

    def __init__(self) -> None:
        self._is_on = True
        self._has_agreed = False
        self._exempt: set[Any] = set()  # tensors of which each rank has its own

    def summarise(self, record: Record) -> Numbers:
        compared = self._compared(record.fingerprints)
        return (sum(own.value * (2 * n + 1) for n, own in enumerate(compared)) % 2**64,)

    def has_evidence(self, record: Record, summaries: list[Numbers]) -> bool:
        mesh = record.mesh
        if mesh.tensor_ranks == 1 or record.status.failed:
            return False
        return any(len({summaries[rank] for rank in own}) > 1 for own in mesh.tensor_groups())

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        if not self.has_evidence(record, summaries):
            self._has_agreed |= any(digest for [digest] in summaries)
            return None
        first = self._gather(record, record.fingerprints)
        second = self._gather(record, record.source.rerun().fingerprints)
        # A wrong value spreads to every rank, so only the earliest tells where it arose.
        differing = {key: found for key, found in first.items() if _differs(found)}
        if not differing:  # the ranks have sent different numbers of tensors
            return None
        key = min(differing, key=lambda key: differing[key].order)
        found = first[key]
        again = second.get(key, found._replace(by_rank={})).by_rank
        changed = [rank for rank, value in found.by_rank.items() if again.get(rank) != value]
        recurring = [own for own in second.values() if _differs(own)]
        if again and not recurring:
            text = "A second run gave all the same bits, so the first was computed wrongly here."
            return _report(record, found, changed, text, _ONE_CARD)
        if self._is_harmless(record, first, second):
            return None
        text = "It differed in a second run too."
        return _report(record, found, _minority(found.by_rank), text, _UNKNOWN)

    def _is_harmless(
        self, record: Record, first: dict[Any, _Difference], second: dict[Any, _Difference]
    ) -> bool:
        """For differences that recur. If so, they are not looked for again."""
        mesh = record.mesh
        recurring = {key: found for key, found in second.items() if _differs(found)}
        if not recurring or recurring.keys() - first.keys():
            return False
        key = min(recurring, key=lambda key: recurring[key].order)
        if set(recurring[key].by_rank.items()).isdisjoint(first[key].by_rank.items()):
            losses = mesh.world.gather(record.contribution.loss)
            by_stage = ([losses[rank] for rank in ranks] for ranks in mesh.tensor_groups())
            if not all(math.isclose(min(own), max(own), rel_tol=_NOISE) for own in by_stage):
                return False
            self._is_on = False
            if mesh.rank == 0:
                log.warning(_NOT_DETERMINISTIC)
            return True
        # The attention weights of a rank's own heads may cross a cut, and never be used.
        places = [found.place for found in recurring.values()]
        is_carried = all(p["phase"] == "forward" and p["tensor"] is not None for p in places)
        if is_carried and not self._has_agreed:
            self._exempt.update(map(_kind, places))
            return True
        return False

    def _compared(self, fingerprints: Sequence[Fingerprint]) -> list[Fingerprint]:
        if not self._is_on:
            return []
        return [own for own in fingerprints if _kind(own.place) not in self._exempt]

    def _gather(self, record: Record, own: Sequence[Fingerprint]) -> dict[Any, _Difference]:
        """By replica and tensor."""
        mesh = record.mesh
        found: dict[Any, _Difference] = {}
        for rank, of_rank in enumerate(mesh.world.gather(self._compared(own))):
            for order, place, value in of_rank:
                key = mesh.place_of(rank).replica, str(place)
                found.setdefault(key, _Difference(order, place, {})).by_rank[rank] = value
        return found


def _kind(place: dict[str, Any]) -> Any:
    return place["stage"], place["phase"], place["tensor"]


def _differs(found: _Difference) -> bool:
    return len(set(found.by_rank.values())) > 1


def _minority(by_rank: dict[int, int]) -> list[int]:
    """All of them, if there is no majority."""
    (usual, most), (_, next_most) = Counter(by_rank.values()).most_common(2)
    return [rank for rank, value in by_rank.items() if most == next_most or value != usual]


def _report(record: Record, found: _Difference, ranks: list[int], text: str, advice: str) -> Report:
    what = "the stage's output"
    if found.place["tensor"] is None:
        what = "the loss"
    elif found.place["phase"] == "backward":
        what = "the gradient of the stage's input"
    return make_report(
        "tensor-ranks-differ",
        f"{what} differs between the tensor ranks. {text}",
        advice,
        step=record.step,
        ranks=ranks,
        evidence={"fingerprints": {rank: as_hex(value) for rank, value in found.by_rank.items()}},
        **place_of(found.place),
    )


CHECK = UnequalTensorRanks

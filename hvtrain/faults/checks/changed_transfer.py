"""A tensor that arrived with other bits than it left with: a broken link, or a race."""

from typing import Any

from hvtrain.faults.check import Check, Numbers
from hvtrain.faults.races import find_race, race_advice
from hvtrain.faults.record import Record, Rerun
from hvtrain.faults.status import Flag
from hvtrain.report import Report
from hvtrain.trace.transfer_report import transfer_report

_RECURS = " It changed again with every transfer waited for, so this is not a race."
_VANISHES = " It arrived intact with every transfer waited for: a race, or a passing fault."


class ChangedTransfer(Check):
    order = 40

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        if Flag.TRANSFER_CHANGED not in record.status.flags:
            return None
        world = record.mesh.world
        found = [(r, one) for r, own in enumerate(world.gather(record.mismatches)) for one in own]
        rank, first = min(found, key=lambda pair: pair[1]["order"])
        own = record.source.rerun(follow=record.status.spoilt_phase)
        again = Rerun(*world.gather(own)[rank])
        recurs: bool | None = _link(first) in map(_link, again.mismatches)
        if not recurs and again.links is not None and _link(first) not in again.links:
            recurs = None  # the rerun did not repeat this transfer
        del first["order"]
        if recurs is False and (race := find_race(record)):
            return race
        report = transfer_report(
            record.step, rank, first, first.pop("sender", None), record.ruled_out
        )
        report["evidence"]["recurs_when_serialised"] = recurs
        if recurs:
            report["message"] += _RECURS
        elif recurs is not None:
            report["kind"] = "stream-race"
            report["message"] += _VANISHES
            report["advice"] = race_advice(record)
        return report


def _link(mismatch: dict[str, Any]) -> list[Any]:
    return mismatch.get("devices") or [mismatch["source"], mismatch["target"]]


CHECK = ChangedTransfer

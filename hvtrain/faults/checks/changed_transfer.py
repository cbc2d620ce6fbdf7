"""A tensor that arrived with other bits than it left with: a broken link, or a race."""

from typing import Any

from hvtrain.faults.check import Check, Numbers
from hvtrain.faults.races import race_advice
from hvtrain.faults.record import Record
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
        again = world.gather(record.replay())[rank]
        recurs: bool | None = _link(first) in map(_link, again["mismatches"])
        if not recurs and "links" in again and _link(first) not in again["links"]:
            recurs = None  # the copy is outside the model, so the replay did not repeat it
        del first["order"]
        if recurs is False and (race := record.find_race()):
            return race
        report = transfer_report(record.step, rank, first, first.pop("sender", None))
        report["evidence"]["recurs_when_serialised"] = recurs
        if recurs:
            report["message"] += _RECURS
        elif recurs is not None:
            report["kind"] = "stream-race"
            report["message"] += _VANISHES
            report["advice"] = race_advice(own_loop=bool(first.get("devices")))
        return report


def _link(mismatch: dict[str, Any]) -> list[Any]:
    return mismatch.get("devices") or [mismatch["source"], mismatch["target"]]


CHECK = ChangedTransfer

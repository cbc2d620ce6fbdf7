"""Weights that an update has made NaN or infinite. They are seen at the start of the next step."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from hvtrain.faults.check import Check, Numbers
from hvtrain.faults.origins import SKIP_HINT
from hvtrain.faults.record import Record
from hvtrain.report import Hint, Report, advise, make_report
from hvtrain.trace.weights import confirm_nonfinite, measure_norms
from hvtrain.weights.weight import Weight

NOT_SAVED_HINT = Hint("No checkpoint holds these values.", about="checkpoints")


class NonfiniteWeights(Check):
    order = 20
    fields = "?"

    def tensors(self, record: Record) -> Sequence[Weight]:
        return record.weights

    def changed_in(self, record: Record) -> int:
        return record.step - 1

    def probe(self, record: Record) -> None:
        self._found = measure_norms(self.tensors(record), record.readout)

    def summarise(self, record: Record) -> Numbers:
        norms = self._found()
        suspects = [item for item, norm in norms if not math.isfinite(norm)]
        if self.tensors(record):
            self._suspects = record.without_masks(suspects)
        else:
            self._suspects = []
        if own := [norm for item, norm in norms if item.role == "parameter" and norm < math.inf]:
            record.weight_norm = math.hypot(*own)
        return (bool(self._suspects),)

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        if (True,) not in summaries:
            return None
        found = record.mesh.world.gather(confirm_nonfinite(self._suspects))
        return nonfinite_report(self.changed_in(record), found, record.ruled_out)


def nonfinite_report(
    step: int, found: Sequence[list[dict[str, Any]]], ruled_out: Collection[str]
) -> Report | None:
    """`found` holds each rank's confirmed tensors, and `step` is the one that changed them."""
    everything = [item for items in found for item in items]
    if not everything:
        return None  # the suspects were only huge
    first = min(everything, key=lambda item: item["number"])
    if first["role"] == "buffer":
        when = "after this step's forward pass"
        advice = advise("Check the range of its module's input.", SKIP_HINT, ruled_out=ruled_out)
    elif step == 0:
        when = "before the first step"
        advice = "Check the initialisation or the loaded weights."
    else:
        when = "after this step's update, although its gradient was finite"
        advice = advise(
            "Check the optimizer: eps=0, or an eps too small for float16, divides zero by zero, "
            "and too high a rate overflows.",
            NOT_SAVED_HINT,
            ruled_out=ruled_out,
        )
    return make_report(
        "nonfinite-update",
        f"{first['count']} of the {first['of']} values of {first['role']} '{first['name']}' are "
        f"not finite {when}.",
        advice,
        step=step,
        ranks=[r for r, own in enumerate(found) if first["number"] in (i["number"] for i in own)],
        stage=first["stage"],
        module=first["name"],
        phase="update",
        evidence={
            "tensors": sorted({item["name"] for item in everything})[:20],
            "role": first["role"],
        },
    )


CHECK = NonfiniteWeights

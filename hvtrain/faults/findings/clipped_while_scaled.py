"""Gradients that the user's loop clips while the loss scale is still in them.

Unscaling then divides the clipped gradient again, and next to nothing is left of it. A loop may
rightly shrink scaled gradients: by a count of batches or ranks, or to a limit times the scale.
"""

import math
from collections import deque
from collections.abc import Sequence

from hvtrain.faults.check import Finding, Numbers
from hvtrain.faults.record import Record, ScaledNorms
from hvtrain.report import Report, make_report

STEPS = 5
_SMALLEST_SCALE = 64  # below it, a limit times the scale cannot be told from a plain one
_LARGEST_PLAIN_LIMIT = 10
_SMALLEST_MEANT_LIMIT = 0.01  # on the unscaled gradient
_LARGEST_COUNT = 1000  # of batches, by which a loop divides


class ClippedWhileScaled(Finding):
    kinds = ("clipped-while-scaled",)
    fields = "?"

    def __init__(self) -> None:
        self._shrunk: deque[ScaledNorms] = deque(maxlen=STEPS)  # of the latest steps, in a row
        self._is_reported = False

    def summarise(self, record: Record) -> Numbers:
        return (not self._is_reported and _look_clipped(self._shrunk),)

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        if (True,) in summaries:
            self._is_reported = True
            return self._report(record, [rank for rank, [seen] in enumerate(summaries) if seen])
        norms = record.scaled_norms
        if norms is not None and _is_shrunk(norms, record.mesh.size):
            self._shrunk.append(norms)
        else:
            self._shrunk.clear()
        return None

    def _report(self, record: Record, ranks: list[int]) -> Report:
        norms = ScaledNorms(*record.mesh.world.gather(list(self._shrunk))[ranks[0]][-1])
        return make_report(
            "clipped-while-scaled",
            f"the gradients are clipped before the loss scale of {norms.scale:g} is taken out of "
            f"them. Their true norm was {norms.after_backward / norms.scale:.3g}, and the "
            f"optimizer got {norms.before_unscaling / norms.scale:.3g}.",
            "Unscale first: call scaler.unscale_(optimizer) before clipping, or use accelerate's "
            "own clip_grad_norm_. With hvtrain.amp, clip after the scale_loss block.",
            step=record.step,
            ranks=ranks,
            phase="update",
            evidence={
                "scale": norms.scale,
                "norm_after_backward": norms.after_backward,
                "norm_before_unscaling": norms.before_unscaling,
            },
        )


def _is_shrunk(norms: ScaledNorms, ranks: int) -> bool:
    """By more than averaging over the ranks explains, and to a size that no one would choose."""
    limit = max(_LARGEST_PLAIN_LIMIT, _SMALLEST_MEANT_LIMIT * norms.scale)
    is_small = norms.scale >= _SMALLEST_SCALE and 0 < norms.before_unscaling < limit
    return is_small and 2 * ranks * norms.before_unscaling < norms.after_backward


def _look_clipped(steps: Sequence[ScaledNorms]) -> bool:
    """Clipping evens the norms out, where a division would keep their differences."""
    if len(steps) < STEPS:
        return False
    before = [norms.after_backward for norms in steps]
    after = [norms.before_unscaling for norms in steps]
    return 4 * _spread(after) < _spread(before) or _LARGEST_COUNT * max(after) < min(before)


def _spread(norms: list[float]) -> float:
    return math.log(max(norms) / min(norms))


CHECK = ClippedWhileScaled

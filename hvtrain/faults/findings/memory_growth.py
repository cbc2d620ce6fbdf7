"""Memory that grows with every step."""

from collections import deque
from itertools import pairwise

from hvtrain.control import exceptions
from hvtrain.faults.check import Finding, Numbers
from hvtrain.faults.record import Record
from hvtrain.report import Report, make_report

BLOCKS = 7  # the least in use in each block must exceed that in the one before
BLOCK = 5  # steps
_LEAST_BYTES = 2**25  # over all the blocks
_LARGEST_CACHE = 2**28  # a library's cache of kernels fills just as steadily, but then stops


class MemoryGrowth(Finding):
    kinds = ("memory-growth",)
    fields = "d"

    def __init__(self) -> None:
        self._used: deque[int] = deque(maxlen=BLOCKS * BLOCK)
        self._rate = 0.0
        self._grown = 0.0
        self._reported = False
        exceptions.note_leak(0)

    def summarise(self, record: Record) -> Numbers:
        if self._grown > _LARGEST_CACHE:
            return (self._rate,)
        return (0.0,)

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        self._used.append(record.memory)
        used = list(self._used)
        blocks = [min(used[start : start + BLOCK]) for start in range(0, len(used), BLOCK)]
        if len(used) == self._used.maxlen:
            self._rate = _steady_growth(blocks) / BLOCK
        else:
            self._rate = 0.0
        self._grown += self._rate
        exceptions.note_leak(self._rate or _steady_growth(used[-BLOCKS:]))  # a quick one too
        rates = {rank: rate for rank, [rate] in enumerate(summaries) if rate}
        if not rates or self._reported:
            return None
        self._reported = True
        return make_report(
            "memory-growth",
            exceptions.describe_leak(max(rates.values())),
            exceptions.LEAK_ADVICE,
            step=record.step,
            ranks=rates,
            evidence={"bytes_a_step": rates},
        )


def _steady_growth(used: list[int]) -> float:
    """The mean rise, if each is of that order and they do not slow down, as a cache's do."""
    rises = [after - before for before, after in pairwise(used)]
    if len(used) < BLOCKS or sum(rises) < _LEAST_BYTES:
        return 0.0
    mean = sum(rises) / len(rises)
    half = len(rises) // 2
    is_steady = 3 * min(rises) > mean and sum(rises[half:]) > 0.8 * sum(rises[:half])
    if is_steady:
        return mean
    return 0.0


CHECK = MemoryGrowth

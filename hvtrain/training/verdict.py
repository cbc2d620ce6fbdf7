"""The one small allgather from which all ranks take the same decision."""

import struct
from collections.abc import Collection
from enum import IntFlag, auto
from functools import reduce
from operator import or_
from typing import NamedTuple

from hvtrain.comm.exchange import gather_bytes
from hvtrain.comm.job import Job
from hvtrain.trace.weight_checks import PRIME


class Flag(IntFlag):
    ERROR = auto()
    OUT_OF_MEMORY = auto()
    TRANSFER_CHANGED = auto()
    NONFINITE_LOSS = auto()
    NONFINITE_GRADIENT = auto()
    SUSPECT_WEIGHT = auto()
    SUSPECT_BUFFER = auto()
    STOP_REQUESTED = auto()


class Row(NamedTuple):
    step: int
    flags: int = 0
    microbatches: int = 0
    loss_id: int = 0
    weighted: int = 0  # whether the caller gave the losses' weights
    max_shrink: int = 1
    targets: int = 0  # a fingerprint, which the ranks of one replica must share
    drift: int = 0
    loss: float = 0.0
    divisor: float = 0.0
    squared_norm: float = 0.0  # of the reduced gradients of which this is the first rank


_ROW = struct.Struct("<8q3d")


class Verdict:
    def __init__(self, job: Job, row: Row, used: Collection[int], parameters: int) -> None:
        bitmap = sum(1 << number for number in used).to_bytes(-(-parameters // 8), "little")
        with job._progress.collective("the verdict"):
            gathered = gather_bytes(job._engine, _ROW.pack(*row) + bitmap, verdict=True)
        self.rows = [Row(*_ROW.unpack_from(data)) for data in gathered]
        self._used = reduce(or_, (int.from_bytes(data[_ROW.size :], "little") for data in gathered))
        self.flags = Flag(reduce(or_, (row.flags for row in self.rows)))
        self.with_data = [row for row in self.rows if row.microbatches]
        self.loss = sum(row.loss for row in self.rows)
        self.count = sum(row.divisor for row in self.rows)
        self.squared_norm = sum(row.squared_norm for row in self.rows)
        self.drifted = sum(row.drift for row in self.rows) % PRIME != 0

    def used(self, number: int) -> bool:
        return bool(self._used >> number & 1)

    def ranks_with(self, flag: Flag) -> list[int]:
        return [rank for rank, row in enumerate(self.rows) if row.flags & flag]

"""A step's status: a row from every rank, on which all of them take the same decision."""

import struct
from enum import IntFlag, auto
from functools import reduce
from operator import or_
from typing import NamedTuple


class Flag(IntFlag):
    ERROR = auto()
    OUT_OF_MEMORY = auto()
    TRANSFER_CHANGED = auto()
    NONFINITE_LOSS = auto()
    NONFINITE_GRADIENT = auto()
    SCALE_CAN_FALL = auto()  # a lower loss scale may cure a gradient that is not finite
    STOP_REQUESTED = auto()
    CLOSING = auto()  # no step: only the weights are checked, before a save or at the end
    HAS_METRICS = auto()
    LOADED = auto()  # the loader gave a batch, if perhaps an empty one
    PROOF_DUE = auto()
    UNEVEN_TERMS = auto()  # the terms of the loss are means over numbers that are out of step
    MORE_BATCHES = auto()  # an evaluation ended before this rank's loader did
    SYMPTOMS = ERROR | OUT_OF_MEMORY | TRANSFER_CHANGED | NONFINITE_LOSS | NONFINITE_GRADIENT


class Row(NamedTuple):
    step: int
    flags: int = 0
    microbatches: int = 0
    loss_id: int = 0
    weighted: int = 0  # whether the caller gave the losses' weights
    max_shrink: int = 1
    targets: int = 0  # a checksum, which the ranks of one replica must share
    abandoned: int = 0  # forward passes of the user's own loop that no backward pass followed
    loss: float = 0.0
    divisor: float = 0.0  # what the loss is to be divided by
    squared_norm: float = 0.0  # of the reduced gradients of which this is the first rank


ROW = struct.Struct("<8q3d")


class StepStatus:
    """`used` has a bit for each parameter that got a gradient on some rank."""

    def __init__(self, rows: list[Row], used: int) -> None:
        self.rows = rows
        self._used = used
        self.flags = Flag(reduce(or_, (row.flags for row in rows)))
        self.failed = bool(self.flags & (Flag.ERROR | Flag.OUT_OF_MEMORY))
        # A rank without data learns from the others which loss this was.
        first = next((row for row in rows if row.microbatches), rows[0])
        self.has_data = first.microbatches > 0
        self.loss_id = first.loss_id
        self.weighted = first.weighted
        self.loss = sum(row.loss for row in rows)
        self.count = sum(row.divisor for row in rows)
        self.squared_norm = sum(row.squared_norm for row in rows)

    @property
    def spoilt_phase(self) -> str:
        """The pass to look into: the forward pass if a loss is not finite."""
        if Flag.NONFINITE_LOSS in self.flags:
            return "forward"
        return "backward"

    def was_used(self, number: int) -> bool:
        return bool(self._used >> number & 1)

    def ranks_with(self, flag: Flag) -> list[int]:
        return [rank for rank, row in enumerate(self.rows) if row.flags & flag]

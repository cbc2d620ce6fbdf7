"""What the pipeline tells a tracer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.devices.worker import Worker


class Crossing(NamedTuple):
    """One transfer between two stages."""

    source: int
    target: int
    microbatch: int | None  # None for a tied weight or its gradient
    phase: str  # "forward" or "backward"
    serial: int = 0  # tells apart transfers that agree in the rest


Names = Callable[[], Sequence[str]]  # deferred, because only a report needs them


class Observer:
    """Sees nothing. Each method is called with the worker's compute stream current."""

    serialise = False  # whether the host must wait for each transfer

    def inside(self, name: str) -> AbstractContextManager[Any]:
        """Around the user's code that belongs to no module."""
        return nullcontext()

    def entered(self, microbatch: int, tensors: Sequence[Tensor], names: Names) -> None:
        """Part of the user's batch has reached its device."""

    def sending(
        self, crossing: Crossing, worker: Worker, tensors: Sequence[Tensor], names: Names
    ) -> list[Tensor]:
        """Returns the fingerprints, which travel with the tensors if they leave this rank."""
        return []

    def received(
        self,
        crossing: Crossing,
        worker: Worker,
        tensors: Sequence[Tensor],
        names: Names,
        sent_fingerprints: Sequence[Tensor] | None,
    ) -> None:
        """`sent_fingerprints` is None if `sending` saw this crossing on this rank."""

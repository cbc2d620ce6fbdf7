"""What hvtrain needs of a communication library."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

from torch import Tensor

Ranks = tuple[int, ...]
Wait = Callable[[], object]

# A hang is the watchdog's to report: it knows who is at fault, and a library blames the victim.
PATIENCE = timedelta(days=7)


class Wire(Protocol):
    """Bytes between this rank and one other. They arrive in the order in which they were sent."""

    # If so, a call is ordered on the current stream and its `Wait` holds up only that stream.
    knows_streams: bool

    def send(self, buffer: Tensor) -> None: ...

    def receive(self, buffer: Tensor) -> Wait: ...

    def poll(self) -> None:
        """Help unfinished sends along, without blocking."""

    def flush(self) -> None:
        """Block until the library has done with all that was sent."""

    def confirm(self) -> None:
        """Once the device has finished: raise if a transfer only seemed to succeed."""


class Backend:
    """As it stands, that of a lone process. Members of a group make the same calls in one order."""

    name = "local"
    rank = 0
    size = 1
    local_rank = 0
    local_size = 1
    reduces_over_nccl = False
    has_mpi = False
    exit_ends_other_groups = False  # whether a rank's exit fails collectives that it has no part in

    def add_group(self, ranks: Ranks) -> None:
        """Prepare collectives among `ranks`. All ranks call this, members or not."""

    def allreduce(self, tensor: Tensor, name: str, ranks: Ranks) -> Wait:
        """Start an in-place sum, ordered after the current stream.

        Work issued on the stream that is current when the result is called sees the sum.
        """
        return lambda: None

    def reduce_scatter(self, rows: Tensor, name: str, ranks: Ranks) -> Wait:
        """The same for a matrix with a row for each rank. Only this rank's row becomes the sum."""
        return lambda: None

    def broadcast(self, data: Tensor, root: int, ranks: Ranks) -> None:
        """Overwrite bytes on the host with those of the rank `root`."""

    def allgather(self, row: Tensor, ranks: Ranks, *, agreed: bool) -> Tensor:
        """A matrix of every rank's bytes. `agreed` vouches for their equal length."""
        return row[None]

    def prepare_wires(self, open_store: Callable[[], Any]) -> None:
        """All ranks call this together, before `wire`."""

    def wire(self, peer: int, tag: int) -> Wire:
        raise RuntimeError("a lone process has no one to send to")

"""The small interface behind which Horovod, torch.distributed and a lone process stand."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

Ranks = tuple[int, ...]
Wait = Callable[[], object]


class ProtocolError(Exception):
    """Two ranks disagree on what comes next, so their link cannot be used again."""

    def __init__(self, message: str, peer: int) -> None:
        super().__init__(message)
        self.peer = peer


class Sending(Protocol):
    def done(self) -> bool: ...

    def result(self) -> object:
        """Block until the buffer may be reused."""


class Messenger(Protocol):
    """Point-to-point bytes. Messages with one tag arrive in the order in which they were sent."""

    takes_device_memory: bool

    def send(self, buffer: Tensor, rank: int, tag: int) -> Sending: ...

    def receive(self, buffer: Tensor, rank: int, tag: int) -> Wait: ...


class Engine(ABC):
    """Every rank must make the same calls in the same order, within the groups it belongs to."""

    name: str
    rank = 0
    size = 1
    local_rank = 0
    local_size = 1

    @abstractmethod
    def add_group(self, ranks: Ranks) -> None:
        """Prepare `allreduce` among `ranks`. All ranks call this, members or not."""

    @abstractmethod
    def allreduce(self, tensor: Tensor, name: str, ranks: Ranks) -> Wait:
        """Start an in-place sum, ordered after the current stream.

        Work issued on the stream that is current when the result is called sees the sum.
        """

    @abstractmethod
    def broadcast(self, data: Tensor, root: int, ranks: Ranks) -> None:
        """Overwrite bytes on the host with those of the rank `root`."""

    @abstractmethod
    def allgather(self, row: Tensor) -> Tensor:
        """A matrix with every rank's row of bytes. The rows are on the host and equally long."""

    def allgather_verdict(self, row: Tensor) -> Tensor:
        """`allgather` for the one call of every step, whose length all ranks have agreed on."""
        return self.allgather(row)

    @abstractmethod
    def messenger(self) -> Messenger:
        """All ranks call this together."""


class LocalEngine(Engine):
    name = "local"

    def add_group(self, ranks: Ranks) -> None:
        """The only group is this process."""

    def allreduce(self, tensor: Tensor, name: str, ranks: Ranks) -> Wait:
        return lambda: None

    def broadcast(self, data: Tensor, root: int, ranks: Ranks) -> None:
        """This process is the root."""

    def allgather(self, row: Tensor) -> Tensor:
        return row[None]

    def messenger(self) -> Messenger:
        raise RuntimeError("a lone process has no one to send to")

"""The grid of ranks: each row is a replica, and each column holds the same stages."""

import os
import socket
from collections.abc import Iterable
from typing import Any

import torch

from hvtrain.comm.backends.base import Backend, Ranks
from hvtrain.comm.group import Group
from hvtrain.comm.progress import Progress
from hvtrain.errors import InputError


class Mesh:
    def __init__(self, backend: Backend, columns: int, progress: Progress) -> None:
        if backend.size % columns:
            raise InputError(
                f"stages={columns} needs a multiple of {columns} ranks, but this job has "
                f"{backend.size}. Launch with `horovodrun -np {columns}`, or keep all stages in "
                f"each rank with Pipeline(model, stages={columns})."
            )
        self.backend = backend
        self.progress = progress
        self.rank = backend.rank
        self.size = backend.size
        self.columns = columns
        self.replicas = backend.size // columns
        self.replica, self.column = divmod(self.rank, columns)
        self._groups: dict[Ranks, Group] = {}
        self._store: Any = None
        self.world = self._group(tuple(range(self.size)))

    def row(self, replica: int) -> Group:
        return self._group(tuple(range(replica * self.columns, (replica + 1) * self.columns)))

    def holders(self, columns: Iterable[int]) -> Group:
        """Every replica's ranks in these columns."""
        chosen = set(columns)
        return self._group(tuple(r for r in range(self.size) if r % self.columns in chosen))

    def add_groups(self, groups: Iterable[Group]) -> None:
        """Before their first collective. All ranks call this, with the same groups."""
        with self.progress.waiting("making groups", None):
            for ranks in sorted({group.ranks for group in groups if 1 < group.size < self.size}):
                self.backend.add_group(ranks)

    def open_meeting_point(self) -> tuple[socket.socket | None, str, int]:
        """A listening socket on rank 0, and for every rank its host and port.

        A job on one host listens on loopback alone.
        """
        one_host = all(self.world.gather(self.backend.local_size == self.size))
        listener = address = None
        if self.rank == 0 and one_host:
            listener = socket.create_server(("127.0.0.1", 0), backlog=self.size)
            address = "127.0.0.1", listener.getsockname()[1]
        elif self.rank == 0:
            listener = socket.create_server(("", 0), backlog=self.size)
            address = _own_host(), listener.getsockname()[1]
        host, port = self.world.gather(address)[0]
        return listener, host, port

    def open_store(self) -> Any:
        """Where torch.distributed's back ends find each other. All ranks call this together."""
        if self._store is None:
            listener, host, port = self.open_meeting_point()
            self._store = torch.distributed.TCPStore(
                host,
                port,
                self.size,
                is_master=listener is not None,
                wait_for_workers=False,
                # Given only an address, the store would listen on every interface.
                master_listen_fd=listener.detach() if listener else None,
            )
            self.world.barrier()  # rank 0 serves the store, and must stay until all have reached it
        return self._store

    def _group(self, ranks: Ranks) -> Group:
        if ranks not in self._groups:
            self._groups[ranks] = Group(self.backend, ranks, self.progress)
        return self._groups[ranks]


def _own_host() -> str:
    """The name by which the launcher reached rank 0's host, which its peers can resolve too."""
    names = map(os.environ.get, ("HVTRAIN_HOST", "HOROVOD_HOSTNAME", "MASTER_ADDR"))
    named = next(filter(None, names), "localhost")
    if named == "localhost":
        return socket.gethostname()
    return named

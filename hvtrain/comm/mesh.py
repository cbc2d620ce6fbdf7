"""The running job's grid of ranks: this rank's place in it, and the groups that can communicate."""

import os
import socket
from collections.abc import Iterable
from typing import Any

import torch

from hvtrain.comm.backends.base import Backend, Ranks
from hvtrain.comm.grid import ALL, Grid, Selection
from hvtrain.comm.group import Group
from hvtrain.comm.progress import Progress
from hvtrain.comm.tensor_group import TensorGroup
from hvtrain.errors import InputError

_tensor_groups: dict[Ranks, TensorGroup] = {}  # later layouts use them again, so none is closed


class Mesh(Grid):
    """Each `stages` times `tensor_ranks` consecutive ranks hold one replica."""

    def __init__(
        self, backend: Backend, stages: int, progress: Progress, tensor_ranks: int = 1
    ) -> None:
        if tensor_ranks > 1 and backend.size % (stages * tensor_ranks):
            raise InputError(_uneven_layout(backend.size, stages, tensor_ranks))
        if backend.size % stages:
            raise InputError(
                f"stages={stages} needs a multiple of {stages} ranks, but this job has "
                f"{backend.size}. Launch with `horovodrun -np {stages}`, or keep all stages in "
                f"each rank with Pipeline(model, stages={stages})."
            )
        super().__init__(backend.size // (stages * tensor_ranks), stages, tensor_ranks)
        self.backend = backend
        self.progress = progress
        self.rank = backend.rank
        self.here = self.place_of(self.rank)
        self._groups: dict[Ranks, Group] = {}
        self._store: Any = None
        self._of_own_stage = self.select(replica=self.here.replica, stage=self.here.stage)
        self.world = self.group()
        self.own_replica = self.group(replica=self.here.replica)
        # This rank and its twins in the other replicas, which hold the same weights.
        self.copies = self.group(stage=self.here.stage, tensor_rank=self.here.tensor_rank)
        # Those of its replica that it passes activations to and from.
        self.pipeline = self.group(replica=self.here.replica, tensor_rank=self.here.tensor_rank)
        self.alone = self.group(**self.here._asdict())

    def group(
        self, *, replica: Selection = ALL, stage: Selection = ALL, tensor_rank: Selection = ALL
    ) -> Group:
        ranks = self.select(replica=replica, stage=stage, tensor_rank=tensor_rank)
        if ranks not in self._groups:
            self._groups[ranks] = Group(self.backend, ranks, self.progress)
        return self._groups[ranks]

    def add_groups(self, groups: Iterable[Group]) -> None:
        """Before their first collective. All ranks call this, with the same groups."""
        with self.progress.waiting("making groups", None):
            for ranks in sorted({group.ranks for group in groups if 1 < group.size < self.size}):
                self.backend.add_group(ranks)

    def open_tensor_group(self) -> TensorGroup:
        """This rank's and its peers'. All ranks make their first call together."""
        ranks = self._of_own_stage
        if ranks not in _tensor_groups:
            if interface := os.environ.get("HOROVOD_GLOO_IFACE"):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            store = self.open_store()
            _tensor_groups[ranks] = TensorGroup(self.backend, ranks, store, self.progress)
        return _tensor_groups[ranks]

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


def _uneven_layout(size: int, stages: int, tensor_ranks: int) -> str:
    needed = stages * tensor_ranks
    text = (
        f"stages={stages} with tensor_parallel={tensor_ranks} needs a multiple of {needed} ranks, "
        f"but this job has {size}. Launch with `horovodrun -np {needed}`"
    )
    divisors = [count for count in range(1, size + 1) if size % count == 0]
    layouts = [(s, t) for s in divisors for t in divisors if size % (s * t) == 0]
    layouts.sort(key=lambda layout: abs(layout[0] - stages) + abs(layout[1] - tensor_ranks))
    nearest = " or ".join(f"init(stages={s}, tensor_parallel={t})" for s, t in layouts[:3])
    return f"{text}, or call {nearest}."


def _own_host() -> str:
    """The name by which the launcher reached rank 0's host, which its peers can resolve too."""
    names = map(os.environ.get, ("HVTRAIN_HOST", "HOROVOD_HOSTNAME", "MASTER_ADDR"))
    named = next(filter(None, names), "localhost")
    if named == "localhost":
        return socket.gethostname()
    return named

"""Open the channels between ranks, try each, and fall back to the host where one fails."""

import logging
import os
from itertools import count

import torch

from hvtrain.comm.backends import mpi, nccl
from hvtrain.comm.backends.base import Line
from hvtrain.comm.mailbox import ALIGNMENT, Mailbox
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.processes import delay_aborts
from hvtrain.errors import InputError, TrainingFault, require_choice
from hvtrain.faults.checks.changed_transfer import transfer_report
from hvtrain.faults.exceptions import headline, is_device_error
from hvtrain.faults.report import Report
from hvtrain.pipeline.channels.base import Label
from hvtrain.pipeline.channels.device import DeviceChannel
from hvtrain.pipeline.channels.host import HostChannel
from hvtrain.pipeline.channels.remote import RemoteChannel
from hvtrain.pipeline.channels.router import Edge, Router
from hvtrain.pipeline.partition.layout import Layout
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.observer import Crossing
from hvtrain.trace.readout import Readout
from hvtrain.tree import SINGLE_TENSOR

log = logging.getLogger("hvtrain")

_TRIAL_ELEMENTS = 2**18  # large enough to take the route that activations take
_connections = count()


def choose_transport(mesh: Mesh, device: torch.device) -> str:
    transport = os.environ.get("HVTRAIN_TRANSPORT") or ("nccl" if nccl.serves(device) else "host")
    require_choice("HVTRAIN_TRANSPORT", transport, ("nccl", "mpi", "host"))
    if transport == "nccl" and not nccl.serves(device):
        raise InputError("HVTRAIN_TRANSPORT=nccl needs GPUs, and a torch with NCCL. Unset it.")
    if transport == "mpi" and (
        not mesh.backend.has_mpi or (device.type == "cuda" and mpi.denies_cuda())
    ):
        raise InputError(
            "HVTRAIN_TRANSPORT=mpi needs `horovodrun --mpi` and, on GPUs, a CUDA-aware MPI. "
            "Unset it."
        )
    return transport


class Connector:
    """Every rank calls `connect` together. All go through the edges in one order."""

    def __init__(self, mesh: Mesh, layout: Layout, through_host: set[Edge]) -> None:
        self._mesh, self._layout, self._through_host = mesh, layout, through_host
        self._worker = next(iter(layout.workers.values()))
        pairs = ((stage, stage + 1) for stage in range(layout.stages - 1))
        edges = [edge for pair in pairs for edge in (pair, pair[::-1])]
        self._edges = [e for e in edges if sum(stage in layout.workers for stage in e) == 1]

    def connect(self, transport: str) -> Router:
        self._mesh.backend.prepare_lines(self._mesh.open_store)
        lines = {} if transport == "host" else self._open_lines(transport)
        if not (changed := self._try(router := self._router(lines))):
            return router
        lines = self._without(lines, dict.fromkeys(changed, "a test tensor changed"), transport)
        for report in self._try(router := self._router(lines)).values():
            raise TrainingFault(report)
        return router

    def _open_lines(self, transport: str) -> dict[Edge, Line]:
        mesh, lines, failures = self._mesh, {}, []
        store, serial = mesh.open_store() if transport == "nccl" else None, next(_connections)
        if self._worker.device.torch_device.type == "cuda":
            delay_aborts()
        for edge in (edge for edge in self._edges if edge not in self._through_host):
            sends = edge[0] in self._layout.workers
            if store is None:
                lines[edge] = mesh.backend.line(self._peer(edge), 2 * _tag(edge) + 1)
                continue
            try:
                line = nccl.NcclLine(store, f"{serial}/{mesh.replica}/{edge}", sends=sends)
                self._warm(line, edge, sends=sends)
                lines[edge] = line
            except RuntimeError as error:
                if is_device_error(error):
                    raise
                failures.append([mesh.replica, *edge, headline(error)])
        found = (failure for own in mesh.world.gather(failures) for failure in own)
        return self._without(lines, {(r, s, t): why for r, s, t, why in found}, transport)

    def _warm(self, line: Line, edge: Edge, *, sends: bool) -> None:
        device = self._worker.device
        with self._mesh.progress.waiting("connecting", (self._peer(edge),)), self._worker.active():
            word = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=device.torch_device)
            line.send(word) if sends else line.receive(word)()
            device.read(word)

    def _without(
        self, lines: dict[Edge, Line], failures: dict[tuple[int, ...], str], transport: str
    ) -> dict[Edge, Line]:
        """`failures` are those of all ranks, by replica, source and target."""
        for (replica, source, target), why in failures.items() if self._mesh.rank == 0 else ():
            log.warning(
                "tensors from stage %d to stage %d of replica %d go by way of the host, which is "
                "slower, because %s failed there: %s",
                *(source, target, replica, transport, why),
            )
        return {e: line for e, line in lines.items() if (self._mesh.replica, *e) not in failures}

    def _router(self, lines: dict[Edge, Line]) -> Router:
        mesh, worker = self._mesh, self._worker
        remote: dict[Edge, RemoteChannel] = {}
        for edge in self._edges:
            peer, tag = self._peer(edge), 2 * _tag(edge)
            line = mesh.backend.line(peer, tag)
            mailbox = Mailbox(line, peer, tag, mesh.progress, worker.device.host_buffer)
            remote[edge] = (
                DeviceChannel(worker, mailbox, lines[edge], mesh.progress)
                if edge in lines
                else HostChannel(worker, mailbox)
            )
        return Router(self._layout.workers, remote, self._through_host, mesh.progress)

    def _try(self, router: Router) -> dict[tuple[int, ...], Report]:
        """Send a test tensor along every edge. Returns a report for each that changed it."""
        mesh, readout = self._mesh, Readout()
        router.begin(probes := BoundaryProbes(readout), 0, 1, training=True)
        with self._worker.active():
            for edge in self._edges:
                crossing = Crossing(*edge, None, "forward" if edge[0] < edge[1] else "backward")
                if edge[0] in self._layout.workers:
                    device = self._worker.device.torch_device
                    tensor = torch.arange(_TRIAL_ELEMENTS, device=device) * (1 + _tag(edge))
                    router.send(crossing, [tensor], Label("a test tensor", SINGLE_TENSOR))
                    router.poll(block=True)
                else:
                    router.expect(edge)
                    router.receive(crossing)
            router.end()
            mesh.progress.follow_devices(block=True)
            readout.fetch()
        return {
            (rank // mesh.columns, found["source"], found["target"]): transfer_report(
                0, rank, found, sender=self._layout.rank_of(found["source"], rank)
            )
            for rank, own in enumerate(mesh.world.gather(probes.mismatches()))
            for found in own
        }

    def _peer(self, edge: Edge) -> int:
        [other] = (stage for stage in edge if stage not in self._layout.workers)
        return self._layout.rank_of(other, self._mesh.rank)


def _tag(edge: Edge) -> int:
    return 2 * edge[0] + (edge[1] > edge[0])

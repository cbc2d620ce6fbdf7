"""Open the channels between ranks, try each, and fall back to the host where one fails."""

import logging
import os
import time
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from hvtrain.comm.backends import mpi, nccl
from hvtrain.comm.backends.base import Wire
from hvtrain.comm.mailbox import ALIGNMENT, Mailbox
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.polling import raise_if_ended
from hvtrain.control.exceptions import headline, is_device_error
from hvtrain.control.processes import delay_aborts
from hvtrain.errors import InputError, TrainingFault, is_shared, require_choice
from hvtrain.pipeline.channels.base import Label
from hvtrain.pipeline.channels.device import DeviceChannel
from hvtrain.pipeline.channels.host import HostChannel
from hvtrain.pipeline.channels.remote import RemoteChannel
from hvtrain.pipeline.channels.router import Edge, Router
from hvtrain.pipeline.partition.layout import Layout
from hvtrain.report import Report
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.observer import Crossing
from hvtrain.trace.readout import Readout
from hvtrain.trace.transfer_report import transfer_report
from hvtrain.tree import SINGLE_TENSOR

log = logging.getLogger("hvtrain")

_TRIAL_ELEMENTS = 2**18  # large enough to take the route that activations take
_OTHER_END_SECONDS = 60.0
_BY_THE_HOST = (
    "tensors from stage %d to stage %d of replica %d go by way of the host, which is slower, "
    "because %s failed there: %s"
)
_connections = count()
# Later Pipelines use them again. Closing one may wait for its other end, so none is ever closed.
_nccl_wires: dict[tuple[Edge, int, str, str], Wire] = {}  # by edge, peer and both devices


def choose_transport(mesh: Mesh, device: torch.device) -> str:
    default = "nccl" if nccl.serves(device) else "host"
    transport = os.environ.get("HVTRAIN_TRANSPORT") or default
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
        self._mesh = mesh
        self._layout = layout
        self._through_host = through_host
        self._worker = next(iter(layout.workers.values()))
        pairs = ((stage, stage + 1) for stage in range(layout.stages - 1))
        edges = [edge for pair in pairs for edge in (pair, pair[::-1])]
        self._edges = [e for e in edges if sum(stage in layout.workers for stage in e) == 1]

    def connect(self, transport: str) -> Router:
        self._mesh.backend.prepare_wires(self._mesh.open_store)
        wires = {}
        if transport != "host":
            wires = self._open_wires(transport)
        router = self._router(wires)
        changed = self._try(router)
        if not changed:
            return router
        wires = self._without(wires, dict.fromkeys(changed, "a test tensor changed"), transport)
        router = self._router(wires)
        if reports := list(self._try(router).values()):
            raise TrainingFault(reports[0])
        return router

    def _open_wires(self, transport: str) -> dict[Edge, Wire]:
        edges = [edge for edge in self._edges if edge not in self._through_host]
        if self._worker.device.torch_device.type == "cuda":
            delay_aborts()
        if transport == "nccl":
            return self._open_nccl_wires(edges)
        return {e: self._mesh.backend.wire(self._peer(e), 2 * _tag(e) + 1) for e in edges}

    def _open_nccl_wires(self, edges: list[Edge]) -> dict[Edge, Wire]:
        mesh = self._mesh
        prefix = f"wires/{next(_connections)}/{mesh.pipeline.ranks[0]}"
        store = dist.PrefixStore(prefix, mesh.open_store())
        devices = mesh.world.gather(self._worker.device.name)
        routes = {e: (e, self._peer(e), devices[mesh.rank], devices[self._peer(e)]) for e in edges}
        wires: dict[Edge, Wire] = {}
        failures = []
        for edge, route in routes.items():
            outcome = _nccl_wires.get(route) or self._try_nccl(store, edge)
            if isinstance(outcome, RuntimeError):
                failures.append([mesh.here.replica, *edge, headline(outcome)])
            else:
                wires[edge] = outcome
        # Both ends must give a wire up, though only one may have seen it fail.
        found = (failure for own in mesh.world.gather(failures) for failure in own)
        wires = self._without(wires, {(r, s, t): why for r, s, t, why in found}, "nccl")
        _nccl_wires.update({routes[edge]: wire for edge, wire in wires.items()})
        return wires

    def _try_nccl(self, store: Any, edge: Edge) -> Wire | RuntimeError:
        """An error is returned if both ends can go on without the wire, and raised if not."""
        rank = self._mesh.rank
        peer = self._peer(edge)
        store = dist.PrefixStore(str(edge), store)
        outcome: Wire | RuntimeError
        try:
            outcome = self._new_nccl_wire(store, edge)
        except RuntimeError as error:
            if is_device_error(error) or is_shared(error):
                raise
            log.warning("rank %d cannot reach rank %d by NCCL: %s", rank, peer, error)
            outcome = error
        store.set(f"tried by {rank}", "")
        if isinstance(outcome, RuntimeError):
            # NCCL may never tell the other end, which cannot be called back from its wait.
            deadline = time.monotonic() + _OTHER_END_SECONDS
            while not store.check([f"tried by {peer}"]):
                if time.monotonic() > deadline:
                    raise outcome
                raise_if_ended()
                time.sleep(0.05)
        return outcome

    def _new_nccl_wire(self, store: Any, edge: Edge) -> Wire:
        device = self._worker.device
        sends = edge[0] in self._layout.workers
        with self._mesh.progress.waiting("connecting", (self._peer(edge),)), self._worker.active():
            wire = nccl.NcclWire(store, device.torch_device, sends=sends)
            # The first transfer connects the two cards, which blocks both hosts and allocates.
            word = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=device.torch_device)
            if sends:
                wire.send(word)
            else:
                wire.receive(word)()
            device.read(word)
        return wire

    def _without(
        self, wires: dict[Edge, Wire], failures: dict[tuple[int, ...], str], transport: str
    ) -> dict[Edge, Wire]:
        """`failures` are those of all ranks, by replica, source and target."""
        if self._mesh.rank == 0:
            for (replica, source, target), why in failures.items():
                log.warning(_BY_THE_HOST, source, target, replica, transport, why)
        return {
            e: wire for e, wire in wires.items() if (self._mesh.here.replica, *e) not in failures
        }

    def _router(self, wires: dict[Edge, Wire]) -> Router:
        mesh = self._mesh
        worker = self._worker
        remote: dict[Edge, RemoteChannel] = {}
        for edge in self._edges:
            peer = self._peer(edge)
            tag = 2 * _tag(edge)
            wire = mesh.backend.wire(peer, tag)
            mailbox = Mailbox(wire, peer, tag, mesh.progress, worker.device.host_buffer)
            if edge in wires:
                remote[edge] = DeviceChannel(worker, mailbox, wires[edge], mesh.progress)
            else:
                remote[edge] = HostChannel(worker, mailbox)
        return Router(self._layout.workers, remote, self._through_host, mesh.progress)

    def _try(self, router: Router) -> dict[tuple[int, ...], Report]:
        """Send a test tensor along every edge. Returns a report for each that changed it."""
        mesh = self._mesh
        readout = Readout()
        probes = BoundaryProbes(readout)
        router.begin(probes, 0, 1, training=True)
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
            router.wait_for_devices()
            readout.fetch()
        # Only a receiver sees a change, and all ranks must then try again together.
        return {
            (mesh.place_of(rank).replica, found["source"], found["target"]): transfer_report(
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

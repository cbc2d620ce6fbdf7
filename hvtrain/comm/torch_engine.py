"""Collectives and point-to-point messages on torch.distributed."""

import atexit
import os
import queue
import threading
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvtrain.comm.engine import Engine, Messenger, Ranks, Sending, Wait
from hvtrain.comm.exchange import gather_json, open_meeting_point
from hvtrain.comm.polling import poll_until

# A hang is the watchdog's to report: it knows who is at fault, and Gloo blames the victim.
_PATIENCE = timedelta(days=7)


class TorchEngine(Engine):
    name = "torch"

    def __init__(self) -> None:
        if not dist.is_initialized():
            with_nccl = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if with_nccl else "gloo")
            atexit.register(_leave)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self._host_groups: dict[Ranks, Any] = {}
        self._gpu_groups: dict[Ranks, Any] = {}
        self._everyone = tuple(range(self.size))
        self._messenger: Messenger | None = None
        self.add_group(self._everyone)

    def add_group(self, ranks: Ranks) -> None:
        if ranks in self._host_groups:
            return
        self._host_groups[ranks] = dist.new_group(list(ranks), _PATIENCE, "gloo")
        if torch.cuda.is_available() and dist.is_nccl_available():
            self._gpu_groups[ranks] = dist.new_group(list(ranks), _PATIENCE, "nccl")

    def allreduce(self, tensor: Tensor, name: str, ranks: Ranks) -> Wait:
        groups = self._gpu_groups if tensor.is_cuda and self._gpu_groups else self._host_groups
        work = dist.all_reduce(tensor, group=groups[ranks], async_op=True)

        def wait() -> None:
            work.wait()
            # NCCL holds up only the stream, and the watchdog must see who waits for whom.
            poll_until(work.is_completed)

        return wait

    def broadcast(self, data: Tensor, root: int, ranks: Ranks) -> None:
        dist.broadcast(data, root, self._host_groups[ranks])

    def allgather(self, row: Tensor) -> Tensor:
        rows = row.new_empty(self.size, len(row))
        dist.all_gather(list(rows), row, self._host_groups[self._everyone])
        return rows

    def messenger(self) -> Messenger:
        self._messenger = self._messenger or GlooMessenger()
        return self._messenger


class GlooMessenger:
    takes_device_memory = False

    def __init__(self) -> None:
        self._group = dist.new_group(timeout=_PATIENCE, backend="gloo")
        self._unfinished: queue.SimpleQueue[tuple[Any, Future[None]]] = queue.SimpleQueue()
        # Gloo notices that a send is complete only when something waits for it.
        threading.Thread(target=self._finish_sends, name="hvtrain-sends", daemon=True).start()

    def send(self, buffer: Tensor, rank: int, tag: int) -> Sending:
        sending: Future[None] = Future()
        self._unfinished.put((self._group.send([buffer], rank, tag), sending))
        return sending

    def receive(self, buffer: Tensor, rank: int, tag: int) -> Wait:
        return self._group.recv([buffer], rank, tag).wait

    def _finish_sends(self) -> None:
        while True:
            work, sending = self._unfinished.get()
            try:
                work.wait()
            except RuntimeError as error:
                sending.set_exception(error)
            else:
                del work  # before the main thread can exit: freeing it takes the GIL
                sending.set_result(None)


def join_gloo_beside(engine: Engine) -> None:
    """Start torch.distributed among the ranks of another engine."""
    if dist.is_initialized():
        return
    listener, hosts, port = open_meeting_point(engine)
    store = dist.TCPStore(
        hosts[0],
        port,
        engine.size,
        is_master=listener is not None,
        wait_for_workers=False,
        # Given only an address, the store would listen on every interface.
        master_listen_fd=listener.detach() if listener else None,
    )
    gather_json(engine, None)
    if interface := os.environ.get("HOROVOD_GLOO_IFACE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    dist.init_process_group("gloo", store=store, rank=engine.rank, world_size=engine.size)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

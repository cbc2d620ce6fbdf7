"""Collectives on torch.distributed."""

import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvtrain.comm.backends import nccl
from hvtrain.comm.backends.base import PATIENCE, Backend, Ranks, Wait, Wire
from hvtrain.comm.backends.gloo import GlooGroup, GlooWire, join_torch
from hvtrain.comm.progress import Progress
from hvtrain.comm.roll_call import roll_call, torch_store

_MOST_EXCHANGES = 4  # reduce-scatters under way on the host, each with a copy of its rows


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, progress: Progress) -> None:
        self.reduces_over_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        libraries = "gloo"
        if self.reduces_over_nccl:
            libraries = "cpu:gloo,cuda:nccl"
        join_torch(libraries, partial(_meet, progress))
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self._host_groups: dict[Ranks, GlooGroup] = {}
        self._gpu_groups: dict[Ranks, Any] = {}
        self._exchanges = 0
        self._own = GlooGroup()  # for wires, and for the collectives of every step
        self.add_group(tuple(range(self.size)))

    def add_group(self, ranks: Ranks) -> None:
        if ranks in self._host_groups:
            return
        self._host_groups[ranks] = GlooGroup(list(ranks))
        if self.reduces_over_nccl:
            self._gpu_groups[ranks] = dist.new_group(list(ranks), PATIENCE, "nccl")

    def allreduce(self, tensor: Tensor, name: str, ranks: Ranks) -> Wait:
        if tensor.is_cuda and self._gpu_groups:
            group = self._gpu_groups[ranks]
            return partial(nccl.finish, dist.all_reduce(tensor, group=group, async_op=True), group)
        work: Any = dist.all_reduce(tensor, group=self._host_groups[ranks].handle, async_op=True)
        return work.wait

    def reduce_scatter(self, rows: Tensor, name: str, ranks: Ranks) -> Wait:
        own = rows[ranks.index(self.rank)]
        if rows.is_cuda and self._gpu_groups:
            group = self._gpu_groups[ranks]
            # Newer releases of PyTorch warn of the older name.
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            work = scatter(own, rows.flatten(), group=group, async_op=True)
            return partial(nccl.finish, work, group)
        if self._exchanges >= _MOST_EXCHANGES:
            return lambda: self._start_exchange(rows, own, ranks)()
        return self._start_exchange(rows, own, ranks)

    def broadcast(self, data: Tensor, root: int, ranks: Ranks) -> None:
        dist.broadcast(data, root, self._host_groups[ranks].handle)

    def allgather(self, row: Tensor, ranks: Ranks, *, agreed: bool) -> Tensor:
        rows = row.new_empty(len(ranks), len(row))
        if row.is_cuda and self._gpu_groups:
            group = self._gpu_groups[ranks]
            # Newer releases of PyTorch warn of the older name.
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            nccl.finish(gather(rows, row, group, async_op=True), group)
        elif agreed and len(ranks) == self.size:
            # Apart from the user's own calls: Gloo aborts if it pairs two of different lengths.
            dist.all_gather(list(rows), row, self._own.handle)
        else:
            dist.all_gather(list(rows), row, self._host_groups[ranks].handle)
        return rows

    def wire(self, peer: int, tag: int) -> Wire:
        return GlooWire(self._own, peer, tag)

    def _start_exchange(self, rows: Tensor, own: Tensor, ranks: Ranks) -> Wait:
        """Gloo's own reduce-scatter sends as much as its allreduce does."""
        terms = torch.empty_like(rows)
        group = self._host_groups[ranks].handle
        work: Any = dist.all_to_all_single(terms, rows, group=group, async_op=True)
        self._exchanges += 1

        def wait() -> None:
            work.wait()
            self._exchanges -= 1
            torch.sum(terms, 0, out=own)

        return wait


def _meet(progress: Progress) -> dict[str, Any]:
    """Under a new prefix, or a restarted rank would dial the addresses of the dead."""
    store, rank, size = next(dist.rendezvous("env://"))
    store.set_timeout(dist.default_pg_timeout)
    name = roll_call(torch_store(dist.PrefixStore("hvtrain", store)), rank, size, progress)
    return {"store": dist.PrefixStore(name, store), "rank": rank, "world_size": size}

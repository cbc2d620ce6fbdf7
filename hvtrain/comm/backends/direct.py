"""Collectives among a stage's tensor ranks, straight on Gloo and NCCL under any launcher.

A layer sums four times in a step, and Horovod would make each sum wait for its next cycle.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvtrain.comm.backends import gloo, nccl
from hvtrain.comm.backends.base import Backend, Ranks, Wait
from hvtrain.comm.polling import poll_until
from hvtrain.comm.progress import Progress


class DirectBackend(Backend):
    """It serves `ranks` alone, which all make one together. `job` is the whole job's back end."""

    def __init__(self, job: Backend, ranks: Ranks, store: Any, progress: Progress) -> None:
        self.rank = job.rank
        self.size = job.size
        self.store = dist.PrefixStore(f"tensor ranks/{ranks[0]}", store)
        self._ranks = ranks
        self._place = ranks.index(job.rank)
        self._progress = progress
        self._on_cards: dict[torch.device, Any] = {}
        with progress.waiting("connecting", ranks):
            self._on_host = gloo.OwnGlooGroup(self.store, self._place, len(ranks))

    def allreduce(self, tensor: Tensor, name: str, ranks: Ranks) -> Wait:
        """On a card, the result holds up only the current stream."""
        # The library's thread lets go of its tensor late, which would upset the counts of
        # references by which a cut finds its live tensors. So it gets an alias.
        alias = tensor.data
        if not tensor.is_cuda:
            return partial(_finish, self._on_host.handle.allreduce([alias]))
        stream = torch.cuda.current_stream(tensor.device)
        # By these two events the watchdog tells a hung card from one that waits for its peers.
        self._progress.issued(stream.record_event())
        self._communicator(tensor.device).allreduce([alias]).wait()
        self._progress.issued(stream.record_event(), self._progress.waiting("allreduce", ranks))
        return lambda: None

    def broadcast(self, data: Tensor, root: int, ranks: Ranks) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = ranks.index(root)
        _finish(self._on_host.handle.broadcast([data], options))

    def allgather(self, row: Tensor, ranks: Ranks, *, agreed: bool) -> Tensor:
        rows = row.new_empty(len(ranks), len(row))
        _finish(self._on_host.handle.allgather([list(rows)], [row]))
        return rows

    def confirm(self) -> None:
        """Once the device has finished: raise if a sum only seemed to succeed."""
        for communicator in self._on_cards.values():
            nccl.require_no_error(communicator)

    def _communicator(self, device: torch.device) -> Any:
        if device not in self._on_cards:
            store = dist.PrefixStore(f"nccl/{len(self._on_cards)}", self.store)
            with self._progress.waiting("connecting", self._ranks):
                self._on_cards[device] = nccl.connect(store, self._place, len(self._ranks), device)
        return self._on_cards[device]


def _finish(work: Any) -> None:
    # Gloo's own wait would hold on after the job has ended, even if the group were aborted.
    poll_until(work.is_completed)
    work.wait()  # raises if it has failed

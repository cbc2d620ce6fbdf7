"""For an optimizer that needs whole tensors: which replica updates each, and how it tells the rest.

An owner's tensors are taken as one long stream, and each gather carries a piece of every stream.
So the gathers are full and small, whatever the tensors' sizes.

replica 0   [ embedding ........................... ]
replica 1   [ q ....... ][ k ....... ][ norm ]
gathers     |    1     |    2     |    3     |  4   |
"""

from collections import defaultdict, deque
from collections.abc import Iterable

import torch
from torch import Tensor

from hvtrain.bits import in_memory_order
from hvtrain.comm.group import Group
from hvtrain.devices.choose import device_of
from hvtrain.devices.foreach import copy_all

_PIECE_BYTES = 2**23


class Owners:
    """Every replica makes the same calls, and so reaches the same table with no communication."""

    def __init__(self, replicas: Group) -> None:
        self._replicas = replicas
        self._places: dict[Tensor, int] = {}
        # Frozen weights are counted apart, since they have no state unless they are thawed.
        self._loads = {is_trained: [0] * replicas.size for is_trained in (False, True)}

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._places

    def deal(self, parameters: Iterable[Tensor]) -> None:
        """The largest first, each to the replica that has the fewest elements so far."""
        for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
            loads = self._loads[parameter.requires_grad]
            place = loads.index(min(loads))
            loads[place] += parameter.numel()
            self._places[parameter] = place

    def is_own(self, parameter: Tensor) -> bool:
        return self._places[parameter] == self._replicas.place

    def rank_of(self, parameter: Tensor) -> int:
        return self._replicas.ranks[self._places[parameter]]

    def spread(self, parameters: Iterable[Tensor]) -> None:
        """Overwrite every replica's copy of each with its owner's."""
        alike = defaultdict(list)
        for parameter in parameters:
            alike[device_of(parameter), parameter.dtype].append(parameter)
        for (_, dtype), of_kind in alike.items():
            streams: list[deque[Tensor]] = [deque() for _ in self._replicas.ranks]
            for parameter in of_kind:
                streams[self._places[parameter]].append(in_memory_order(parameter.detach()))
            while any(streams):
                self._gather([_take(stream, _PIECE_BYTES // dtype.itemsize) for stream in streams])

    def _gather(self, pieces: list[list[Tensor]]) -> None:
        """`pieces` has, for each replica, the runs of elements that it sends."""
        here = self._replicas.place
        sizes = [[len(run) for run in runs] for runs in pieces]
        sample = next(run for runs in pieces for run in runs)
        own = sample.new_empty(max(map(sum, sizes)))
        if pieces[here]:
            torch.cat(pieces[here], out=own[: sum(sizes[here])])
        # The race checker cannot see which simulated device Horovod allocates the rows on.
        rows = device_of(own).place(self._replicas.allgather(own))
        for place, runs in enumerate(pieces):
            if runs and place != here:
                copy_all(runs, rows[place, : sum(sizes[place])].split(sizes[place]))


def _take(stream: deque[Tensor], elements: int) -> list[Tensor]:
    """Remove that many from its front, or all that it has."""
    runs = []
    while stream and elements:
        run = stream.popleft()
        if len(run) > elements:
            stream.appendleft(run[elements:])
            run = run[:elements]
        runs.append(run)
        elements -= len(run)
    return runs

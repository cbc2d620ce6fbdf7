"""Which rank is where. No other file does arithmetic on ranks."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

Selection = int | Iterable[int] | None
ALL = None


class Place(NamedTuple):
    """`stage` counts a replica's ranks. A rank may hold several of the model's stages."""

    replica: int
    stage: int
    tensor_rank: int = 0


class Grid:
    """A job's ranks as one array, `ranks[replica, stage, tensor_rank]`."""

    def __init__(self, replicas: int, stages: int, tensor_ranks: int = 1) -> None:
        self.replicas = replicas
        self.stages = stages
        self.tensor_ranks = tensor_ranks
        self.size = replicas * stages * tensor_ranks
        self.ranks = np.arange(self.size).reshape(replicas, stages, tensor_ranks)
        self.ranks.flags.writeable = False
        self._places = [Place(*index) for index in np.ndindex(self.ranks.shape)]

    def place_of(self, rank: int) -> Place:
        return self._places[rank]

    def rank_at(self, place: Place) -> int:
        return int(self.ranks[place])

    def tensor_groups(self) -> list[list[int]]:
        """The tensor ranks of each stage of each replica."""
        return self.ranks.reshape(-1, self.tensor_ranks).tolist()

    def select(
        self, *, replica: Selection = ALL, stage: Selection = ALL, tensor_rank: Selection = ALL
    ) -> tuple[int, ...]:
        """The ranks with these coordinates, in ascending order."""
        chosen = self.ranks
        for axis, selection in enumerate([replica, stage, tensor_rank]):
            if isinstance(selection, int):
                chosen = chosen.take([selection], axis)
            elif selection is not None:
                chosen = chosen.take(sorted(set(selection)), axis)
        return tuple(chosen.ravel().tolist())

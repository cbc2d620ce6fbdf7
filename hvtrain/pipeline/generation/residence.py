"""Which ranks have each tensor's values, and so which of them makes a call. All ranks agree."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from hvtrain.bits import has_storage
from hvtrain.pipeline.partition.placement import Placement

_WORTH_COPYING = 2**16  # elements


@dataclass
class Residence:
    """Ranks go by their number within the replica."""

    ranks: tuple[int, ...]
    is_weight: bool = False  # or made of weights alone, as a transposed one is
    on_host: bool = False
    copy: Tensor | None = None  # which every rank has, once any has needed the values
    copied_after: int = -1  # this many edits on the first of `ranks`
    was_returned_to: bool = False  # whether the calls have gone back to its rank for its sake


class Residences:
    """A tensor that has no `Residence` is the same on every rank."""

    def __init__(self, placement: Placement) -> None:
        layout = placement.layout
        self._ranks = range(layout.grid.stages)
        self._by_tensor = WeakIdKeyDictionary()
        self._edited_on: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._edits: Counter[int] = Counter()
        for tensor, stages in placement.partition.holders.items():
            ranks = tuple(sorted({layout.holder_of(stage) for stage in stages}))
            if len(ranks) < len(self._ranks):
                self._by_tensor[tensor] = Residence(ranks, is_weight=True)

    def of(self, tensor: Tensor) -> Residence | None:
        residence = self._by_tensor.get(tensor)
        if residence is None and self._edited_on and has_storage(tensor):
            rank = self._edited_on.get(tensor.untyped_storage())
            if rank is not None:  # it is a view of one that was edited
                residence = self._by_tensor[tensor] = Residence((rank,), on_host=tensor.is_cpu)
        return residence

    def add(self, tensor: Tensor, residence: Residence) -> None:
        self._by_tensor[tensor] = residence

    def note_edit(self, tensor: Tensor, rank: int) -> None:
        """From now on only that rank has its values, and no copy of that rank's can be trusted."""
        self._edits[rank] += 1
        if residence := self.of(tensor):
            residence.ranks = (rank,)
        else:
            self._edited_on[tensor.untyped_storage()] = rank

    def note_copy(self, residence: Residence, copy: Tensor) -> None:
        residence.copy = copy
        residence.copied_after = self._edits[residence.ranks[0]]

    def has_copy(self, residence: Residence) -> bool:
        return residence.copied_after == self._edits[residence.ranks[0]]

    def cheapest_rank(
        self, operands: Sequence[tuple[Tensor, Residence]], edited: Sequence[Tensor], current: int
    ) -> int:
        """That to which the fewest bytes must be brought. A weight moves only for another."""
        choices = set(self._ranks)
        for tensor in edited:
            if residence := self.of(tensor):
                choices = choices.intersection(residence.ranks) or choices
        if current in choices and all(current in found.ranks for _, found in operands):
            return current

        def cost(rank: int) -> tuple[int, int, bool]:
            absent = [pair for pair in operands if rank not in pair[1].ranks]
            weights = sum(tensor.numel() for tensor, found in absent if found.is_weight)
            others = sum(t.numel() for t, found in absent if not self._is_cheap(t, found))
            return weights, others, rank != current

        chosen = min(sorted(choices), key=cost)
        for _, found in operands:
            found.was_returned_to |= chosen != current and current not in found.ranks
        return chosen

    def _is_cheap(self, tensor: Tensor, residence: Residence) -> bool:
        """One that every layer reads, as rotary embeddings, is better copied than returned to."""
        is_shared = residence.was_returned_to and tensor.numel() <= _WORTH_COPYING
        return is_shared or self.has_copy(residence)

"""A table and a head of which each tensor rank holds the rows for some of the words."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.comm.tensor_group import TensorGroup
from hvtrain.tensor_parallel.sums import summed
from hvtrain.weights.cut import Cut

ALL = slice(None)


class Vocabulary:
    """`size` words, of which this rank has the logits for its `own`. As it stands, it has all."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.own = range(size)

    def joined(self, own: Tensor, columns: slice = ALL) -> Tensor:
        """These `columns` of all the logits, from this rank's part of them."""
        return own

    def own_columns(self, columns: slice) -> slice:
        """Those of the `columns` that this rank has, numbered as its own."""
        return columns

    def totals(self, normaliser: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Over all words: each row's log-sum-exp, and its label's logit. From this rank's."""
        return normaliser, wanted


class DividedVocabulary(Vocabulary):
    """All the tensor ranks call each method together."""

    def __init__(self, cut: Cut, group: TensorGroup) -> None:
        super().__init__(sum(cut.parts))
        [self.own] = cut.spans(group.place)
        self._group = group
        self._is_own: Tensor | None = None  # for each token of the look-up that is running

    def attach_to_table(self, table: nn.Embedding, stack: ExitStack) -> None:
        padding = table.padding_idx
        stack.callback(setattr, table, "padding_idx", padding)
        table.padding_idx = None
        if padding is not None and padding in self.own:
            table.padding_idx = self.own.index(padding)
        stack.enter_context(table.register_forward_pre_hook(self._to_rows))
        stack.enter_context(table.register_forward_hook(self._add_rows, prepend=True))

    def attach_to_head(self, head: nn.Module, stack: ExitStack) -> None:
        stack.enter_context(head.register_forward_pre_hook(self._share_hidden))
        stack.enter_context(head.register_forward_hook(self._join_logits, prepend=True))

    def joined(self, own: Tensor, columns: slice = ALL) -> Tensor:
        wanted = range(self.size)[columns]
        before = len(range(wanted.start, min(self.own.start, wanted.stop), wanted.step))
        after = len(wanted) - before - own.size(-1)
        return summed(nn.functional.pad(own, (before, after)), group=self._group)

    def own_columns(self, columns: slice) -> slice:
        wanted = range(self.size)[columns]
        first = max(wanted.start - self.own.start, (wanted.start - self.own.start) % wanted.step)
        return slice(first, max(0, min(wanted.stop, self.own.stop) - self.own.start), wanted.step)

    def totals(self, normaliser: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        # Each rank fills in its own row, so that one sum gathers them all.
        rows = normaliser.new_zeros(self._group.size, 2, len(normaliser))
        rows[self._group.place] = torch.stack([normaliser, wanted])
        normalisers, terms = summed(rows, group=self._group).unbind(1)
        return normalisers.logsumexp(0), terms.sum(0)

    def _to_rows(self, _: nn.Module, args: Any) -> Any:
        ids, *rest = args
        self._is_own = (ids >= self.own.start) & (ids < self.own.stop)
        # An id that is no word stays as it is, so that every rank refuses it.
        others = ids.masked_fill((ids >= 0) & (ids < self.size), 0)
        return torch.where(self._is_own, ids - self.own.start, others), *rest

    def _add_rows(self, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        is_own = self._is_own
        self._is_own = None
        assert is_own is not None
        return summed(output.where(is_own[..., None], 0), group=self._group)

    def _share_hidden(self, _: nn.Module, args: Any) -> Tensor:
        return summed(args[0], group=self._group, in_backward=True)

    def _join_logits(self, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        if output.size(-1) == self.size:  # they are deferred, and joined only if they must be
            return output
        return self.joined(output)

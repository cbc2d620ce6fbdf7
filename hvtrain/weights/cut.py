"""How a weight is divided among a stage's tensor ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvtrain.comm.group import Group


class Cut(NamedTuple):
    """Along `dim`, the weight is some parts side by side, and each rank has its share of each.

    Most weights are one part. A fused projection has one each for queries, keys and values.
    """

    dim: int
    parts: Sequence[int]  # their widths
    ranks: int

    def spans(self, tensor_rank: int) -> list[range]:
        """Where that rank's shares lie in the whole."""
        spans = []
        start = 0
        for width in self.parts:
            first = start + width * tensor_rank // self.ranks
            spans.append(range(first, start + width * (tensor_rank + 1) // self.ranks))
            start += width
        return spans

    def whole_shape(self, shape: Sequence[int]) -> torch.Size:
        return self._with_width(shape, sum(self.parts))

    def slice_shape(self, shape: Sequence[int], tensor_rank: int) -> torch.Size:
        return self._with_width(shape, sum(map(len, self.spans(tensor_rank))))

    def slice_of(self, whole: Tensor, tensor_rank: int) -> Tensor:
        """A copy, for which nothing else of `whole` is read."""
        return torch.cat(self._views(whole, tensor_rank), self.dim)

    def put(self, piece: Tensor, whole: Tensor, tensor_rank: int) -> None:
        """Copy that rank's slice to where it belongs."""
        widths = [len(span) for span in self.spans(tensor_rank)]
        shares = piece.split(widths, self.dim)
        for view, share in zip(self._views(whole, tensor_rank), shares, strict=True):
            view.copy_(share)

    def joined(self, own: Tensor, group: Group) -> Tensor:
        """The whole, on the host. All the tensor ranks call this, each with its slice."""
        whole = torch.empty(self.whole_shape(own.shape), dtype=own.dtype, device="cpu")
        for tensor_rank, rank in enumerate(group.ranks):
            piece = own.detach()
            if tensor_rank != group.place:
                piece = whole.new_empty(self.slice_shape(own.shape, tensor_rank))
            group.broadcast([piece], rank)
            self.put(piece, whole, tensor_rank)
        return whole

    def _views(self, whole: Tensor, tensor_rank: int) -> list[Tensor]:
        return [whole.narrow(self.dim, span.start, len(span)) for span in self.spans(tensor_rank)]

    def _with_width(self, shape: Sequence[int], width: int) -> torch.Size:
        return torch.Size([*shape[: self.dim], width, *shape[self.dim + 1 :]])

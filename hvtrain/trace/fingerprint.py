"""A 64-bit summary of a tensor's bits, computed on its device.

Each 32-bit word is multiplied by an odd weight that depends on its position, and the products are
summed modulo 2**64. So any change to one word shows, as do sign flips and swapped rows, which a
plain sum would miss. Integer sums are exact, so every device gives the same answer.

A large tensor is first folded twice, into the column sums of two matrices whose widths have no
common factor. No two words share both their columns, so only a change whose parts cancel in every
column of both can hide. That takes four words or more, over a span longer than the two widths.
"""

from math import isqrt

import torch
from torch import Tensor

from hvtrain.bits import as_words

_LARGEST_UNFOLDED = 2**14  # bytes
_MIX = (-7046029254386353131, -4658895280553007687)  # odd constants with well-spread bits


class Fingerprinter:
    """It caches its weights on the stream that first needs them, so keep one for each stream."""

    def __init__(self) -> None:
        self._weights = self._latest = torch.empty(0, dtype=torch.int64)

    def __call__(self, flat: Tensor) -> Tensor:
        if flat.nbytes > _LARGEST_UNFOLDED:
            flat = _folded(flat)
        words = as_words(flat, 4)
        if not (count := words.numel()):
            return words.sum()
        if self._latest.numel() != count:
            if self._weights.numel() < count:
                self._weights = _position_weights(2 * count, words.device)
            self._latest = self._weights[:count]
        # CUDA has no dot product of integers, and widens the words as it multiplies them.
        if words.is_cpu:
            return words.long().dot(self._latest)
        return (words * self._latest).sum()


def as_hex(fingerprint: int) -> str:
    return f"{fingerprint % 2**64:016x}"


def _folded(flat: Tensor) -> Tensor:
    """The two rows of column sums, and then as they are the bytes that fill no row."""
    data = as_words(flat, 1)
    words = as_words(data[: len(data) // 8 * 8], 8)
    narrow = isqrt(len(words)) + 1 | 1
    matrices = [words.unfold(0, width, width) for width in (narrow, narrow + 2)]
    rest = data[min(matrix.nbytes for matrix in matrices) :]
    return torch.cat([*(matrix.sum(0).view(torch.uint8) for matrix in matrices), rest])


def _position_weights(count: int, device: torch.device) -> Tensor:
    weights = torch.arange(1, count + 1, device=device)
    for multiplier in _MIX:
        weights *= multiplier
        weights ^= weights >> 31 & (2**33 - 1)
    return weights | 1

"""A 64-bit summary of a tensor's bits, computed on its device.

Each 32-bit word is multiplied by an odd weight that depends on its position, and the products are
summed modulo 2**64. So any change to one word shows, as do sign flips and swapped rows, which a
plain sum would miss. Integer sums are exact, so every device gives the same answer.
"""

import torch
from torch import Tensor

from hvtrain.comm.exchange import as_bytes

_CHUNK_WORDS = 2**21  # bounds the weights and the temporary at 16 MiB each
_MIX = (-7046029254386353131, -4658895280553007687)  # odd constants with well-spread bits


class Fingerprinter:
    """It caches its weights on the stream that first needs them, so keep one for each stream."""

    def __init__(self) -> None:
        self._weights: Tensor | None = None

    def __call__(self, tensor: Tensor) -> Tensor:
        words = as_words(tensor)
        total = self._weighted_sum(words[:_CHUNK_WORDS] if len(words) > _CHUNK_WORDS else words)
        for start in range(_CHUNK_WORDS, len(words), _CHUNK_WORDS):
            total = total * _MIX[0] + self._weighted_sum(words[start : start + _CHUNK_WORDS])
        return total

    def _weighted_sum(self, words: Tensor) -> Tensor:
        count = len(words)
        if self._weights is None or len(self._weights) < count:
            self._weights = _position_weights(min(2 * count, _CHUNK_WORDS), words.device)
        return words.long().mul_(self._weights[:count]).sum()


def as_words(tensor: Tensor) -> Tensor:
    """The elements in logical order. The word size depends on dtype and length alone."""
    data = as_bytes(tensor)
    if not len(data) or len(data) % 4:
        return data
    return (data.clone() if data.storage_offset() % 4 else data).view(torch.int32)


def _position_weights(count: int, device: torch.device) -> Tensor:
    weights = torch.arange(1, count + 1, device=device)
    for multiplier in _MIX:
        weights *= multiplier
        weights ^= weights >> 31 & (2**33 - 1)
    return weights | 1

"""A 64-bit summary of a tensor's bits, computed on its device.

Each 32-bit word is multiplied by an odd weight that depends on its position, and the products are
summed modulo 2**64. So any change to one word shows, as do sign flips and swapped rows, which a
plain sum would miss. Integer sums are exact, so every device gives the same answer.
"""

import torch
from torch import Tensor

from hvtrain.comm.exchange import as_words

_CHUNK_WORDS = 2**21  # bounds the weights and the temporary at 16 MiB each
_MIX = (-7046029254386353131, -4658895280553007687)  # odd constants with well-spread bits


class Fingerprinter:
    """It caches its weights on the stream that first needs them, so keep one for each stream."""

    def __init__(self) -> None:
        self._weights = self._latest = torch.empty(0)

    def __call__(self, tensor: Tensor) -> Tensor:
        words = as_words(tensor, torch.int32)
        if words.numel() <= _CHUNK_WORDS:
            return self._weighted_sum(words)
        total, *rest = map(self._weighted_sum, words.split(_CHUNK_WORDS))
        for part in rest:
            total = total * _MIX[0] + part
        return total

    def _weighted_sum(self, words: Tensor) -> Tensor:
        if not (count := words.numel()):
            return words.sum()
        if self._latest.numel() != count:
            if self._weights.numel() < count:
                self._weights = _position_weights(min(2 * count, _CHUNK_WORDS), words.device)
            self._latest = self._weights[:count]
        # CUDA has no dot product of integers, and widens the words as it multiplies them.
        return words.long().dot(self._latest) if words.is_cpu else (words * self._latest).sum()


def _position_weights(count: int, device: torch.device) -> Tensor:
    weights = torch.arange(1, count + 1, device=device)
    for multiplier in _MIX:
        weights *= multiplier
        weights ^= weights >> 31 & (2**33 - 1)
    return weights | 1

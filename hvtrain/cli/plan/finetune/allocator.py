"""How much PyTorch's caching allocator takes from a GPU, by the rules of its default settings.

It asks CUDA for segments, cuts them into blocks, and gives nothing back while there is room.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

_MIB = 2**20
_ALIGNMENT = 512
_LARGEST_SMALL = _MIB  # smaller tensors have a pool of their own
_LARGEST_SHARING = 10 * _MIB  # a larger tensor gets a segment that just fits it
_SHARED_SEGMENT = 20 * _MIB
_PAGE = 2 * _MIB


class Block(NamedTuple):
    size: int
    address: int


class Allocator:
    """For one stream, which cannot use another's memory."""

    def __init__(self) -> None:
        self._large = 0  # bytes, in all the segments of the large pool
        self._small = 0  # in use; this pool is dense, and so is only counted
        self._most_small = 0
        self._next_address = 0
        self._free: list[Block] = []  # the smallest first
        self._free_from: dict[int, Block] = {}
        self._free_until: dict[int, Block] = {}

    @property
    def reserved(self) -> int:
        return self._large + _rounded(self._most_small, _PAGE)

    def allocate(self, size: int) -> Block:
        size = _rounded(size, _ALIGNMENT)
        if size <= _LARGEST_SMALL:
            self._small += size
            self._most_small = max(self._most_small, self._small)
            return Block(size, 0)
        index = bisect_left(self._free, (size, 0))
        if index < len(self._free):
            block = self._free[index]
            self._remove(block)
        else:
            block = self._new_segment(size)
        if block.size - size <= _LARGEST_SMALL:
            return block
        self._add(Block(block.size - size, block.address + size))
        return Block(size, block.address)

    def release(self, block: Block) -> None:
        size, address = block
        if size <= _LARGEST_SMALL:
            self._small -= size
            return
        if after := self._free_from.get(address + size):
            self._remove(after)
            size += after.size
        if before := self._free_until.get(address):
            self._remove(before)
            size += before.size
            address = before.address
        self._add(Block(size, address))

    def use_briefly(self, *sizes: int) -> None:
        """Tensors that exist together, and are freed at once."""
        for block in [self.allocate(size) for size in sizes]:
            self.release(block)

    def _new_segment(self, size: int) -> Block:
        if size < _LARGEST_SHARING:
            size = _SHARED_SEGMENT
        segment = Block(_rounded(size, _PAGE), self._next_address)
        self._large += segment.size
        self._next_address += segment.size + 1  # with a gap, since segments never merge
        return segment

    def _add(self, block: Block) -> None:
        insort(self._free, block)
        self._free_from[block.address] = block
        self._free_until[block.address + block.size] = block

    def _remove(self, block: Block) -> None:
        del self._free[bisect_left(self._free, block)]
        del self._free_from[block.address]
        del self._free_until[block.address + block.size]


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

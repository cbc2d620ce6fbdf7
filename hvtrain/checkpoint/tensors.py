"""Tensors on their way to a file: one at a time, or by way of a snapshot."""

import hashlib
import json
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from hvtrain.bits import as_flat, as_words
from hvtrain.errors import InputError
from hvtrain.trace.fingerprint import Fingerprinter

_ALIGNMENT = 64
_COPY_THREADS = min(4, os.cpu_count() or 1)
_WORTH_A_THREAD = 2**18  # bytes
_WIPE_ON_FORK = 18  # Linux's MADV_WIPEONFORK


@dataclass(frozen=True)
class Deferred:
    """A tensor that takes memory, and perhaps a collective, so it is made only when it is due."""

    shape: torch.Size
    dtype: torch.dtype
    make: Callable[[], Tensor]


Tensors = dict[str, Tensor | Deferred]


class DealtTensors(Tensors):
    """What one replica writes of tensors that all replicas have. They are dealt out in rounds.

    If making them `is_collective`, each replica makes a whole round before it writes its own one.
    All then write at the same time, where otherwise each would wait for the other's disk.
    """

    def __init__(self, whole: Tensors, replica: int, replicas: int, *, is_collective: bool) -> None:
        super().__init__()
        self.helped: list[Tensor | Deferred] = []  # a last round, which is too short to reach it
        names = sorted(whole, key=lambda name: (-whole[name].dtype.itemsize, -_size(whole[name])))
        for start in range(0, len(names), replicas):
            items = [whole[name] for name in names[start : start + replicas]]
            if replica < len(items):
                own = items[replica]
                if is_collective:
                    own = Deferred(own.shape, own.dtype, partial(_make_round, items, replica))
                self[names[start + replica]] = own
            elif is_collective:
                self.helped = items


def _make_round(items: list[Tensor | Deferred], own: int) -> Tensor:
    for index, item in enumerate(items):
        value = made(item)
        if index == own:
            kept = value
    return kept


def made(item: Tensor | Deferred) -> Tensor:
    return item.make() if isinstance(item, Deferred) else item


def values_of(tensors: Tensors) -> Iterator[Tensor]:
    """Read it to its end, for other replicas may need this one's help after its last value."""
    for _, item in _in_file_order(tensors):
        yield made(item)
    if isinstance(tensors, DealtTensors):
        for item in tensors.helped:
            made(item)


def file_pieces(tensors: Tensors, values: Iterator[Tensor]) -> Iterator[bytes | memoryview]:
    """A safetensors file. That library's own writer needs all its tensors on the host at once."""
    header = {}
    end = 0
    for name, item in _in_file_order(tensors):
        span = [end, end := end + _size(item)]
        header[name] = {"dtype": _type_name(item.dtype), "shape": item.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _ in header:
        yield _bytes_of(next(values)).data


def fingerprint(tensors: Tensors) -> str:
    """Of their names, shapes and bits. It is computed on their devices."""
    digest = hashlib.sha256()
    for (name, _), value in zip(_in_file_order(tensors), values_of(tensors), strict=True):
        bits = Fingerprinter()(as_flat(value)).item()
        digest.update(json.dumps([name, value.shape, str(value.dtype), bits]).encode())
    return digest.hexdigest()


class Snapshot:
    """One block of the host's memory. It is used again, since new pages cost more than a copy."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    @torch.no_grad()
    def take(self, files: dict[str, Tensors]) -> dict[str, Tensors]:
        """The copies last until the next call."""
        total = sum(_padded(item) for tensors in files.values() for item in tensors.values())
        if total > len(self._memory):
            self.release()
            self._memory = _allocate(total)
        copies = {path: Tensors() for path in files}
        start = 0
        pending: deque[Future[None]] = deque()
        # Launchers give torch one thread, which uses only a part of the memory's bandwidth.
        with ThreadPoolExecutor(_COPY_THREADS, "hvtrain-snapshot") as pool:
            for path, tensors in files.items():
                pairs = zip(_in_file_order(tensors), values_of(tensors), strict=True)
                for (name, item), value in pairs:
                    room = self._memory[start : start + _size(item)]
                    start = start + _padded(item)
                    copies[path][name] = copy = room.view(item.dtype).view(item.shape)
                    if value.is_cpu and len(room) >= _WORTH_A_THREAD:
                        pending.append(pool.submit(np.copyto, room.numpy(), _bytes_of(value)))
                    else:  # from a GPU this blocks, after the current stream, which ran the update
                        copy.copy_(value)
                    if len(pending) > 2 * _COPY_THREADS:  # each may hold a deferred tensor
                        pending.popleft().result()
        for running in pending:
            running.result()
        return copies


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return as_words(as_flat(tensor), 1).cpu().numpy()


def _allocate(size: int) -> Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Large pages are quicker to touch; a loader's forked worker would keep the old snapshot alive.
    for advice in (mmap.MADV_HUGEPAGE, _WIPE_ON_FORK) if hasattr(mmap, "MADV_HUGEPAGE") else ():
        with suppress(OSError):
            memory.madvise(advice)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _in_file_order(tensors: Tensors) -> list[tuple[str, Tensor | Deferred]]:
    """The widest first, which leaves each aligned."""
    return sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize)


def _size(item: Tensor | Deferred) -> int:
    return item.shape.numel() * item.dtype.itemsize


def _padded(item: Tensor | Deferred) -> int:
    return _size(item) + -_size(item) % _ALIGNMENT


@cache
def _type_name(dtype: torch.dtype) -> str:
    from safetensors.torch import save  # not on a bare PyTorch image

    try:
        sample = save({"x": torch.empty(0, dtype=dtype, device="cpu")})
    except Exception as error:
        raise InputError(f"A checkpoint cannot hold a tensor of {dtype}.") from error
    return json.loads(sample[8:])["x"]["dtype"]

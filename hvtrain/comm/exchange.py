"""Small things that ranks tell each other, on top of any engine. Nothing here is unpickled."""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvtrain.comm.engine import Engine, Ranks

_BROADCAST_BYTES = 64 * 2**20


def gather_bytes(engine: Engine, data: bytes, *, verdict: bool = False) -> list[bytes]:
    """Every rank's `data`, which must be equally long."""
    row = torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())
    gather = engine.allgather_verdict if verdict else engine.allgather
    with torch._C._DisableTorchDispatch():  # host bookkeeping, of no concern to any probe
        return [peer.tobytes() for peer in gather(row).numpy()]


def gather_json(engine: Engine, value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    lengths = gather_bytes(engine, len(text).to_bytes(8, "little"))
    longest = max(int.from_bytes(length, "little") for length in lengths)
    # Few distinct widths, because Horovod caches each one.
    padded = text.ljust(1 << longest.bit_length())
    return [json.loads(row) for row in gather_bytes(engine, padded)]


def as_flat(tensor: Tensor) -> Tensor:
    """The elements in logical order, side by side in memory."""
    # The tests are cheaper than the operations that they save, and this runs for every transfer.
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    flat = (tensor.detach() if tensor.requires_grad else tensor).reshape(-1)
    return flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)


def as_bytes(tensor: Tensor) -> Tensor:
    return as_flat(tensor).view(torch.uint8)


def as_words(tensor: Tensor, word: torch.dtype) -> Tensor:
    """Its bits as integers of that type, or as bytes if its size does not divide into them."""
    if not tensor.nbytes or tensor.nbytes % word.itemsize:
        return as_bytes(tensor)
    flat = as_flat(tensor)
    misaligned = flat.storage_offset() * flat.itemsize % word.itemsize
    return (flat.clone() if misaligned else flat).view(word)


@torch.no_grad()
def broadcast_tensors(engine: Engine, tensors: Sequence[Tensor], root: int, ranks: Ranks) -> None:
    """Overwrite `tensors` with the root's, bit for bit, whatever their type and device."""
    if len(ranks) == 1:
        return
    batch: list[Tensor] = []
    size = 0
    for tensor in tensors:
        batch.append(tensor)
        size += tensor.nbytes
        if size >= _BROADCAST_BYTES:
            _broadcast_batch(engine, batch, root, ranks)
            batch, size = [], 0
    if size:
        _broadcast_batch(engine, batch, root, ranks)


def _broadcast_batch(engine: Engine, tensors: list[Tensor], root: int, ranks: Ranks) -> None:
    data = torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, device="cpu")
    parts = list(zip(tensors, data.split([tensor.nbytes for tensor in tensors]), strict=True))
    if engine.rank == root:
        for tensor, part in parts:
            part.copy_(as_bytes(tensor))
    engine.broadcast(data, root, ranks)
    if engine.rank != root:
        for tensor, part in parts:
            tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))  # clone: alignment


def open_meeting_point(engine: Engine) -> tuple[socket.socket | None, list[str], int]:
    """A listening socket on rank 0, and for every rank each rank's host and that socket's port.

    A job on one host listens on loopback alone.
    """
    one_host = all(gather_json(engine, engine.local_size == engine.size))
    listener = None
    if engine.rank == 0:
        listener = socket.create_server(("127.0.0.1" if one_host else "", 0), backlog=engine.size)
    host = "127.0.0.1" if one_host else _own_host(engine.rank)
    found = gather_json(engine, [host, listener.getsockname()[1] if listener else None])
    return listener, [host for host, _ in found], found[0][1]


def _own_host(rank: int) -> str:
    """The name by which the launcher reached this host, which its peers can resolve too."""
    named = os.environ.get("HVTRAIN_HOST") or os.environ.get("HOROVOD_HOSTNAME")
    if not named and rank == 0:
        named = os.environ.get("MASTER_ADDR")
    return named if named and named != "localhost" else socket.gethostname()

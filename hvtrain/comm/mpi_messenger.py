"""Point-to-point messages over mpi4py, beside Horovod's MPI controller."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from hvtrain.comm.engine import Sending, Wait
from hvtrain.comm.polling import poll_until
from hvtrain.errors import InputError

_LARGEST_MESSAGE = 2**31 - 1  # MPI counts in a C int


def start_mpi() -> Any:
    """mpi4py's `MPI` module. Importing it starts MPI, unless that has been done."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"One rank per stage under MPI needs mpi4py ({error}). "
            "Run `pip install mpi4py`, or launch with `horovodrun --gloo`."
        ) from error
    return MPI


class MpiMessenger:
    def __init__(self) -> None:
        MPI = start_mpi()
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise InputError(
                "This MPI cannot serve Horovod and hvtrain at once. Drop --mpi-threads-disable, "
                "or launch with `horovodrun --gloo`."
            )
        self._mpi = MPI
        self._world = MPI.COMM_WORLD.Dup()  # our tags must not meet the user's
        self.takes_device_memory = torch.cuda.is_available() and _is_cuda_aware(MPI.__file__)

    def send(self, buffer: Tensor, rank: int, tag: int) -> Sending:
        return _Requests([self._world.Isend(p, rank, tag) for p in self._parts(buffer)], buffer)

    def receive(self, buffer: Tensor, rank: int, tag: int) -> Wait:
        requests = [self._world.Irecv(part, rank, tag) for part in self._parts(buffer)]
        return _Requests(requests, buffer).result

    def allgather(self, row: Tensor) -> Tensor:
        rows = row.new_empty(self._world.size, len(row))
        _Requests([self._world.Iallgather(row.numpy(), rows.numpy())], rows).result()
        return rows

    def _parts(self, buffer: Tensor) -> list[Any]:
        start, size = buffer.data_ptr(), buffer.numel()
        if size <= _LARGEST_MESSAGE:
            return [self._mpi.buffer.fromaddress(start, size)]
        return [
            self._mpi.buffer.fromaddress(start + offset, min(_LARGEST_MESSAGE, size - offset))
            for offset in range(0, size, _LARGEST_MESSAGE)
        ]


class _Requests:
    def __init__(self, requests: list[Any], buffer: Tensor) -> None:
        self._requests = requests
        self._buffer = buffer  # MPI holds only its address

    def done(self) -> bool:
        while self._requests and self._requests[-1].Test():
            self._requests.pop()
        return not self._requests

    def result(self) -> None:
        if not self.done():
            poll_until(self.done)


def _is_cuda_aware(mpi4py_extension: str) -> bool:
    query = getattr(ctypes.CDLL(mpi4py_extension), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1

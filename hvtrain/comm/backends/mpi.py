"""Wires over mpi4py, beside Horovod's MPI controller."""

import ctypes
from collections import deque
from typing import Any

from torch import Tensor

from hvtrain.comm.backends.base import Wait
from hvtrain.comm.polling import poll_until
from hvtrain.errors import InputError

_LARGEST_MESSAGE = 2**31 - 1  # MPI counts in a C int


def start_mpi(*, first: bool = False) -> Any:
    """mpi4py's `MPI` module, with MPI started. `first`: before Horovod could start it."""
    try:
        import mpi4py

        if first:
            mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"One rank per stage under MPI needs mpi4py ({error}). "
            "Run `pip install mpi4py`, or launch with `horovodrun --gloo`."
        ) from error
    if not MPI.Is_initialized():
        # It waits for every rank. ctypes frees the GIL, so a late one can be reported meanwhile.
        provided = ctypes.byref(ctypes.c_int())
        ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, provided)
        MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_RETURN)
    return MPI


def own_communicator() -> Any:
    MPI = start_mpi()
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise InputError(
            "This MPI cannot serve Horovod and hvtrain at once. Drop --mpi-threads-disable, "
            "or launch with `horovodrun --gloo`."
        )
    return MPI.COMM_WORLD.Dup()  # our tags must not meet the user's


def mpi_allgather(communicator: Any, row: Tensor) -> Tensor:
    rows = row.new_empty(communicator.size, len(row))
    poll_until(communicator.Iallgather(row.numpy(), rows.numpy()).Test)
    return rows


def denies_cuda() -> bool:
    """Before Open MPI 5, a yes tells only what was compiled in. Other MPIs cannot be asked."""
    query = getattr(ctypes.CDLL(start_mpi().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() != 1


class MpiWire:
    knows_streams = False

    def __init__(self, communicator: Any, peer: int, tag: int) -> None:
        self._communicator = communicator
        self._address = peer, tag
        self._memory = start_mpi().buffer.fromaddress
        self._sends: deque[tuple[Any, Tensor]] = deque()  # MPI holds only the buffer's address

    def send(self, buffer: Tensor) -> None:
        for part in self._parts(buffer):
            self._sends.append((self._communicator.Isend(part, *self._address), buffer))

    def receive(self, buffer: Tensor) -> Wait:
        requests = [self._communicator.Irecv(part, *self._address) for part in self._parts(buffer)]
        return lambda: poll_until(lambda: all(request.Test() for request in requests))

    def poll(self) -> None:
        while self._sends and self._sends[0][0].Test():
            self._sends.popleft()

    def flush(self) -> None:
        while self._sends:
            poll_until(self._sends[0][0].Test)
            self._sends.popleft()

    def confirm(self) -> None:
        """A transfer that fails raises."""

    def _parts(self, buffer: Tensor) -> list[Any]:
        start = buffer.data_ptr()
        size = buffer.numel()
        return [
            self._memory(start + offset, min(_LARGEST_MESSAGE, size - offset))
            for offset in range(0, size, _LARGEST_MESSAGE)
        ]

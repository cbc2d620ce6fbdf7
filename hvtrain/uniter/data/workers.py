"""Call one function in worker processes, ahead of the need for its results.

A worker is a new interpreter, because a fork of a process with threads, such as MPI's, can
inherit a lock that nobody will release. It ends when its socket closes, which the kernel sees to
however the rank ends. Only our own two processes can write to that socket.
"""

import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue
from typing import Any

import numpy as np

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Any]  # gives something with .numpy()


class Workers:
    """A thread for each worker receives its arrays straight into tensors from `allocate`."""

    def __init__(self, function: Callable[[Any], Any], count: int, allocate: Allocator) -> None:
        self._allocate = allocate
        self._threads = ThreadPoolExecutor(count, "hvtrain-loader")
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        workers = [_Worker() for _ in range(count)]
        self.close = weakref.finalize(self, _stop, workers, self._threads)
        pickled = pickle.dumps(function)
        for worker in workers:
            worker.send(pickled)
            self._idle.put(worker)

    def map(self, items: Iterable[Any], ahead: int) -> Iterator[Any]:
        """The results in order, with `ahead` more under way."""
        futures = (self._threads.submit(self._call, item) for item in items)
        pending = deque(islice(futures, ahead))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()

    def _call(self, item: Any) -> Any:
        worker = self._idle.get()  # there are as many threads as workers, so one is free
        try:
            worker.send(pickle.dumps(item))
            result = worker.receive(self._allocate)
        finally:
            self._idle.put(worker)
        if isinstance(result, Exception):
            raise result
        return result


class _Worker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        with theirs:
            command = [sys.executable, "-P", "-m", __name__]
            environment = os.environ | settings
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)

    def send(self, data: bytes) -> None:
        with suppress(ConnectionError):  # `receive` will say how it ended
            _send(self._socket, data)

    def receive(self, allocate: Allocator) -> Any:
        def read_array(layout: Any) -> Any:
            tensor = allocate(*layout)
            _fill(self._socket, _bytes_of(tensor.numpy()))
            return tensor

        try:
            unpickler = pickle.Unpickler(io.BytesIO(_receive(self._socket)))
            unpickler.persistent_load = read_array  # type: ignore[method-assign]
            return unpickler.load()
        except ConnectionError:
            raise RuntimeError(
                f"A worker of the loader ended with status {self._process.wait()}. If that is -9, "
                "the host may have run out of memory: lower n_workers."
            ) from None
        except BaseException:
            self.stop()  # the rest of this reply would be taken for the next
            raise

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def _stop(workers: list[_Worker], threads: ThreadPoolExecutor) -> None:
    threads.shutdown(wait=False, cancel_futures=True)
    for worker in workers:
        worker.stop()


def _serve(line: socket.socket) -> None:
    function = pickle.loads(_receive(line))
    while True:
        item = pickle.loads(_receive(line))
        try:
            result = function(item)
        except Exception as error:
            error.add_note(f"In a worker of the loader:\n{traceback.format_exc()}")
            result = error
        _reply(line, result)


def _reply(line: socket.socket, result: Any) -> None:
    arrays = []

    def set_aside(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return None
        arrays.append(value)
        return value.shape, value.dtype

    rest = io.BytesIO()
    pickler = pickle.Pickler(rest)
    pickler.persistent_id = set_aside  # type: ignore[method-assign]
    pickler.dump(result)
    _send(line, rest.getvalue())
    for array in arrays:
        line.sendall(_bytes_of(array))


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data


def _send(line: socket.socket, data: bytes) -> None:
    line.sendall(len(data).to_bytes(8))
    line.sendall(data)


def _receive(line: socket.socket) -> memoryview:
    size = int.from_bytes(_fill(line, memoryview(bytearray(8))))
    return _fill(line, memoryview(bytearray(size)))


def _fill(line: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        if not (count := line.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)):
            raise ConnectionError
        filled += count
    return buffer


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # they are the rank's to handle
        signal.signal(number, signal.SIG_IGN)
    with suppress(ConnectionError):
        _serve(socket.socket(fileno=sys.stdin.fileno()))

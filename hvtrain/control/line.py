"""A channel beside the collectives: JSON lines over TCP, from each rank to rank 0 and back."""

import hmac
import json
import secrets
import selectors
import socket
import time
from typing import Any

from hvtrain.comm.mesh import Mesh
from hvtrain.errors import InputError

_CONNECT_SECONDS = 30.0
_GREETING_BYTES = 256
_LARGEST_MESSAGE = 2**24


class Line:
    """One connection. It never blocks, because its peer may be stopped."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.closed = False
        self._received = self._unsent = b""

    def send(self, message: Any, *, droppable: bool = False) -> None:
        if not (droppable and self._unsent):
            self._unsent += json.dumps(message).encode() + b"\n"
        try:
            self._unsent = self._unsent[self.socket.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent = b""  # `receive` will find the line closed

    def receive(self, limit: int = _LARGEST_MESSAGE) -> list[Any]:
        try:
            data = self.socket.recv(min(limit, 2**16))
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        *lines, self._received = (self._received + data).split(b"\n")
        self.closed = not data or len(self._received) > limit
        try:
            return [json.loads(line) for line in lines]
        except (ValueError, RecursionError):
            self.closed = True
            return []


def connect(mesh: Mesh) -> dict[int, Line]:
    """Rank 0's line to each other rank, or another rank's line to rank 0. All call this together.

    The secret travels by the job's own collectives, so only its ranks can give it. The port is
    closed as soon as they have.
    """
    listener, host, port = mesh.open_meeting_point()
    secret = mesh.world.gather(secrets.token_hex(16))[0]
    lines = {}
    problem = None
    if listener is None:
        try:
            lines[0] = Line(socket.create_connection((host, port), _CONNECT_SECONDS))
            lines[0].send([secret, mesh.rank])
        except OSError as error:
            problem = f"rank {mesh.rank} cannot reach rank 0 at {host}:{port} ({error})"
    else:
        with listener:
            lines = admit(listener, secret, set(range(1, mesh.size)), _CONNECT_SECONDS)
        if len(lines) < mesh.size - 1:
            problem = "some ranks did not reach rank 0"
    # All must know of a rank that has no line, or they would go on without it.
    if problems := [found for found in mesh.world.gather(problem) if found]:
        raise InputError(
            f"The watchdog could not start: {problems[-1]}. Set HVTRAIN_HOST on rank 0's host to "
            "an address that the other hosts can reach."
        )
    return lines


def admit(listener: socket.socket, secret: str, ranks: set[int], seconds: float) -> dict[int, Line]:
    admitted: dict[int, Line] = {}
    deadline = time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while len(admitted) < len(ranks) and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                if key.data is None:
                    line = Line(listener.accept()[0])
                    selector.register(line.socket, selectors.EVENT_READ, line)
                elif (greetings := key.data.receive(_GREETING_BYTES)) or key.data.closed:
                    selector.unregister(key.fileobj)
                    rank = _greeting_rank(greetings, secret)
                    if rank is not None and rank in ranks - admitted.keys():
                        admitted[rank] = key.data
                    else:
                        key.data.socket.close()
        for key in selector.get_map().values():
            if key.data is not None:
                key.data.socket.close()
    return admitted


def _greeting_rank(messages: list[Any], secret: str) -> int | None:
    match messages:
        case [[str(given), int(rank)], *_]:
            if given.isascii() and hmac.compare_digest(given, secret):
                return rank
    return None

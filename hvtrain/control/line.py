"""The control line: small JSON messages beside the collectives, to rank 0 and back.

It needs nothing of the training thread, so it works while that is stuck or busy. It is made of TCP
sockets, because a closed one tells of a death at once.
"""

import hmac
import json
import secrets
import selectors
import socket
import threading
import time
from typing import Any

from hvtrain.comm.mesh import Mesh
from hvtrain.errors import InputError

RING = b"\0"  # for the bell, on which a signal arrives as its own number
_CONNECT_SECONDS = 30.0
_GREETING_BYTES = 256
_LARGEST_MESSAGE = 2**24


class Line:
    """Any thread may `send` and `take`. The watchdog's thread keeps calling `receive`."""

    def __init__(self, connections: dict[int, "Connection"], bell: socket.socket) -> None:
        """`bell` is a socket of this process's own, by which `receive` can be woken."""
        self.connections = connections
        self._inbox: dict[str, dict[int, Any]] = {}  # by topic and sender
        self._lock = threading.Lock()
        self._bell = bell
        self._selector = selectors.DefaultSelector()
        self._selector.register(bell, selectors.EVENT_READ)
        for rank, connection in connections.items():
            self._selector.register(connection.socket, selectors.EVENT_READ, rank)

    def send(self, topic: str, message: Any, *, droppable: bool = False) -> None:
        """From rank 0 to all others, or from another to rank 0.

        A `droppable` message is left out for a peer that has not yet read the earlier ones.
        """
        with self._lock:
            for connection in self.connections.values():
                connection.send([topic, message], droppable=droppable)

    def take(self, topic: str) -> dict[int, Any]:
        """Each sender's newest message on this topic since the last call."""
        with self._lock:
            return self._inbox.pop(topic, {})

    def receive(self, seconds: float) -> bytes:
        """Wait at most so long for messages. Returns what has come by the bell meanwhile."""
        rung = b""
        for key, _ in self._selector.select(seconds):
            if key.fileobj is self._bell:
                rung += self._bell.recv(256)
                continue
            connection = self.connections[key.data]
            with self._lock:
                for topic, message in connection.receive():
                    self._inbox.setdefault(topic, {})[key.data] = message
            if connection.closed:
                self._selector.unregister(key.fileobj)
                rung += RING  # a death cannot wait for the next beat
        return rung


class Connection:
    """To one other rank. It never blocks, because its peer may be stopped."""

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
            self._unsent = b""  # `receive` will find it closed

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


def connect(mesh: Mesh) -> dict[int, Connection]:
    """Rank 0's connection to each other rank, or another's to rank 0. All call this together.

    The secret travels by the job's own collectives, so only its ranks can give it. The port is
    closed as soon as they have.
    """
    listener, host, port = mesh.open_meeting_point()
    secret = mesh.world.gather(secrets.token_hex(16))[0]
    connections = {}
    problem = None
    if listener is None:
        try:
            connections[0] = Connection(socket.create_connection((host, port), _CONNECT_SECONDS))
            connections[0].send([secret, mesh.rank])
        except OSError as error:
            problem = f"rank {mesh.rank} cannot reach rank 0 at {host}:{port} ({error})"
    else:
        with listener:
            connections = admit(listener, secret, set(range(1, mesh.size)), _CONNECT_SECONDS)
        if len(connections) < mesh.size - 1:
            problem = "some ranks did not reach rank 0"
    # All must know of a rank that has no connection, or they would go on without it.
    if problems := [found for found in mesh.world.gather(problem) if found]:
        raise InputError(
            f"The watchdog could not start: {problems[-1]}. Set HVTRAIN_HOST on rank 0's host to "
            "an address that the other hosts can reach."
        )
    return connections


def admit(
    listener: socket.socket, secret: str, ranks: set[int], seconds: float
) -> dict[int, Connection]:
    admitted: dict[int, Connection] = {}
    deadline = time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while len(admitted) < len(ranks) and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                if key.data is None:
                    connection = Connection(listener.accept()[0])
                    selector.register(connection.socket, selectors.EVENT_READ, connection)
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

"""Before the ranks are joined, they meet in their launcher's store, which shows who is missing."""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple

from hvtrain.comm.progress import Progress

_POLL_SECONDS = 0.05


class Store(NamedTuple):
    put: Callable[[str, str], object]
    get: Callable[[str], str | None]


def roll_call(store: Store, rank: int, size: int, progress: Progress) -> str:
    """A name for this start of the job, the same on every rank.

    torchrun's store keeps the keys of earlier starts, and its count of them differs between hosts.
    So each rank asks under a new name of its own, which only a living rank 0 can answer.
    """
    own = secrets.token_hex(8)
    if rank:
        progress.waiting_for = (0,)
        store.put(f"asks-{rank}", own)
        while (name := store.get(f"answer-{own}")) is None:
            time.sleep(_POLL_SECONDS)
        store.put(f"{name}-{rank}", "here")
        progress.waiting_for = ()
        return name
    missing = tuple(range(1, size))
    while missing := tuple(peer for peer in missing if store.get(f"{own}-{peer}") is None):
        progress.waiting_for = missing
        for asker in filter(None, (store.get(f"asks-{peer}") for peer in missing)):
            store.put(f"answer-{asker}", own)
        time.sleep(_POLL_SECONDS)
    progress.waiting_for = None
    return own


def torch_store(store: Any) -> Store:
    def get(key: str) -> str | None:
        if not store.check([key]):  # its own `get` would wait for the key
            return None
        return store.get(key).decode()

    return Store(store.set, get)


def horovod_store() -> Store:
    """The one that `horovodrun --gloo` serves."""
    host, port = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))

    def request(method: str, key: str, value: str | None = None) -> str | None:
        with (
            suppress(OSError, HTTPException),  # a busy server drops requests
            closing(HTTPConnection(host, int(port))) as connection,
        ):
            connection.request(method, f"/hvtrain/{key}", value)
            reply = connection.getresponse()
            if reply.status == 200:
                return reply.read().decode()
        return None

    def put(key: str, value: str) -> None:
        while request("PUT", key, value) is None:
            time.sleep(_POLL_SECONDS)

    return Store(put, lambda key: request("GET", key))

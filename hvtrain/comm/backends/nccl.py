"""Lines from device to device, over torch.distributed's NCCL, under any launcher."""

import atexit
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvtrain.comm.backends.base import PATIENCE, Wait

_communicators: list[Any] = []


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and dist.is_nccl_available()


class NcclLine:
    """One direction, with a communicator of its own: NCCL has no tags, and matches by order.

    The first transfer blocks both hosts while it sets the communicator up.
    """

    knows_streams = True

    def __init__(self, store: Any, name: str, *, sends: bool) -> None:
        place, self._peer = (0, 1) if sends else (1, 0)
        nccl: Any = dist.ProcessGroupNCCL
        self._communicator = nccl(dist.PrefixStore(name, store), place, 2, PATIENCE)
        _communicators.append(self._communicator)

    def send(self, buffer: Tensor) -> None:
        self._communicator.send([buffer], self._peer, 0).wait()

    def receive(self, buffer: Tensor) -> Wait:
        return self._communicator.recv([buffer], self._peer, 0).wait

    def poll(self) -> None:
        """The device does the work."""

    def flush(self) -> None:
        """The stream's events tell."""


@atexit.register  # before the watchdog's hook, so it runs after that has told the peers
def _leave() -> None:
    for communicator in _communicators:
        communicator.shutdown()

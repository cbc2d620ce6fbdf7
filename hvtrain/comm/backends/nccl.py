"""Wires from device to device, over torch.distributed's NCCL, under any launcher."""

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvtrain.comm.backends.base import PATIENCE, Wait
from hvtrain.comm.polling import poll_until
from hvtrain.internals import nccl_backend_of

# A receive spins on its multiprocessors until the sender's card is done. Left to itself, NCCL takes
# about 16 for each, and a middle stage has two receives waiting beside its own work.
_MOST_MULTIPROCESSORS = 4

_communicators: list[Any] = []


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and dist.is_nccl_available()


def finish(work: Any, group: Any) -> None:
    """Wait for a collective, on the host as well as on the current stream."""
    # NCCL's wait holds up only the stream, and the watchdog must see who waits for whom.
    poll_until(work.is_completed)
    # Work that has failed counts as completed too. Only a wait after that raises its error.
    work.wait()
    require_no_error(nccl_backend_of(group))


def connect(
    store: Any, place: int, size: int, device: torch.device, multiprocessors: int | None = None
) -> Any:
    """A new communicator. This blocks the host until all its members have called it."""
    process_group: Any = dist.ProcessGroupNCCL
    communicator = process_group(store, place, size, PATIENCE)
    if multiprocessors is not None:
        communicator.options.config.max_ctas = multiprocessors
    _communicators.append(communicator)
    communicator.eager_connect_single_device(device)
    return communicator


def require_no_error(communicator: Any) -> None:
    """If PyTorch's own thread meets an error first, it aborts, and the work looks finished."""
    if communicator.get_error().name != "SUCCESS":
        raise dist.DistBackendError(
            "NCCL communicator was aborted, as after a network error. This rank's output has "
            "NCCL's own message."
        )


class NcclWire:
    """One direction, with a communicator of its own: NCCL has no tags, and matches by order.

    Making one blocks the host until the other end has been made.
    """

    knows_streams = True

    def __init__(self, store: Any, device: torch.device, *, sends: bool) -> None:
        place = 0 if sends else 1
        self._peer = 1 - place
        # Its advice is to give each pair of ranks a group, which is what this is.
        os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "false")
        self._communicator = connect(store, place, 2, device, _MOST_MULTIPROCESSORS)

    def send(self, buffer: Tensor) -> None:
        # The wait holds up only the current stream, whose next event then follows the send.
        self._communicator.send([buffer], self._peer, 0).wait()

    def receive(self, buffer: Tensor) -> Wait:
        return self._communicator.recv([buffer], self._peer, 0).wait

    def poll(self) -> None:
        """The device does the work."""

    def flush(self) -> None:
        """The stream's events tell."""

    def confirm(self) -> None:
        require_no_error(self._communicator)


@atexit.register  # before the watchdog's hook, so it runs after that has told the peers
def _leave() -> None:
    for communicator in _communicators:
        communicator.shutdown()

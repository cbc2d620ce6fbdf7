"""Brings the gradients to an optimizer that lives on the host.

copy stream   [ copy 1 ][ copy 2 ][ copy 3 ]
host                    [widen 1][widen 2 ][widen 3]
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from hvtrain.devices.base import Event
from hvtrain.devices.foreach import copy_all
from hvtrain.devices.worker import Worker
from hvtrain.errors import InputError

_MOST_UNDER_WAY = 3  # buckets, each of which takes pinned memory
_FOR_CARDS_ONLY = ("apex", "bitsandbytes")


def require_offloadable(optimizer: Optimizer) -> None:
    library = type(optimizer).__module__.partition(".")[0]
    is_captured = any(group.get("capturable") for group in optimizer.param_groups)
    if library in _FOR_CARDS_ONLY or is_captured:
        raise InputError(
            f"offload_optimizer=True updates the weights on the CPU, but this "
            f"{type(optimizer).__name__} needs a GPU. Use torch.optim.AdamW, without "
            "capturable=True."
        )


class _UnderWay(NamedTuple):
    staged: list[Tensor]
    targets: list[Tensor]
    copied: Event


class Downloads:
    def __init__(self, workers: Iterable[Worker]) -> None:
        self._streams = {worker: worker.device.new_stream(for_copies=True) for worker in workers}
        self._under_way: deque[_UnderWay] = deque()

    def start(self, worker: Worker, gradients: list[Tensor], targets: list[Tensor]) -> None:
        """The `targets` are on the host, and hold the gradients once `finish` has returned."""
        stream = self._streams[worker]
        staged = [worker.device.host_buffer_like(gradient) for gradient in gradients]
        with worker.lend(gradients, stream):
            for gradient, room in zip(gradients, staged, strict=True):
                worker.device.copy_to_host(gradient, room)
        self._under_way.append(_UnderWay(staged, targets, stream.record_event()))
        if len(self._under_way) >= _MOST_UNDER_WAY:
            self._finish_oldest()

    def finish(self) -> None:
        while self._under_way:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        staged, targets, copied = self._under_way.popleft()
        copied.synchronize()  # the host is about to read what the copies write
        copy_all(targets, staged)

"""A stand-in for NCCL's point-to-point calls on simulated devices, which keeps NCCL's rules.

There are no tags, transfers match strictly in order, sizes must be equal, and a transfer holds up
its stream until its partner has been posted. Gloo carries the bytes.
"""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist

from hvtrain.comm.backends import nccl
from hvtrain.devices.checker import RaceChecker
from hvtrain.internals import no_dispatch

unfinished = set()


class _Kernel:
    """What a simulated stream runs when something waits for it."""

    def __init__(self, future, target, fills):
        self.future, self.target, self._fills = future, target, fills
        unfinished.add(self)

    def reads(self, tensor):
        return False

    def run(self):
        if self.target is not None:
            data = self.future.result(timeout=100)
            if self._fills:
                with no_dispatch():
                    self.target.copy_(data)
            self.target = None
            unfinished.discard(self)


class Communicator:
    transfers = 0

    def __init__(self, store, rank, size, timeout):
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._in_order = ThreadPoolExecutor(1)

    def send(self, tensors, peer, _tag):
        def work():
            for part in (torch.tensor([tensors[0].nbytes]), tensors[0]):
                self._gloo.send([part], peer, 0).wait()  # until the receive has been posted

        return self._launch(work, *tensors, fills=False)

    def recv(self, tensors, peer, _tag):
        def work():
            self._gloo.recv([size := torch.tensor([0])], peer, 0).wait()
            self._gloo.recv([data := torch.empty(size.item(), dtype=torch.uint8)], peer, 0).wait()
            assert size == tensors[0].nbytes, "NCCL needs equal sizes"
            return data

        return self._launch(work, *tensors, fills=True)

    def shutdown(self):
        self._in_order.shutdown()

    def _launch(self, work, tensor, fills):
        Communicator.transfers += 1
        kernel = _Kernel(self._in_order.submit(work), tensor, fills)
        stream = RaceChecker.current_devices[-1].current_stream()
        return SimpleNamespace(wait=lambda: stream.enqueue(kernel))


def synchronize_device(*_):
    """What loading a kernel, or freeing memory, may do at any time."""
    for kernel in list(unfinished):
        kernel.future.result(timeout=100)


def install(patch):
    patch.setattr(dist, "ProcessGroupNCCL", Communicator, raising=False)
    patch.setattr(nccl, "serves", lambda device: True)

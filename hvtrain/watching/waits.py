"""Tell the watchdog when this rank waits inside Horovod, DDP or torch.distributed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hvtrain.comm.progress import Progress
from hvtrain.devices.patching import intercepted
from hvtrain.internals import DDP_FORWARD_START, after_this_backward

_REDUCTION = "the allreduce of gradients"
_TORCH_CALLS = (
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "reduce",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
)
# Each of Horovod's modules has its own name for the function in which all its calls block.
_HOROVOD_MODULES = {
    "horovod.torch.optimizer": _REDUCTION,
    "horovod.torch.functions": "a Horovod broadcast",
    "horovod.torch.mpi_ops": "a Horovod collective",
    "horovod.torch": "a Horovod collective",
}


class Waits:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._ddp_will_reduce = False
        self.ddp_synced: bool | None = None  # by this step's last pass through DDP, if it had one

    @contextmanager
    def marked(self) -> Iterator[None]:
        calls: list[tuple[Any, str, Callable[..., Any]]] = [
            (sys.modules[module], "synchronize", partial(self._wait, call))
            for module, call in _HOROVOD_MODULES.items()
            if hasattr(sys.modules.get(module), "synchronize")
        ]
        if torch.distributed.is_available():
            names = [name for name in _TORCH_CALLS if hasattr(torch.distributed, name)]
            calls += [(torch.distributed, name, partial(self._wait, name)) for name in names]
            calls += [(DistributedDataParallel, DDP_FORWARD_START, self._start_ddp)]
        with ExitStack() as stack:
            for owner, name, handler in calls:
                stack.enter_context(intercepted(owner, name, handler))
            yield

    @contextmanager
    def in_backward(self, losses: list[Any]) -> Iterator[None]:
        """DDP waits in a callback at the end of the pass. One that is queued first precedes it."""
        waiting = ExitStack()

        def begin_waiting() -> None:
            waiting.enter_context(self._progress.waiting(_REDUCTION, None))

        def queue(_: Any) -> None:
            after_this_backward(begin_waiting)

        node = None
        if losses and self._ddp_will_reduce:
            node = getattr(losses[0], "grad_fn", None)
        with waiting:
            if node is not None:
                waiting.enter_context(node.register_prehook(queue))
            yield

    def on_devices(self) -> AbstractContextManager[None]:
        """Under NCCL, DDP's wait for its peers is a wait for this rank's own devices."""
        if self._ddp_will_reduce:
            return self._progress.waiting(_REDUCTION, None)
        return nullcontext()

    def _start_ddp(self, start: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._ddp_will_reduce = ddp.require_backward_grad_sync
        if torch.is_grad_enabled():
            self.ddp_synced = self._ddp_will_reduce
        return self._wait("DDP's broadcast of buffers", start, ddp, *args, **kwargs)

    def _wait(self, call: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._progress.waiting_in is not None:  # one of hvtrain's own, which has its name
            return function(*args, **kwargs)
        with self._progress.waiting(call, None):
            return function(*args, **kwargs)

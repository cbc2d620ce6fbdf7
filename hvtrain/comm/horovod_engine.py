"""Collectives on Horovod, under its MPI or its Gloo controller."""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor

from hvtrain.comm.engine import Engine, Messenger, Ranks, Wait
from hvtrain.comm.mpi_messenger import MpiMessenger, start_mpi
from hvtrain.comm.polling import poll_until
from hvtrain.comm.torch_engine import GlooMessenger, join_gloo_beside
from hvtrain.errors import InputError


class HorovodEngine(Engine):
    name = "horovod"

    def __init__(self, expected_size: int, *, needs_groups: bool) -> None:
        # Without this, Open MPI's spinning starves ranks that share a core: 60 ms a call.
        os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        self._hvd = hvd = _import_horovod()
        if not hvd.is_initialized():
            if needs_groups:
                _prepare_for_stages()
            hvd.init(process_sets="dynamic" if needs_groups else None)
        self.rank, self.size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
        if self.size != expected_size:
            raise InputError(
                f"The launcher started {expected_size} ranks, but Horovod joined {self.size}, so "
                "they would train separately. Run `hvtrain install-horovod` with this launcher's "
                "MPI on the PATH, or launch with `horovodrun --gloo`."
            )
        self._sets = {tuple(range(self.size)): hvd.global_process_set}
        self._messenger: Messenger | None = None

    def add_group(self, ranks: Ranks) -> None:
        if ranks in self._sets:
            return
        if not os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS"):
            raise InputError(
                "One rank per stage needs Horovod's dynamic process sets. Call hvtrain.init() "
                "before hvd.init(), or use hvd.init(process_sets='dynamic')."
            )
        self._sets[ranks] = self._hvd.add_process_set(list(ranks))

    def allreduce(self, tensor: Tensor, name: str, ranks: Ranks) -> Wait:
        if tensor.is_cuda and not self._hvd.cuda_built():
            raise InputError(
                "This Horovod was built without CUDA. Install the CUDA toolkit and run "
                "`hvtrain install-horovod`, or launch with torchrun."
            )
        summed = tensor.float() if tensor.dtype == torch.bfloat16 else tensor  # Horovod has none
        handle = self._hvd.allreduce_async_(
            summed, name=name, op=self._hvd.Sum, process_set=self._sets[ranks]
        )

        def wait() -> None:
            self._finish(handle)
            if summed is not tensor:
                tensor.copy_(summed)

        return wait

    def broadcast(self, data: Tensor, root: int, ranks: Ranks) -> None:
        name = f"hvtrain.broadcast.{root}.{len(data)}"
        self._finish(self._hvd.broadcast_async_(data, root, name, process_set=self._sets[ranks]))

    def allgather(self, row: Tensor) -> Tensor:
        handle = self._hvd.allgather_async(row[None], name=f"hvtrain.allgather.{len(row)}")
        return self._finish(handle)

    def allgather_verdict(self, row: Tensor) -> Tensor:
        if isinstance(self._messenger, MpiMessenger):  # it need not wait for Horovod's next cycle
            return self._messenger.allgather(row)
        return self.allgather(row)

    def messenger(self) -> Messenger:
        if self._messenger is None and self._hvd.mpi_enabled():
            self._messenger = MpiMessenger()
        elif self._messenger is None:
            join_gloo_beside(self)
            self._messenger = GlooMessenger()
        return self._messenger

    def _finish(self, handle: int) -> Any:
        poll_until(lambda: self._hvd.poll(handle))
        return self._hvd.synchronize(handle)


def _prepare_for_stages() -> None:
    if not torch.cuda.is_available():
        # Each cycle of Horovod's thread interrupts one stage's work, and so every stage's.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "5")
    if "HOROVOD_GLOO_RENDEZVOUS_ADDR" not in os.environ:
        # Whichever starts MPI also ends it. Horovod would do so on all ranks as soon as one
        # exits, and a peer that is waiting for activations would crash.
        start_mpi()


def _import_horovod() -> Any:
    try:
        # With its extension missing, Horovod prints a warning and imports an empty shell.
        with contextlib.redirect_stdout(None):
            import horovod.torch as hvd
        if not hasattr(hvd, "init"):
            raise ImportError("its PyTorch extension was not built")
    except Exception as error:
        raise InputError(
            f"This job was started by horovodrun or mpirun, but Horovod does not load ({error}). "
            "Run `hvtrain install-horovod`, or launch with torchrun."
        ) from error
    return hvd

"""Collectives on Horovod, under its MPI or its Gloo controller."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hvtrain.comm.backends.base import PATIENCE, Backend, Ranks, Wait, Wire
from hvtrain.comm.backends.gloo import GlooGroup, GlooWire, join_torch
from hvtrain.comm.backends.mpi import MpiWire, mpi_allgather, own_communicator, start_mpi
from hvtrain.comm.polling import poll_until
from hvtrain.comm.progress import Progress
from hvtrain.comm.roll_call import horovod_store, roll_call
from hvtrain.errors import InputError

_MOST_WIDENED = 2  # bfloat16 tensors whose float32 copies are being summed at one time


class HorovodBackend(Backend):
    name = "horovod"

    def __init__(self, expected_size: int, progress: Progress, *, needs_groups: bool) -> None:
        # Without this, Open MPI's spinning starves ranks that share a core: 60 ms a call.
        os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        self._hvd = hvd = _import_horovod()
        if not hvd.is_initialized():
            os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", f"{PATIENCE.total_seconds():.0f}")
            if expected_size > 2:
                os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", "0")
            if {"HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_RANK"} <= os.environ.keys():
                roll_call(horovod_store(), int(os.environ["HOROVOD_RANK"]), expected_size, progress)
            if needs_groups:
                _prepare_for_stages()
                hvd.init(process_sets="dynamic")
            else:
                hvd.init()
        self.rank = hvd.rank()
        self.size = hvd.size()
        self.local_rank = hvd.local_rank()
        self.local_size = hvd.local_size()
        if self.size != expected_size:
            raise InputError(
                f"The launcher started {expected_size} ranks, but Horovod joined {self.size}, so "
                "they would train separately. Run `hvtrain install-horovod` with this launcher's "
                "MPI on the PATH, or launch with `horovodrun --gloo`."
            )
        self._sets = {tuple(range(self.size)): hvd.global_process_set}
        self.reduces_over_nccl = bool(hvd.nccl_built())
        self.has_mpi = hvd.mpi_enabled()
        self._fuses = os.environ.get("HOROVOD_FUSION_THRESHOLD") != "0"
        self._wires: Any = None  # MPI's communicator or Gloo's group for them
        self._widened = 0

    def add_group(self, ranks: Ranks) -> None:
        if ranks in self._sets:
            return
        if not os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS"):
            raise InputError(
                "One rank per stage needs Horovod's dynamic process sets. Call hvtrain.init() "
                "before hvd.init(), or use hvd.init(process_sets='dynamic')."
            )
        self._sets[ranks] = self._hvd.add_process_set(list(ranks))
        self.exit_ends_other_groups = True

    def allreduce(self, tensor: Tensor, name: str, ranks: Ranks) -> Wait:
        return self._sum(self._hvd.allreduce_async_, tensor, tensor, name, ranks)

    def reduce_scatter(self, rows: Tensor, name: str, ranks: Ranks) -> Wait:
        own = rows[ranks.index(self.rank), None]
        return self._sum(self._hvd.reducescatter_async, rows, own, name, ranks)

    def broadcast(self, data: Tensor, root: int, ranks: Ranks) -> None:
        name = f"hvtrain.broadcast.{root}.{len(data)}"
        self._finish(self._hvd.broadcast_async_(data, root, name, process_set=self._sets[ranks]))

    def allgather(self, row: Tensor, ranks: Ranks, *, agreed: bool) -> Tensor:
        is_plain = agreed and row.is_cpu and len(ranks) == self.size
        if is_plain and self.has_mpi and self._wires is not None:
            return mpi_allgather(self._wires, row)  # it need not wait for Horovod's next cycle
        name = f"hvtrain.allgather.{len(row)}"
        rows = self._finish(self._hvd.allgather_async(row[None], name, self._sets[ranks]), row)
        return _kept_for_this_stream(rows)

    def prepare_wires(self, open_store: Callable[[], Any]) -> None:
        if self._wires is None and self.has_mpi:
            self._wires = own_communicator()
        elif self._wires is None:
            if interface := os.environ.get("HOROVOD_GLOO_IFACE"):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            join_torch(
                "gloo", lambda: {"store": open_store(), "rank": self.rank, "world_size": self.size}
            )
            self._wires = GlooGroup()

    def wire(self, peer: int, tag: int) -> Wire:
        if self.has_mpi:
            return MpiWire(self._wires, peer, tag)
        return GlooWire(self._wires, peer, tag)

    def _sum(self, collective: Any, terms: Tensor, into: Tensor, name: str, ranks: Ranks) -> Wait:
        if terms.is_cuda and not self._hvd.cuda_built():
            raise InputError(
                "This Horovod was built without CUDA. Install the CUDA toolkit and run "
                "`hvtrain install-horovod`, or launch with torchrun."
            )
        begin = partial(collective, name=name, op=self._hvd.Sum, process_set=self._sets[ranks])
        # Horovod fuses the sums that chance to be waiting, and with three terms or more, an
        # element's place in the fused buffer decides how it is rounded. So they go one by one.
        must_go_alone = self._fuses and len(ranks) > 2
        has_no_room = terms.dtype == torch.bfloat16 and self._widened >= _MOST_WIDENED
        if must_go_alone or has_no_room:
            return lambda: self._start_sum(begin, terms, into)()
        return self._start_sum(begin, terms, into)

    def _start_sum(self, begin: Callable[[Tensor], int], terms: Tensor, into: Tensor) -> Wait:
        is_widened = terms.dtype == torch.bfloat16  # Horovod cannot sum that type
        if is_widened:
            terms = terms.float()
            self._widened += 1
        handle = begin(terms)

        def wait() -> None:
            result = self._finish(handle, into)
            self._widened -= is_widened
            if result is not into:
                into.copy_(_kept_for_this_stream(result))

        return wait

    def _finish(self, handle: int, tensor: Tensor | None = None) -> Any:
        def done() -> bool:
            if tensor is not None and tensor.is_cuda:
                torch.cuda.current_stream(tensor.device).query()  # raises if the device has failed
            return self._hvd.poll(handle)

        # Horovod's own wait would hold on after the job has ended, and run no signal handler.
        poll_until(done)
        return self._hvd.synchronize(handle)


def _kept_for_this_stream(rows: Tensor) -> Tensor:
    if rows.is_cuda:
        # Horovod's thread allocated them on the default stream, and would reuse their memory.
        rows.record_stream(torch.cuda.current_stream(rows.device))
    return rows


def _prepare_for_stages() -> None:
    if not torch.cuda.is_available():
        # Each cycle of Horovod's thread interrupts one stage's work, and so every stage's.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "5")
    if "HOROVOD_GLOO_RENDEZVOUS_ADDR" not in os.environ:
        # Whichever starts MPI also ends it. Horovod would do so on all ranks as soon as one
        # exits, and a peer that is waiting for activations would crash.
        start_mpi(first=True)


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

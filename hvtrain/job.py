"""The job: this process's place among the ranks, however they were launched."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hvtrain.comm.backends.base import Backend
from hvtrain.comm.backends.horovod import HorovodBackend
from hvtrain.comm.backends.torch_distributed import TorchBackend
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.progress import Progress
from hvtrain.control.joining import watch_job, watch_joining
from hvtrain.data.loader import Loader
from hvtrain.devices.choose import share_of_gpus
from hvtrain.errors import InputError, require_count, require_timeout
from hvtrain.internals import has_context
from hvtrain.report import note_tensor_ranks

_MPI_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Job:
    """Made by `hvtrain.init`. Each `stages * tensor_parallel` consecutive ranks hold a replica.

    Attributes:
        rank, size, local_rank: This process among all, and on its host.
        stage, stages: Its place along its replica's pipeline.
        tensor_rank, tensor_parallel: Its place among the ranks that divide that stage.
        replica, replicas: That replica's place among all.
        engine: "horovod", "torch" or "local".
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.engine = mesh.backend.name
        self.rank = mesh.rank
        self.size = mesh.size
        self.local_rank = mesh.backend.local_rank
        self.stage = mesh.here.stage
        self.stages = mesh.stages
        self.tensor_rank = mesh.here.tensor_rank
        self.tensor_parallel = mesh.tensor_ranks
        self.replica = mesh.here.replica
        self.replicas = mesh.replicas

    def loader(
        self, dataset: Any, batch_size: int, shuffle: bool = False, **options: Any
    ) -> Loader:
        """This replica's share of each batch, each example once an epoch. Every rank calls this.

        Args:
            dataset: The whole of it, map-style or iterable.
            batch_size: The examples of all replicas together.
            shuffle: Whether each epoch has a new order.
            options: `DataLoader`'s, such as `collate_fn` and `num_workers`.
        """
        return Loader(self.mesh, dataset, batch_size, shuffle, options)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON `value`, in rank order. Every rank calls this."""
        return self.mesh.world.gather(value)

    def barrier(self) -> None:
        """Wait for every rank."""
        self.mesh.world.barrier()

    def share(self, value: Any) -> Any:
        """The tensor or JSON `value` that this replica's last stage holds. All ranks call this."""
        if self.stages == 1:
            return value
        is_tensor = isinstance(value, Tensor)
        offer = [[str(value.dtype), list(value.shape)], None] if is_tensor else [None, value]
        offers = self.gather(offer if self.stage == self.stages - 1 else None)
        for last in self.mesh.select(stage=self.stages - 1, tensor_rank=0):
            layout, offered = offers[last]
            if layout is not None:
                dtype = getattr(torch, layout[0].removeprefix("torch."))
                offered = value if last == self.rank else torch.empty(layout[1], dtype=dtype)
                self.mesh.world.broadcast([offered], last)
            if last in self.mesh.own_replica.ranks:
                result = offered
        return result

    def busy(self) -> AbstractContextManager[None]:
        """Exempt long work, for which other ranks wait, from being taken for a hang."""
        return self.mesh.progress.busy()

    def __repr__(self) -> str:
        divided = ""
        if self.tensor_parallel > 1:
            divided = f"tensor_rank={self.tensor_rank}, tensor_parallel={self.tensor_parallel}, "
        return (
            f"Job(rank={self.rank}, size={self.size}, stage={self.stage}, stages={self.stages}, "
            f"{divided}replica={self.replica}, replicas={self.replicas}, engine={self.engine!r})"
        )


_job: Job | None = None


def init(stages: int = 1, *, tensor_parallel: int = 1, timeout: float | None = None) -> Job:
    """Join the job that horovodrun, mpirun or torchrun started, or run alone.

    Args:
        stages: How many ranks a replica's pipeline runs through. Pipelines made afterwards use
            the layout of the latest call.
        tensor_parallel: How many neighbouring ranks divide each stage's matrices between them.
        timeout: Seconds without progress after which the job is ended, from this call on.
    """
    global _job
    require_count("stages", stages)
    require_count("tensor_parallel", tensor_parallel)
    require_timeout(timeout)
    if _job is None:
        with watch_joining(progress := Progress(), timeout):
            backend = _start_backend(stages * tensor_parallel, progress)
            mesh = Mesh(backend, stages, progress, tensor_parallel)
        _share_the_host(mesh.backend)
    elif (_job.stages, _job.tensor_parallel) != (stages, tensor_parallel):
        mesh = Mesh(_job.mesh.backend, stages, _job.mesh.progress, tensor_parallel)
    else:
        mesh = _job.mesh
    if _job is None or timeout is not None:
        watch_job(mesh, timeout)
    if _job is None or mesh is not _job.mesh:
        for name, own in {"stages": stages, "tensor_parallel": tensor_parallel}.items():
            if len(asked := sorted(set(mesh.world.gather(own)))) > 1:
                raise InputError(f"All ranks must call hvtrain.init alike, but {name}={asked}.")
        note_tensor_ranks(mesh.tensor_groups())
        _job = Job(mesh)
    return _job


def current_job() -> Job:
    return _job or init()


def find_launcher(environ: Mapping[str, str]) -> tuple[str, int]:
    """The engine that the launcher calls for, and the number of ranks that it started."""
    if "HOROVOD_SIZE" in environ:
        return "horovod", int(environ["HOROVOD_SIZE"])
    # Before MPI's variables, because srun and mpirun may have started torchrun.
    if all(name in environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return "torch", int(environ["WORLD_SIZE"])
    for name in _MPI_SIZE_VARIABLES:
        if name in environ and (int(environ[name]) > 1 or name.startswith("OMPI")):
            return "horovod", int(environ[name])
    return "local", 1


def _start_backend(ranks_of_a_replica: int, progress: Progress) -> Backend:
    name, size = find_launcher(os.environ)
    if name == "horovod":
        return HorovodBackend(size, progress, needs_groups=ranks_of_a_replica > 1)
    if name == "torch" or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return TorchBackend(progress)
    return Backend()


def _share_the_host(backend: Backend) -> None:
    if backend.local_size == 1:
        return
    # horovodrun sets no thread count, so each rank would start a thread for every core.
    if "OMP_NUM_THREADS" not in os.environ:
        fair = max(1, (os.cpu_count() or 1) // backend.local_size)
        torch.set_num_threads(min(fair, torch.get_num_threads()))
    # Otherwise every rank's first pinned buffer opens a context on GPU 0.
    gpus = share_of_gpus(torch.cuda.device_count(), backend.local_rank, backend.local_size)
    if gpus and not _has_chosen_a_gpu():
        torch.cuda.set_device(gpus[0])


def _has_chosen_a_gpu() -> bool:
    """A mere question, such as whether bfloat16 is supported, starts CUDA but opens no context."""
    return torch.cuda.is_initialized() and has_context(torch.cuda.current_device())

"""The job: this process's place among the ranks, however they were launched."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hvtrain.comm.engine import Engine, LocalEngine, Ranks
from hvtrain.comm.exchange import broadcast_tensors, gather_bytes, gather_json
from hvtrain.comm.horovod_engine import HorovodEngine
from hvtrain.comm.progress import Progress
from hvtrain.comm.torch_engine import TorchEngine
from hvtrain.devices.choose import share_of_gpus
from hvtrain.errors import InputError, require_count, shared

_MPI_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Job:
    """Made by `hvtrain.init`. Each `stages` consecutive ranks hold one replica of the model."""

    def __init__(self, engine: Engine, stages: int) -> None:
        if engine.size % stages:
            raise InputError(
                f"stages={stages} needs a multiple of {stages} ranks, but this job has "
                f"{engine.size}. Launch with `horovodrun -np {stages}`, or keep all stages in "
                f"each rank with Pipeline(model, stages={stages})."
            )
        self._engine = engine
        self._progress = Progress()
        self.engine = engine.name
        self.rank, self.size, self.local_rank = engine.rank, engine.size, engine.local_rank
        self.stages, self.replicas = stages, engine.size // stages
        self.replica, self.stage = divmod(self.rank, stages)
        if len(asked := set(self.gather(stages))) > 1:
            raise InputError(f"All ranks must call hvtrain.init alike, but stages={sorted(asked)}.")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order. Every rank calls this."""
        with self._progress.collective("gather"):
            return gather_json(self._engine, value)

    def barrier(self) -> None:
        with self._progress.collective("barrier"):
            gather_bytes(self._engine, b"\0")

    def share(self, value: Any) -> Any:
        """The tensor or JSON value that this replica's last stage holds. Every rank calls this."""
        if self.stages == 1:
            return value
        is_tensor = isinstance(value, Tensor)
        offer = [[str(value.dtype), list(value.shape)], None] if is_tensor else [None, value]
        offers = self.gather(offer if self.stage == self.stages - 1 else None)
        for last in range(self.stages - 1, self.size, self.stages):
            layout, offered = offers[last]
            if layout is not None:
                dtype = getattr(torch, layout[0].removeprefix("torch."))
                offered = value if last == self.rank else torch.empty(layout[1], dtype=dtype)
                self._broadcast([offered], last, tuple(range(self.size)))
            if last // self.stages == self.replica:
                result = offered
        return result

    def busy(self) -> AbstractContextManager[None]:
        """Exempt long work, for which other ranks wait, from being taken for a hang."""
        return self._progress.busy()

    def _broadcast(self, tensors: list[Tensor], root: int, ranks: Ranks) -> None:
        with self._progress.collective("broadcast", ranks):
            broadcast_tensors(self._engine, tensors, root, ranks)

    def _ranks_holding(self, stages: Iterable[int]) -> Ranks:
        places = {stage % self.stages for stage in stages}
        return tuple(rank for rank in range(self.size) if rank % self.stages in places)

    def _ranks_of_replica(self, replica: int) -> Ranks:
        return tuple(range(replica * self.stages, (replica + 1) * self.stages))

    def _add_groups(self, stage_lists: Iterable[Iterable[int]]) -> None:
        """One group for the holders of each list of stages, and one for each replica."""
        if self.stages == 1:
            return
        groups = {self._ranks_holding(stages) for stages in set(map(tuple, stage_lists))}
        groups |= {self._ranks_of_replica(replica) for replica in range(self.replicas)}
        with self._progress.collective("making groups"):
            for ranks in sorted(group for group in groups if len(group) > 1):
                self._engine.add_group(ranks)

    def _from_first_rank(self, compute: Callable[[], Any]) -> Any:
        """Rank 0's result on every rank. Its bad input is every rank's."""
        value = problem = None
        if self.rank == 0:
            try:
                with self.busy():
                    value = compute()
            except InputError as error:
                problem = str(error)
        value, problem = self.gather([value, problem])[0]
        if problem is not None:
            raise shared(InputError(problem))
        return value

    def _require_agreement(self, settings: dict[str, Any]) -> None:
        digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
        if len(set(self.gather(digest))) == 1:
            return
        first, *others = self.gather(settings)
        difference = next(
            (
                f"{key}: rank 0 has {first.get(key)}, and rank {rank} has {other.get(key)}"
                for rank, other in enumerate(others, 1)
                for key in first | other
                if first.get(key) != other.get(key)
            ),
            "the order of their parameters",
        )
        message = f"The ranks disagree on {difference}. All must build the same model and options."
        raise shared(InputError(message))

    def __repr__(self) -> str:
        return (
            f"Job(rank={self.rank}, size={self.size}, stage={self.stage}, stages={self.stages}, "
            f"replica={self.replica}, replicas={self.replicas}, engine={self.engine!r})"
        )


_job: Job | None = None


def init(stages: int = 1) -> Job:
    """Join the job that horovodrun, mpirun or torchrun started, or run alone.

    With `stages=N`, each N consecutive ranks hold one replica, a stage each. Pipelines made
    afterwards use the layout of the latest call.
    """
    global _job
    require_count("stages", stages)
    if _job is None:
        engine = _start_engine(stages)
        _share_the_host(engine)
        _job = Job(engine, stages)
    elif _job.stages != stages:
        progress = _job._progress
        _job = Job(_job._engine, stages)
        _job._progress = progress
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


def _start_engine(stages: int) -> Engine:
    name, size = find_launcher(os.environ)
    if name == "horovod":
        return HorovodEngine(size, needs_groups=stages > 1)
    if name == "torch" or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return TorchEngine()
    return LocalEngine()


def _share_the_host(engine: Engine) -> None:
    if engine.local_size == 1:
        return
    # horovodrun sets no thread count, so each rank would start a thread for every core.
    if "OMP_NUM_THREADS" not in os.environ:
        fair = max(1, (os.cpu_count() or 1) // engine.local_size)
        torch.set_num_threads(min(fair, torch.get_num_threads()))
    # Otherwise every rank's first pinned buffer opens a context on GPU 0.
    gpus = share_of_gpus(torch.cuda.device_count(), engine.local_rank, engine.local_size)
    if gpus and not torch.cuda.is_initialized():
        torch.cuda.set_device(gpus[0])

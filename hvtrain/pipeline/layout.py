"""Check a Pipeline's arguments, and settle how many workers and stages they mean."""

from collections.abc import Sequence
from typing import NamedTuple

from hvtrain.comm.job import Job
from hvtrain.devices.choose import DeviceName, default_devices, make_workers
from hvtrain.devices.worker import Worker
from hvtrain.errors import InputError, require_count
from hvtrain.pipeline.schedules import build_schedule
from hvtrain.pipeline.timeline import simulate

_DEFAULT_CHUNKS = 2  # stages for each worker under the interleaved schedule


class Layout(NamedTuple):
    workers: dict[int, Worker]  # of this rank's stages
    worker_count: int  # of the whole replica
    stages: int


def lay_out(
    job: Job,
    devices: Sequence[DeviceName] | None,
    wanted: int | None,
    split: Sequence[str] | None,
    schedule: str,
) -> Layout:
    chunks = _DEFAULT_CHUNKS if schedule == "interleaved" else 1
    if wanted is not None:
        require_count("stages", wanted)
    if devices is None:
        count = wanted or (None if split is None else max(1, (len(split) + 1) // chunks))
        local_size = job._engine.local_size
        devices = default_devices(1 if job.stages > 1 else count, job.local_rank, local_size)
    own = make_workers(devices)
    if job.stages > 1 and len(own) > 1:
        raise InputError(
            f"After hvtrain.init(stages={job.stages}) each rank drives one device, but "
            f"devices={devices!r}. Name this rank's device alone, or leave `devices` out."
        )
    worker_count = job.stages * len(own)
    if wanted not in (None, worker_count):
        raise InputError(f"stages={wanted}, but a replica has {worker_count} device(s). Drop one.")
    stages = count_stages(worker_count, split, schedule)
    local = range(job.stage, stages, job.stages)
    return Layout({stage: own[stage % len(own)] for stage in local}, worker_count, stages)


def count_stages(workers: int, split: Sequence[str] | None, schedule: str) -> int:
    if split is None:
        return workers * (_DEFAULT_CHUNKS if schedule == "interleaved" else 1)
    stages = len(split) + 1
    if stages != workers and not (schedule == "interleaved" and stages % workers == 0):
        raise InputError(
            f"split={list(split)!r} makes {stages} stage(s) for {workers} device(s). Give "
            f"{workers - 1} name(s); only schedule='interleaved' takes several stages for each."
        )
    return stages


def recomputed_stages(recompute: bool | Sequence[int], stages: int) -> set[int]:
    if isinstance(recompute, bool):
        return set(range(stages)) if recompute else set()
    listed = isinstance(recompute, list | tuple | set | range)
    if not listed or not all(type(stage) is int and 0 <= stage < stages for stage in recompute):
        raise InputError(
            f"recompute={recompute!r} must be True, False or a list of stages below {stages}."
        )
    return set(recompute)


def microbatches_held(
    schedule: str, workers: int, stages: int, microbatches: int, recomputed: set[int]
) -> list[int]:
    peaks = simulate(build_schedule(schedule, workers, stages, microbatches)).peak_activations()
    return [1 if stage in recomputed else peaks[stage] for stage in range(stages)]

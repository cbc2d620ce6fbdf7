"""Check a Pipeline's arguments, and settle how many workers and stages they mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hvtrain.comm.grid import Grid
from hvtrain.comm.mesh import Mesh
from hvtrain.devices.choose import DeviceName, default_devices, make_workers
from hvtrain.devices.worker import Worker
from hvtrain.errors import InputError, require_count
from hvtrain.pipeline.schedule import interleaved
from hvtrain.pipeline.schedule.actions import Schedule
from hvtrain.pipeline.schedule.timeline import simulate


@dataclass(frozen=True)
class Layout:
    schedule: Schedule
    stages: int
    recomputed: set[int]
    worker_count: int  # of the whole replica
    grid: Grid  # a replica has one rank, or one for each worker
    workers: dict[int, Worker]  # of this rank's stages

    @property
    def cuts_forward(self) -> bool:
        """Whether a micro-batch's forward pass may have to wait between two stages."""
        return self.grid.stages > 1 or self.schedule.name not in ("gpipe", "1f1b")

    @property
    def laps(self) -> int:
        """How often the stages go round the devices in the same order."""
        if self.schedule.takes_any_multiple:
            return self.stages // self.worker_count
        return 1

    def with_laps(self, laps: int) -> "Layout":
        """On the same devices. For a layout whose stages lie where those of "interleaved" do."""
        count = self.worker_count
        stages = range(laps * count)
        return replace(
            self,
            schedule=interleaved.SCHEDULE,
            stages=len(stages),
            recomputed={stage for stage in stages if stage % self.stages in self.recomputed},
            workers={s: self.workers[s % count] for s in stages if s % count in self.workers},
        )

    def holder_of(self, stage: int) -> int:
        """Which of a replica's ranks holds it, as a `Place` counts them."""
        return self.schedule.worker_of(stage, self.worker_count) % self.grid.stages

    def rank_of(self, stage: int, beside: int) -> int:
        """The rank that holds the stage, in the replica of the rank `beside`."""
        place = self.grid.place_of(beside)
        return self.grid.rank_at(place._replace(stage=self.holder_of(stage)))

    def distinct_workers(self) -> list[Worker]:
        """In the order of their devices, so the last stage's comes last."""
        by_number = {}
        for stage, worker in self.workers.items():
            by_number[self.schedule.worker_of(stage, self.worker_count)] = worker
        return [by_number[number] for number in sorted(by_number)]


def lay_out(
    mesh: Mesh,
    devices: Sequence[DeviceName] | None,
    wanted: int | None,
    split: Sequence[str] | None,
    schedule: Schedule,
    recompute: bool | Sequence[int],
) -> Layout:
    if wanted is not None:
        require_count("stages", wanted)
    if devices is None:
        count = wanted  # None takes this rank's whole share
        if mesh.own_replica.size > 1:
            count = 1
        elif wanted is None and split is not None:
            count = max(1, (len(split) + 1) // schedule.stages_per_worker)
        devices = default_devices(count, mesh.backend.local_rank, mesh.backend.local_size)
    own = make_workers(devices)
    if mesh.own_replica.size > 1 and len(own) > 1:
        asked = f"stages={mesh.stages}"
        if mesh.tensor_ranks > 1:
            asked += f", tensor_parallel={mesh.tensor_ranks}"
        raise InputError(
            f"After hvtrain.init({asked}) each rank drives one device, but "
            f"devices={devices!r}. Name this rank's device alone, or leave `devices` out."
        )
    count = mesh.stages * len(own)
    if wanted not in (None, count):
        raise InputError(f"stages={wanted}, but a replica has {count} device(s). Drop one.")
    stages = count_stages(count, split, schedule)
    workers = {}
    for stage in range(stages):
        number = schedule.worker_of(stage, count)
        if number % mesh.stages == mesh.here.stage:
            workers[stage] = own[number % len(own)]
    recomputed = recomputed_stages(recompute, stages)
    return Layout(schedule, stages, recomputed, count, mesh, workers)


def count_stages(workers: int, split: Sequence[str] | None, schedule: Schedule) -> int:
    usual = workers * schedule.stages_per_worker
    if split is None:
        return usual
    stages = len(split) + 1
    if stages != usual and not (schedule.takes_any_multiple and stages % workers == 0):
        raise InputError(
            f"split={split!r} makes {stages} stage(s) for {workers} device(s). Give {usual - 1} "
            f"name(s): schedule={schedule.name!r} has {schedule.stages_per_worker} for each."
        )
    return stages


def recomputed_stages(recompute: bool | Sequence[int], stages: int) -> set[int]:
    if isinstance(recompute, bool):
        if recompute:
            return set(range(stages))
        return set()
    listed = isinstance(recompute, list | tuple | set | range)
    if not listed or not all(type(stage) is int and 0 <= stage < stages for stage in recompute):
        raise InputError(
            f"recompute={recompute!r} must be True, False or a list of stages below {stages}."
        )
    return set(recompute)


def microbatches_held(
    schedule: Schedule, workers: int, stages: int, microbatches: int, recomputed: set[int]
) -> list[int]:
    peaks = simulate(schedule.build(workers, stages, microbatches)).peak_activations()
    return [1 if stage in recomputed else peaks[stage] for stage in range(stages)]

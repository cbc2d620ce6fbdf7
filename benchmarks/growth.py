"""How hvtrain's own time and memory grow with ten times the work, and the modelled bubble."""

import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import hvtrain
from benchmarks.workload import loss_fn, own_device, sgd
from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.pipeline.schedule.lowering import lower
from hvtrain.pipeline.schedule.timeline import simulate

STAGES, REPEATS = 4, 7
# Tiny layers, so that a step's time is overhead. Ten times the parameters is 3.16 times the width.
SMALL = {"layers": 100, "microbatches": 8, "width": 8}
PAIRS = {
    "layers": (SMALL, SMALL | {"layers": 1000}),
    "micro-batches": (SMALL | {"layers": 8}, SMALL | {"layers": 8, "microbatches": 80}),
    "parameters": (SMALL | {"layers": 8, "width": 256}, SMALL | {"layers": 8, "width": 810}),
}


def growth(kind: str) -> dict[str, dict[str, list[float]]]:
    """For each thing that grows tenfold: each cost, before and after."""
    torch.set_num_threads(1)
    found = {}
    for name, pair in PAIRS.items():
        small, large = (_costs(kind, **sizes) for sizes in pair)
        found[name] = {cost: [small[cost], large[cost]] for cost in small}
    return found


def modelled_bubbles() -> dict[int, dict[str, float]]:
    """The idle share with four micro-batches a device. No device is involved."""

    def bubble(name: str, devices: int) -> float:
        stages = devices * SCHEDULES[name].stages_per_worker
        return simulate(SCHEDULES[name].build(devices, stages, 4 * devices)).bubble

    return {n: {name: bubble(name, n) for name in SCHEDULES} for n in (2, 4, 8, 16, 32, 64)}


def _costs(kind: str, layers: int, microbatches: int, width: int) -> dict[str, float]:
    device = own_device(kind)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    batch = torch.randn(2, microbatches, width, device=device)

    def plan() -> hvtrain.Pipeline:
        timeline = simulate(SCHEDULES["1f1b"].build(STAGES, STAGES, microbatches))
        lower(timeline.spans, STAGES, (), reduces=True)
        return hvtrain.Pipeline(model, [device] * STAGES, microbatches=microbatches)

    def trained() -> hvtrain.Trainer:
        trainer = hvtrain.Trainer(plan(), sgd(model.parameters()), loss_fn)
        trainer.step(*batch)
        return trainer

    trainer = trained()
    step = _median_seconds(lambda: trainer.step(*batch))
    return {"planning s": _median_seconds(plan), "step s": step, "memory MB": _peak(trained) / 1e6}


def _median_seconds(work: Callable[[], Any]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(REPEATS))


def _peak(work: Callable[[], Any]) -> int:
    """The most that `work` holds in Python objects, plus the most that it holds in tensors."""
    gc.collect()
    tracemalloc.start()
    work()
    objects = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = tensors = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        tensors = max(tensors, held)
    return objects + tensors

"""Who races whom, and the ratios that are drawn from each race."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.pipelines import PEER_SCHEDULES
from benchmarks.race import Contender
from hvtrain.pipeline.schedules import build_schedule
from hvtrain.pipeline.timeline import simulate

Seconds = dict[str, list[float]]
SCHEDULE, MICROBATCHES = "zero-bubble", 8
OVER_GLOO = "hvtrain 1f1b, Gloo"


class Measure(NamedTuple):
    name: str
    against: str
    ratios: list[float]  # one for each round
    target: float | None = None
    higher_is_better: bool = False


class Race(NamedTuple):
    contenders: list[Contender]
    rounds: int
    steps: int  # in each round
    measures: Callable[[Seconds], list[Measure]]
    tolerance: float = 1e-4  # of the contenders' losses


def _over(seconds: Seconds, name: str, other: str, factor: float = 1.0) -> list[float]:
    return [a / (b * factor) for a, b in zip(seconds[name], seconds[other], strict=True)]


def _fastest_peer(seconds: Seconds) -> str:
    peers = [name for name in seconds if name in PEER_SCHEDULES]
    return min(peers, key=lambda name: statistics.median(seconds[name]))


def _pipelines(work: dict[str, object], ours: list[str], peers: tuple[str, ...]) -> list[Contender]:
    entries = [
        *((f"hvtrain {name}", "ours", "horovodrun", name) for name in ours),
        (OVER_GLOO, "ours", "torchrun", "1f1b"),
        *((name, "peer", "torchrun", name) for name in peers),
    ]
    return [
        Contender(name, f"pipelines:{builder}", launcher, work | {"schedule": schedule})
        for name, builder, launcher, schedule in entries
    ]


def _pipeline_measures(seconds: Seconds) -> list[Measure]:
    peer, measures = _fastest_peer(seconds), []
    for schedule in (SCHEDULE, "1f1b"):
        ours, judged = f"hvtrain {schedule}", schedule == SCHEDULE
        stretch = 1 / (1 - simulate(build_schedule(schedule, 2, 2, MICROBATCHES)).bubble)
        name = f"Pipeline step, {schedule}"
        over_bound = _over(seconds, ours, "compute alone", stretch)
        measures += [
            Measure(name, f"torch's {peer}", _over(seconds, ours, peer), 0.9 if judged else None),
            Measure(name, "compute plus bubble", over_bound, 1.05 if judged else None),
        ]
    over_gloo = _over(seconds, OVER_GLOO, peer)
    return [*measures, Measure("Pipeline step, 1f1b over Gloo", f"torch's {peer}", over_gloo)]


def _host_measures(seconds: Seconds) -> list[Measure]:
    peer = _fastest_peer(seconds)
    name, against = "Host time per action", f"torch's {peer}"
    return [
        Measure(name, against, _over(seconds, "hvtrain 1f1b", peer), 0.5),
        Measure(f"{name}, over Gloo", against, _over(seconds, OVER_GLOO, peer)),
    ]


def _replica_measures(seconds: Seconds) -> list[Measure]:
    return [
        Measure("Data-parallel step", peer, _over(seconds, "hvtrain", peer), target)
        for peer, target in (("hvd.DistributedOptimizer", 0.7), ("DDP", 0.95))
    ]


def _tracing_measures(seconds: Seconds) -> list[Measure]:
    return [
        Measure(f'trace="stage", {name}', 'trace="off"', _over(seconds, name, f"{name} off"), 1.02)
        for name in ("2 stages", "2 replicas")
    ]


def _loop_measures(seconds: Seconds) -> list[Measure]:
    return [
        Measure(name, "the plain loop", _over(seconds, name, "plain"), target)
        for name, target in (("watch", 1.05), ('trace="module"', 1.1), ("detect_anomaly", None))
    ]


def _gpt2_measures(seconds: Seconds) -> list[Measure]:
    return [Measure("Unmodified GPT-2, split", "unsplit", _over(seconds, "split", "unsplit"), 1.05)]


def _uniter_measures(seconds: Seconds) -> list[Measure]:
    ratios = _over(seconds, "textbook", "hvtrain")
    return [Measure("UNITER VQA, examples a second", "the textbook form", ratios, 1.4, True)]


_HEAVY = {"model": "transformer", "examples": 32, "microbatches": MICROBATCHES}
_TRIVIAL = {"model": "trivial", "examples": 64, "microbatches": 64}
_TRACED = _HEAVY | {"schedule": "1f1b"}

RACES = {
    "pipeline": Race(
        [
            *_pipelines(_HEAVY, [SCHEDULE, "1f1b"], PEER_SCHEDULES),
            Contender("compute alone", "pipelines:compute_alone", "torchrun", _HEAVY, False),
        ],
        21,
        1,
        _pipeline_measures,
    ),
    "replicas": Race(
        [
            Contender("hvtrain", "replicas:ours", "horovodrun"),
            Contender("hvd.DistributedOptimizer", "replicas:horovod", "horovodrun"),
            Contender("DDP", "replicas:ddp", "torchrun"),
        ],
        41,
        2,
        _replica_measures,
    ),
    "tracing": Race(
        [
            Contender("2 stages", "pipelines:ours", "horovodrun", _TRACED),
            Contender("2 stages off", "pipelines:ours", "horovodrun", _TRACED | {"trace": "off"}),
            Contender("2 replicas", "replicas:ours", "horovodrun", {}, False),
            Contender("2 replicas off", "replicas:ours", "horovodrun", {"trace": "off"}, False),
        ],
        51,
        1,
        _tracing_measures,
    ),
    "loop": Race(
        [
            Contender("plain", "one_process:loop"),
            Contender("watch", "one_process:loop", options={"checks": "watch"}),
            Contender('trace="module"', "one_process:loop", options={"checks": "module"}),
            Contender("detect_anomaly", "one_process:loop", options={"checks": "detect_anomaly"}),
        ],
        15,
        1,
        _loop_measures,
    ),
    "gpt2": Race(
        [
            Contender("split", "one_process:gpt2", options={"split": True}),
            Contender("unsplit", "one_process:gpt2", options={"split": False}),
        ],
        17,
        1,
        _gpt2_measures,
    ),
    "host": Race(_pipelines(_TRIVIAL, ["1f1b"], ("GPipe", "1F1B")), 41, 5, _host_measures),
    "uniter": Race(
        [
            Contender("hvtrain", "uniter:ours", is_short=False),
            Contender("textbook", "uniter:textbook", is_short=False),
        ],
        5,
        1,
        _uniter_measures,
        tolerance=0.1,  # each draws its own dropout masks
    ),
}

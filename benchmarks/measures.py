"""Who races whom, and the ratios that are drawn from each race."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.pipelines import PEER_SCHEDULES
from benchmarks.race import Contender
from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.pipeline.schedule.timeline import simulate

Seconds = dict[str, list[float]]
SCHEDULE, MICROBATCHES = "zbv", 8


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
        *((f"hvtrain {name}, Gloo", "ours", "torchrun", name) for name in ours),
        (f"hvtrain {ours[0]}, MPI", "ours", "horovodrun", ours[0]),
        *((name, "peer", "torchrun", name) for name in peers),
    ]
    return [
        Contender(name, f"pipelines:{builder}", launcher, work | {"schedule": schedule})
        for name, builder, launcher, schedule in entries
    ]


def _pipeline_measures(seconds: Seconds) -> list[Measure]:
    best, ours = _fastest_peer(seconds), f"hvtrain {SCHEDULE}, Gloo"
    bubble = simulate(SCHEDULES[SCHEDULE].build(2, 4, MICROBATCHES)).bubble
    name, bound = (
        f"Pipeline step, {SCHEDULE}",
        _over(seconds, ours, "compute alone", 1 / (1 - bubble)),
    )
    return [
        Measure(name, "torch's 1F1B", _over(seconds, ours, "1F1B"), 0.95),
        Measure(name, f"torch's fastest, {best}", _over(seconds, ours, best), 1.0),
        Measure(name, "compute plus bubble", bound),
        Measure(
            f"{name}, over MPI", f"torch's {best}", _over(seconds, f"hvtrain {SCHEDULE}, MPI", best)
        ),
        Measure(
            "Pipeline step, 1f1b", "torch's 1F1B", _over(seconds, "hvtrain 1f1b, Gloo", "1F1B")
        ),
    ]


def _host_measures(seconds: Seconds) -> list[Measure]:
    name, against = "Host time per action", "torch's 1F1B"
    return [
        Measure(name, against, _over(seconds, "hvtrain 1f1b, Gloo", "1F1B"), 1.0),
        Measure(f"{name}, over MPI", against, _over(seconds, "hvtrain 1f1b, MPI", "1F1B")),
    ]


def _replica_measures(seconds: Seconds) -> list[Measure]:
    horovod = "hvd.DistributedOptimizer"
    return [
        Measure("Data-parallel step", "DDP", _over(seconds, "hvtrain, Gloo", "DDP"), 1.0),
        Measure("Data-parallel step, over MPI", horovod, _over(seconds, "hvtrain, MPI", horovod)),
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


def _llama_measures(seconds: Seconds) -> list[Measure]:
    ratios = _over(seconds, "unmodified", "sequence")
    return [Measure("Unmodified Llama, 2 ranks", "a layer sequence", ratios, 1.05)]


def _tensor_parallel_measures(seconds: Seconds) -> list[Measure]:
    name, peer = "Llama on 2 tensor ranks", "transformers' tp_size=2"
    return [
        Measure(name, peer, _over(seconds, "hvtrain", "tp_size=2"), 1.0),
        Measure(f"{name}, horovodrun", peer, _over(seconds, "hvtrain, horovodrun", "tp_size=2")),
    ]


def _generation_measures(seconds: Seconds) -> list[Measure]:
    return [Measure("Generation, 2 ranks", "one process", _over(seconds, "2 ranks", "1 process"))]


def _sharding_measures(seconds: Seconds) -> list[Measure]:
    return [Measure("Sharded AdamW", "unsharded", _over(seconds, "sharded", "unsharded"), 1.05)]


def memory_measures(peaks: dict[str, list[int]]) -> list[Measure]:
    ratio = max(peaks["split"]) / peaks["plain"][0]
    return [Measure("Llama, 4 ranks: the largest peak memory", "one process", [ratio] * 2, 0.35)]


def _uniter_measures(seconds: Seconds) -> list[Measure]:
    ratios = _over(seconds, "textbook", "hvtrain")
    return [Measure("UNITER VQA, examples a second", "the textbook form", ratios, 1.4, True)]


def _finetune(name: str, peers: dict[str, float | None], **work: bool) -> Race:
    """`peers` gives each one's target. They are few in a race, since each job takes gigabytes."""
    contenders = [Contender("hvtrain", "finetune:ours", "torchrun", work, is_short=False)]
    for peer in peers:
        builder, options = _FINETUNE_PEERS[peer]
        contenders.append(Contender(peer, builder, "torchrun", options | work, is_short=False))

    def measures(seconds: Seconds) -> list[Measure]:
        return [Measure(name, peer, _over(seconds, "hvtrain", peer), peers[peer]) for peer in peers]

    return Race(contenders, 11, 1, measures, tolerance=1e-3)


_FINETUNE_PEERS = {
    "FSDP2, padded": ("finetune:fsdp2", {"padded": True}),
    "FSDP2, flat": ("finetune:fsdp2", {}),
    "DDP, flat": ("finetune:ddp", {}),
    "ZeRO-2, flat": ("finetune:zero2", {}),
}
_HEAVY = {"model": "transformer", "examples": 32, "microbatches": MICROBATCHES}
_TRIVIAL = {"model": "trivial", "examples": 64, "microbatches": 64}
_TRACED = _HEAVY | {"schedule": "1f1b"}

RACES = {
    "finetune-fsdp2": _finetune("A fine-tune", {"FSDP2, padded": 0.45, "FSDP2, flat": 0.85}),
    "finetune-ddp": _finetune("A fine-tune", {"DDP, flat": 1.0}),
    "finetune-zero2": _finetune("A fine-tune", {"ZeRO-2, flat": None}),
    "finetune-even": _finetune("A fine-tune with no padding", {"FSDP2, padded": 1.0}, even=True),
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
            Contender("hvtrain, Gloo", "replicas:ours", "torchrun"),
            Contender("hvtrain, MPI", "replicas:ours", "horovodrun"),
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
    "llama": Race(
        [
            Contender("unmodified", "llama:step", "horovodrun", {"unmodified": True}),
            Contender("sequence", "llama:step", "horovodrun", {"unmodified": False}),
        ],
        15,
        1,
        _llama_measures,
    ),
    "tensor-parallel": Race(
        [
            Contender("hvtrain", "tensor_parallel:ours", "torchrun", is_short=False),
            Contender("hvtrain, horovodrun", "tensor_parallel:ours", "horovodrun", is_short=False),
            Contender("tp_size=2", "tensor_parallel:peer", "torchrun", is_short=False),
        ],
        15,
        1,
        _tensor_parallel_measures,
    ),
    "generation": Race(
        [
            Contender("2 ranks", "generation:across_ranks", "horovodrun", is_short=False),
            Contender("1 process", "generation:in_one_process", is_short=False),
        ],
        7,
        1,
        _generation_measures,
        tolerance=0.0,
    ),
    "sharding": Race(
        [
            Contender("sharded", "replicas:adamw", "horovodrun", {"sharded": True}),
            Contender("unsharded", "replicas:adamw", "horovodrun", {"sharded": False}),
        ],
        31,
        2,
        _sharding_measures,
    ),
    "host": Race(_pipelines(_TRIVIAL, ["1f1b"], ("1F1B",)), 41, 5, _host_measures),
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

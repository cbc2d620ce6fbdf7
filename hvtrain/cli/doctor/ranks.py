"""Checks of a whole job: that its ranks are alike, and that their sums are right."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from hvtrain.cli.doctor.findings import Finding, well
from hvtrain.cli.doctor.gpus import Gpu, judge_generations
from hvtrain.job import Job
from hvtrain.report import name_ranks

# Ranks that differ in one of these choose different algorithms, and hang or sum wrongly.
_SHARED_VARIABLES = (
    "HOROVOD_FUSION_THRESHOLD",
    "HOROVOD_CACHE_CAPACITY",
    "HOROVOD_HIERARCHICAL_ALLREDUCE",
    "HOROVOD_AUTOTUNE",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_P2P_DISABLE",
    "NCCL_IB_DISABLE",
)
_ELEMENTS = 2**20


def settings() -> dict[str, str]:
    return {name: os.environ.get(name, "unset") for name in _SHARED_VARIABLES}


def judge_agreement(facts: Sequence[Mapping[str, str]]) -> Iterator[Finding]:
    """`facts` has each rank's versions and settings."""
    agreed = True
    for key in dict.fromkeys(key for own in facts for key in own):
        groups = _group([own.get(key, "unknown") for own in facts])
        if len(groups) > 1:
            agreed = False
            remedy = "Give every rank the same environment, as one container image does."
            yield Finding("agreement", "error", f"{key} is {_listing(groups)}", remedy)
    if agreed:
        yield well("agreement", f"all {len(facts)} ranks have the same versions and settings")


def judge_placement(hosts: Sequence[str], shares: Sequence[Sequence[Any]]) -> Iterator[Finding]:
    """`shares` has the GPUs that each rank would drive, and `hosts` its host and visible set."""
    gpus = [[Gpu(*gpu) for gpu in share] for share in shares]
    if not any(gpus):
        return
    if idle := [rank for rank, own in enumerate(gpus) if not own]:
        remedy = "Check the driver and CUDA_VISIBLE_DEVICES there."
        yield Finding("placement", "error", f"no GPU for {name_ranks(idle)}", remedy)
    users: dict[str, list[int]] = {}  # the ranks whose first GPU it is
    for rank, (host, own) in enumerate(zip(hosts, gpus, strict=True)):
        if own:
            users.setdefault(f"cuda:{own[0].number} of {host}", []).append(rank)
    for gpu, ranks in users.items():
        if len(ranks) > 1:
            remedy = "NCCL refuses that. Start at most one rank for each GPU."
            yield Finding("placement", "error", f"{name_ranks(ranks)} share {gpu}", remedy)
    models = _group([", ".join(sorted({gpu.model for gpu in own})) or "none" for own in gpus])
    capabilities = {(gpu.capability[0], gpu.capability[1]) for own in gpus for gpu in own}
    yield judge_generations("placement", _listing(models), capabilities)


def check_allreduce(job: Job, device: str) -> Finding:
    kind = torch.device(device).type
    what = f"{job.engine}'s sum of {_ELEMENTS:,} {kind} values over {job.size} ranks"
    if wrong := job.mesh.world.count_wrong_sums(device, _ELEMENTS):
        remedy = (
            "Do not train on this. On GPUs, try NCCL_P2P_DISABLE=1 and then NCCL_IB_DISABLE=1 to "
            "find the faulty transport; on CPUs, try `horovodrun --gloo` and check the network."
        )
        return Finding("allreduce", "error", f"{what} is wrong in {wrong:,} places", remedy)
    return well("allreduce", f"{what} is exact")


def _group(values: Sequence[str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        groups.setdefault(value, []).append(rank)
    return groups


def _listing(groups: Mapping[str, list[int]]) -> str:
    return "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in groups.items())

"""The order of the checks: first what one process can learn alone, then what needs the job."""

import os
import socket
from importlib.util import find_spec

import torch

from hvtrain.cli.doctor import ranks, software
from hvtrain.cli.doctor.copies import check_copies
from hvtrain.cli.doctor.findings import Finding
from hvtrain.cli.doctor.gpus import Gpu, count_driver_gpus, judge_absence, judge_gpus, query_gpus
from hvtrain.cli.doctor.horovod import judge_horovod, probe_horovod
from hvtrain.cli.doctor.record import Findings
from hvtrain.devices.choose import share_of_gpus
from hvtrain.job import Job, find_launcher, init


def examine(notes: Findings) -> Job | None:
    """Returns the job, unless it cannot be joined."""
    engine, notes.size = find_launcher(os.environ)
    versions = software.versions()
    notes.add(software.judge_versions(versions))
    with notes.attempt("apex", "looking for apex"):
        notes.add(software.judge_apex())
    gpus = _examine_gpus(notes)
    notes.begin("loading Horovod")
    build = probe_horovod()
    findings = judge_horovod(
        build,
        versions["torch"],
        gpus=len(gpus),
        is_needed=engine == "horovod",
        has_mpi4py=find_spec("mpi4py") is not None,
    )
    notes.add(*findings)

    job = None
    if engine != "horovod" or (build and not build.failure):
        with notes.attempt("job", "joining the other ranks"):
            job = init()
    if job is None or job.local_rank == 0:  # once for each host
        _examine_copies(notes, gpus)
    if job is not None and job.size > 1:
        _examine_job(notes, job, versions, gpus)
    elif job is not None:
        remedy = "Run `horovodrun -np 2 hvtrain doctor`."
        notes.add(Finding("allreduce", "skipped", "this is a lone process", remedy))
    else:
        remedy = "Run `horovodrun -np 2 hvtrain doctor`, once the errors are fixed."
        notes.add(Finding("allreduce", "skipped", "the job could not be joined", remedy))
    return job


def _examine_gpus(notes: Findings) -> list[Gpu]:
    with notes.attempt("gpus", "querying the GPUs"):
        if gpus := query_gpus():
            notes.add(*judge_gpus(gpus, torch.cuda.get_arch_list()))
            return gpus
        notes.add(judge_absence(count_driver_gpus(), torch.version.cuda))
    return []


def _examine_copies(notes: Findings, gpus: list[Gpu]) -> None:
    devices = [f"cuda:{gpu.number}" for gpu in gpus] or ["cpu"]
    if len(devices) == 1:
        devices *= 2  # two stages share it
    with notes.attempt("copies", "opening the devices"):
        for finding in check_copies(devices, notes.begin):
            notes.add(finding)


def _examine_job(notes: Findings, job: Job, versions: dict[str, str], gpus: list[Gpu]) -> None:
    notes.begin("comparing the ranks")
    notes.add(*ranks.judge_agreement(job.gather(versions | ranks.settings())))
    share = [gpus[n] for n in share_of_gpus(len(gpus), job.local_rank, job.mesh.backend.local_size)]
    host = socket.gethostname()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        host += f" (CUDA_VISIBLE_DEVICES={visible})"
    placement = list(ranks.judge_placement(job.gather(host), job.gather(share)))
    notes.add(*placement)
    # All ranks have judged the same facts, so all make the same calls.
    devices = ["cpu"]
    if placement and all(finding.status != "error" for finding in placement):
        devices.append(f"cuda:{share[0].number}")
    for device in devices:
        with notes.attempt("allreduce", f"an allreduce on {device}"):
            notes.add(ranks.check_allreduce(job, device))

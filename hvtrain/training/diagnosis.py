"""From a bad verdict to a report. All ranks run each function here together, and agree."""

import math
from dataclasses import replace
from typing import Any

from hvtrain.comm.job import Job
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.error_faults import describe_failure, error_report, raise_bad_input
from hvtrain.trace.numeric_faults import origin_report, oversized_report, trace_back
from hvtrain.trace.origins import OriginTracker
from hvtrain.trace.readout import Readout
from hvtrain.trace.report import Report, locate, make_report
from hvtrain.trace.transfer_faults import transfer_report, vanished_report
from hvtrain.trace.weight_checks import (
    Checked,
    WeightCheck,
    confirm_nonfinite,
    divergence_report,
    nonfinite_report,
)
from hvtrain.training.attempt import Attempt, Task
from hvtrain.training.model_state import ModelState
from hvtrain.training.verdict import Flag, Verdict

_EXAMPLES_NAMED = 5
_ORDER_ADVICE = "Every rank must call step, evaluate, save and load in the same order."
_DATA_ADVICE = (
    "The ranks of one replica must read the same batches. Shard and seed the data by "
    "job.replica, not by job.rank."
)
_DRIFT_ADVICE = (
    "Something changed it on some ranks only: code under `if rank == 0`, a load or an edit outside "
    "the optimizer, or optimizer settings that differ by rank. If there is none, suspect that "
    "rank's hardware. No checkpoint holds these values."
)


def diagnose_failure(job: Job, attempt: Attempt) -> Report:
    own = describe_failure(*attempt.failure) if attempt.failure and attempt.own_error else None
    failures = job.gather(own)
    raise_bad_input(failures, attempt.own_error)
    return error_report(attempt.task.step, failures)


def diagnose_disagreement(job: Job, verdict: Verdict) -> Report | None:
    """Ranks whose collectives were paired, although they belong to different work."""
    rows, step = dict(enumerate(verdict.rows)), min(row.step for row in verdict.rows)
    losses = {
        rank: f"loss_id {row.loss_id} {'with' if row.weighted else 'without'} weights"
        for rank, row in rows.items()
        if row.microbatches
    }
    batches = [
        f"{row.microbatches} micro-batches, targets {row.targets:x}" for row in rows.values()
    ]
    return (
        mismatch_report(step, {r: f"step {row.step}" for r, row in rows.items()}, _ORDER_ADVICE)
        or mismatch_report(step, losses, "All replicas must draw the same task for each step.")
        or diagnose_unequal_batches(job, step, batches)
    )


def diagnose_unequal_batches(job: Job, step: int, batches: list[str]) -> Report | None:
    replicas = map(job._ranks_of_replica, range(job.replicas))
    found = (
        mismatch_report(step, {r: batches[r] for r in ranks}, _DATA_ADVICE) for ranks in replicas
    )
    return next((report for report in found if report), None)


def mismatch_report(step: int, places: dict[int, str], advice: str) -> Report | None:
    if len(set(places.values())) <= 1:
        return None
    return make_report(
        "collective-mismatch",
        f"{locate(step, places)}: the ranks are not doing the same work: "
        + "; ".join(f"rank {rank} has {place}" for rank, place in places.items())
        + ".",
        advice,
        step=step,
        ranks=places,
        phase="verdict",
        evidence={"places": places},
    )


def diagnose_weights(job: Job, step: int, suspects: list[Checked]) -> Report | None:
    """None if the suspects are only huge."""
    return nonfinite_report(step, job.gather(confirm_nonfinite(suspects)))


def diagnose_drift(job: Job, step: int, check: WeightCheck) -> Report:
    when = "at the start of this step, and did not at the start of the one before"
    return divergence_report(step, job.gather(check.checksums()), when, _DRIFT_ADVICE)


def diagnose_transfer(state: ModelState, attempt: Attempt) -> Report:
    job = state.pipe._job
    found = [
        (rank, mismatch)
        for rank, mismatches in enumerate(job.gather(attempt.probes.mismatches()))
        for mismatch in mismatches
    ]
    rank, first = min(found, key=lambda pair: _crossing_order(pair[1]))
    again = _replay(state, attempt.task)[rank]["mismatches"]
    recurs = any((m["source"], m["target"]) == (first["source"], first["target"]) for m in again)
    sender = rank - rank % job.stages + first["source"] % job.stages
    return transfer_report(attempt.task.step, rank, first, recurs, sender)


def diagnose_nonfinite(state: ModelState, attempt: Attempt, *, dynamic: bool) -> Report | None:
    """None if a lower loss scale cures it."""
    job, task = state.pipe._job, attempt.task
    symptom = "losses" if Flag.NONFINITE_LOSS in attempt.verdict.flags else "gradients"
    lowered = dynamic and symptom == "gradients"
    findings = _replay(state, replace(task, scale=min(task.scale, 1.0)) if lowered else task)
    if birth := trace_back(findings, symptom, job.stages):
        origin, ranks = birth
        if origin["cause"] == "input":
            own = task.work.given if job.rank == ranks[0] else ()
            with job.busy():
                named = [name for batch in own for name in batch.describe_nonfinite()]
            origin["examples"] = job.gather(named[:_EXAMPLES_NAMED])[ranks[0]]
        return origin_report(task.step, ranks, origin, symptom, scaled=lowered)
    if lowered and task.scale > 1:
        return None
    ranks, seen = first_sighting(job, attempt)
    if symptom == "gradients" and any(finding["oversized"] for finding in findings):
        return oversized_report(task.step, ranks, seen.get("stage"))
    if broken := [finding["error"] for finding in findings if finding["error"]]:
        return _unreplayed_report(task.step, ranks, symptom, seen, broken[0])
    noun = "the loss" if symptom == "losses" else "a gradient"
    return vanished_report(task.step, ranks, noun, seen)


def first_sighting(job: Job, attempt: Attempt) -> tuple[list[int], dict[str, Any]]:
    """Where the step's own probes first met a non-finite value, and on which ranks."""
    sightings = job.gather(_own_sighting(attempt))
    found = {rank: seen for rank, seen in enumerate(sightings) if seen}
    if not found:
        return list(range(job.size)), {}
    first = min(seen["order"] for seen in found.values())
    ranks = [rank for rank, seen in found.items() if seen["order"] == first]
    return ranks, found[ranks[0]]


def _own_sighting(attempt: Attempt) -> dict[str, Any] | None:
    """The lists compare in causal order: forward before backward, then along the stages."""
    sightings: list[dict[str, Any]] = []
    if seen := attempt.module_probes.first_nonfinite():
        sightings.append(seen | {"order": [0, seen["microbatch"], seen["stage"], 0]})
    for seen in attempt.probes.nonfinite():
        is_mask = seen["phase"] == "forward" and seen["max"] < math.inf
        if seen["microbatch"] is not None and not is_mask:
            sightings.append(seen | {"stage": seen["source"], "order": [*_crossing_order(seen), 1]})
    last = attempt.last_stage
    for index in attempt.losses.nonfinite():
        place = {"stage": last, "microbatch": index, "phase": "forward"}
        sightings.append(place | {"order": [0, index, last, 1]})
    for stage, norm in attempt.stage_norms().items():
        if not math.isfinite(norm):
            sightings.append({"stage": stage, "phase": "backward", "order": [2, 0, -stage, 1]})
    return min(sightings, key=lambda seen: seen["order"], default=None)


def _crossing_order(seen: dict[str, Any]) -> list[int]:
    backward = seen["phase"] == "backward"
    return [int(backward), seen["microbatch"] or 0, -seen["source"] if backward else seen["source"]]


def _replay(state: ModelState, task: Task) -> list[dict[str, Any]]:
    """Repeat the pass serially, with no allreduce. The second gather closes it."""
    pipe, readout = state.pipe, Readout()
    probes = BoundaryProbes(readout)
    tracker = OriginTracker(pipe.model, lambda: pipe._job._progress.position, probes)
    plan, losses = task.plan(state, tracker)
    state.buffers.restore()
    state.buckets.begin(reduce=False)
    with tracker.tracking():
        failure = pipe._run(plan)
    readout.fetch()
    buckets = state.buckets.buckets
    finding = {
        "error": failure and f"{type(failure.error).__name__}: {failure.error}",
        "mismatches": probes.mismatches(),
        "sent": tracker.sent,
        "losses": [o for loss in losses.tensors.values() if (o := tracker.origin_of(loss))],
        "gradients": [o for bucket in buckets if (o := tracker.origin_of(bucket.summable))],
        "oversized": any(bucket.is_oversized() for bucket in buckets),
    }
    state.buffers.restore()
    return pipe._job.gather(finding)


def _unreplayed_report(
    step: int, ranks: list[int], symptom: str, seen: dict[str, Any], error: str
) -> Report:
    """An error inside diagnosis must not hide the fault."""
    phase = "forward" if symptom == "losses" else "backward"
    stage, microbatch = seen.get("stage"), seen.get("microbatch")
    return make_report(
        f"nonfinite-{phase}",
        f"{locate(step, ranks, stage, microbatch)}: the {phase} pass made a value that is not "
        f"finite. The replay that would have named its cause failed with {error}",
        "Run with trace='module' to see the module without a replay.",
        step=step,
        ranks=ranks,
        stage=stage,
        microbatch=microbatch,
        module=seen.get("module"),
        phase=phase,
        evidence={"replay_error": error},
    )

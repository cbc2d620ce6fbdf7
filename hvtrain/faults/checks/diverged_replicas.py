"""Copies of a weight, on replicas or on tied stages, that are no longer equal."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from hvtrain.faults.check import Check, Numbers
from hvtrain.faults.checks.nonfinite_weights import NOT_SAVED_HINT
from hvtrain.faults.divergence import narrow_down
from hvtrain.faults.races import unrepeatable_report
from hvtrain.faults.record import Record
from hvtrain.report import Report, advise, make_report, name_ranks
from hvtrain.trace.fingerprint import as_hex
from hvtrain.trace.weights import PRIME, checksums, measure_drift

_NOISE = 1e-5  # kernels that are not deterministic may move a result this much
_DRIFTED = (
    "Something changed it on some ranks only: code under `if rank == 0`, a load or an edit outside "
    "the optimizer, or optimizer settings that differ by rank. If there is none, suspect that "
    "rank's hardware."
)
_NEVER_BROADCAST = (
    "The ranks built or loaded different weights. Before the loop, call "
    "hvd.broadcast_parameters(model.state_dict(), root_rank=0), or wrap the model in DDP."
)
_NEVER_REDUCED = (
    "Reduce after the step's last backward pass: leave DDP's no_sync() for the last micro-batch, "
    "and call Horovod's synchronize() or your own allreduce after it, and before clipping. If the "
    "replicas are meant to differ, pass compare_replicas=False."
)
_FROZEN = (
    "Freeze it on every rank at the same step: look for requires_grad under `if rank == 0`. If the "
    "replicas are meant to differ, pass compare_replicas=False."
)


class DivergedReplicas(Check):
    order = 30
    fields = "qqI"
    _gradients_differed = False  # in the step before

    def probe(self, record: Record) -> None:
        self._terms = [
            measure_drift(items, record.readout, record.mesh.rank, thorough=record.closing)
            for items in (record.weights, record.gradients)
        ]

    def summarise(self, record: Record) -> Numbers:
        frozen = zlib.crc32(" ".join(record.frozen).encode())
        return *(term() for term in self._terms), frozen

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        *sums, frozen = zip(*summaries, strict=True)
        weights, gradients = (sum(terms) % PRIME != 0 for terms in sums)
        unreduced = self._gradients_differed
        self._gradients_differed = gradients
        if weights:
            return _divergence_report(record, unreduced=unreduced)
        if len(set(frozen)) > 1:
            return _frozen_report(record)
        return None


def _divergence_report(record: Record, *, unreduced: bool) -> Report:
    """`unreduced` is whether the gradients of the step before differed too."""
    drifted = advise(_DRIFTED, NOT_SAVED_HINT, ruled_out=record.ruled_out)
    step = record.step - 1
    when = "since this step's update"
    advice = drifted
    if record.last_update is None:  # so the update is not the cause
        step = record.step
        when = "at the start of this step, and did not at the start of the one before"
    elif step == 0:
        when = "before the first step"
        advice = _NEVER_BROADCAST
    elif unreduced:
        advice = _NEVER_REDUCED
    report = _report(step, record.mesh.world.gather(checksums(record.weights)), when, advice)
    may_be_sudden = advice == drifted and not record.closing and len(report["ranks"]) > 1
    if may_be_sudden and (sudden := _changed_during_the_step(record, report)):
        return sudden
    if record.last_update is None:
        return report
    report["evidence"]["unreduced"] = unreduced
    if unreduced:
        report["message"] += " Its gradient differed already: part of it was never reduced."
    if step == 0:
        return report
    return narrow_down(report, record.last_update, record.mesh.world)


def _figure_twice(record: Record) -> tuple[float, float]:
    """One of this rank's for the step, and for a rerun. A loss is steadier than a gradient."""
    again = record.source.rerun()
    if again.contribution is None:
        return 0.0, 0.0
    if again.has_loss:
        return record.contribution.loss, again.contribution.loss
    return record.contribution.gradient, again.contribution.gradient


def _changed_during_the_step(record: Record, report: Report) -> Report | None:
    """With no majority, the copy at fault is the one whose replica no longer repeats the step."""
    runs = record.mesh.world.gather(_figure_twice(record))
    place_of = record.mesh.place_of
    changed = {}  # by replica: whether by more than noise
    for rank, (first, second) in enumerate(runs):
        if first != second:
            changed[place_of(rank).replica] = abs(first - second) > _NOISE * abs(first)
    ranks = [rank for rank in report["ranks"] if place_of(rank).replica in changed]
    if len(ranks) != 1 or not all(changed.values()):
        return None
    text = f"'{report['module']}' changed there while the step ran, and differs from its copies."
    found = unrepeatable_report(record, ranks, text, report, report["evidence"])
    return found | {"kind": report["kind"], "advice": report["advice"]}


def _frozen_report(record: Record) -> Report:
    found = record.mesh.world.gather(record.frozen)
    counts = Counter(name for names in found for name in set(names))
    odd = [item.name for item in record.weights if 0 < counts[item.name] < len(found)]
    ranks = [rank for rank, names in enumerate(found) if odd[0] in names]
    return make_report(
        "replica-divergence",
        f"parameter '{odd[0]}' is frozen on {name_ranks(ranks)} only, and the others still train "
        f"it. It is the first of {len(odd)} such tensor(s).",
        _FROZEN,
        step=record.step,
        ranks=ranks,
        module=odd[0],
        phase="update",
        evidence={"tensors": odd[:20]},
    )


def _report(step: int, found: Sequence[list[dict[str, Any]]], when: str, advice: str) -> Report:
    copies: dict[Any, dict[int, dict[str, Any]]] = defaultdict(dict)
    for rank, items in enumerate(found):
        for item in items:
            copies[item["number"], item["slice"]][rank] = item
    differing = [
        held
        for _, held in sorted(copies.items())
        if len({item["checksum"] for item in held.values()}) > 1
    ]
    held = differing[0]
    (usual, most), (_, next_most) = Counter(i["checksum"] for i in held.values()).most_common(2)
    has_majority = most > next_most
    ranks = [rank for rank, item in held.items() if not has_majority or item["checksum"] != usual]
    first = held[ranks[0]]
    tied = ""
    if len({item["stage"] for item in held.values()}) > 1:
        tied = "tied "
    if has_majority:
        against = f"from that of {name_ranks(held.keys() - ranks)}"
    else:
        against = "between them"
    return make_report(
        "replica-divergence",
        f"{tied}{first['role']} '{first['name']}' differs {against} {when}. It is the first of "
        f"{len(differing)} such tensor(s).",
        advice,
        step=step,
        ranks=ranks,
        stage=first["stage"],
        module=first["name"],
        phase="update",
        evidence={
            "checksums": {rank: as_hex(item["checksum"]) for rank, item in held.items()},
            "tensors": [next(iter(copy.values()))["name"] for copy in differing[:20]],
        },
    )


CHECK = DivergedReplicas

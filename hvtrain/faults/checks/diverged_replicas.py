"""Copies of a weight, on replicas or on tied stages, that are no longer equal."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from hvtrain.faults.check import Check, Numbers
from hvtrain.faults.evidence import Evidence
from hvtrain.faults.report import Report, make_report, name_ranks
from hvtrain.trace.fingerprint import as_hex
from hvtrain.trace.weights import PRIME, checksums, measure_drift

_DRIFTED = (
    "Something changed it on some ranks only: code under `if rank == 0`, a load or an edit outside "
    "the optimizer, or optimizer settings that differ by rank. If there is none, suspect that "
    "rank's hardware. No checkpoint holds these values."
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
_EDITED = (
    "Its gradient was the same on all ranks, so look for code under `if rank == 0`, an edit "
    "outside the optimizer, or a learning rate, loss scale or optimizer state that differs by rank."
)


class DivergedReplicas(Check):
    order, fields = 30, "qq"
    _gradients_differed = False  # in the step before

    def probe(self, evidence: Evidence) -> None:
        self._terms = [
            measure_drift(items, evidence.readout, evidence.mesh.rank, thorough=evidence.closing)
            for items in (evidence.weights, evidence.gradients)
        ]

    def summarise(self, evidence: Evidence) -> Numbers:
        return tuple(term() for term in self._terms)

    def diagnose(self, evidence: Evidence, summaries: list[Numbers]) -> Report | None:
        weights, gradients = (sum(terms) % PRIME != 0 for terms in zip(*summaries, strict=True))
        unreduced, self._gradients_differed = self._gradients_differed, gradients
        if not weights:
            return None
        step, when, advice = evidence.step - 1, "since this step's update", _EDITED
        if not evidence.own_loop:
            step, advice = evidence.step, _DRIFTED
            when = "at the start of this step, and did not at the start of the one before"
        elif step == 0:
            when, advice = "before the first step", _NEVER_BROADCAST
        elif unreduced:
            advice = _NEVER_REDUCED
        report = _report(
            step, evidence.mesh.world.gather(checksums(evidence.weights)), when, advice
        )
        if unreduced:
            report["message"] += " Its gradient differed already: part of it was never reduced."
        return report


def _report(step: int, found: Sequence[list[dict[str, Any]]], when: str, advice: str) -> Report:
    copies: dict[int, dict[int, dict[str, Any]]] = defaultdict(dict)
    for rank, items in enumerate(found):
        for item in items:
            copies[item["number"]][rank] = item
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
    tied = "tied " * (len({item["stage"] for item in held.values()}) > 1)
    against = f"from that of {name_ranks(held.keys() - ranks)}" if has_majority else "between them"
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

"""Buffers that each replica has updated from its own batches."""

from collections import defaultdict

from hvtrain.faults.check import Finding, Numbers
from hvtrain.faults.record import Record
from hvtrain.report import Report, make_report
from hvtrain.trace.weights import checksums


class BufferDivergence(Finding):
    kinds = ("buffer-divergence",)
    at_rest = True

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        if record.mesh.replicas == 1:
            return None
        copies = defaultdict(dict)  # type: ignore[var-annotated]
        gathered = record.mesh.world.gather(checksums(record.shared_buffers))
        for rank, items in enumerate(gathered):
            for item in items:
                copies[item["name"], item["stage"]][rank] = item["checksum"]
        differing = [key for key, held in copies.items() if len(set(held.values())) > 1]
        if not differing:
            return None
        name, stage = differing[0]
        held = list(copies[differing[0]].values())
        odd = [
            rank for rank, own in copies[name, stage].items() if 2 * held.count(own) <= len(held)
        ]
        return make_report(
            "buffer-divergence",
            f"buffer '{name}' differs between replicas, so they no longer compute the same "
            f"function. It is the first of {len(differing)} such buffer(s).",
            "A saved model gets the first replica's values alone. Average the buffer over the "
            "replicas when it is updated, or update it from what all of them share.",
            step=record.step - 1,
            ranks=odd,
            stage=stage,
            module=name,
            phase="forward",
            evidence={"buffers": [name for name, _ in differing[:20]]},
        )


CHECK = BufferDivergence

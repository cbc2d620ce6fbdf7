"""Ranks whose collectives were paired, although they belong to different work."""

from hvtrain.comm.mesh import Mesh
from hvtrain.faults.check import Check, Numbers
from hvtrain.faults.record import Record
from hvtrain.faults.status import Flag, Row
from hvtrain.report import Report, make_report, name_ranks

_ORDER_ADVICE = "Every rank must call step, evaluate, save and load in the same order."
_TASK_ADVICE = "All replicas must draw the same task for each step."
_DATA_ADVICE = (
    "The ranks of one replica must read the same batches. Use job.loader, or divide and seed the "
    "data by job.replica, not by job.rank."
)
_SKIP_ADVICE = (
    "Every rank must take the same steps: agree on a skip with an allreduce before `continue` "
    "or `break`. Run a pass that is not for training under torch.no_grad() or model.eval()."
)


class DifferentWork(Check):
    order = 10

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        rows = dict(enumerate(record.status.rows))
        step = min(row.step for row in rows.values())
        if record.may_skip_steps:
            return _skipped_steps(step, rows)
        places = {}
        for rank, row in rows.items():
            if _closes(row):
                places[rank] = f"a save after step {row.step - 1}"
            else:
                places[rank] = f"step {row.step}"
        losses = {
            rank: f"loss_id {row.loss_id} {'with' if row.weighted else 'without'} weights"
            for rank, row in rows.items()
            if row.microbatches
        }
        batches = [f"{r.microbatches} micro-batches, targets {r.targets:x}" for r in rows.values()]
        for rank in record.status.ranks_with(Flag.MORE_BATCHES):
            batches[rank] += ", and more to come"
        return (
            _mismatch(step, places, _ORDER_ADVICE)
            or _mismatch(step, losses, _TASK_ADVICE)
            or unequal_batches(record.mesh, step, batches)
        )


def unequal_batches(mesh: Mesh, step: int, batches: list[str]) -> Report | None:
    """`batches` describes what each rank read."""
    replicas = ({r: batches[r] for r in mesh.select(replica=n)} for n in range(mesh.replicas))
    return next(filter(None, (_mismatch(step, own, _DATA_ADVICE) for own in replicas)), None)


def _skipped_steps(step: int, rows: dict[int, Row]) -> Report | None:
    if len({(row.step, _closes(row), row.abandoned) for row in rows.values()}) == 1:
        return None
    fewest = min(row.abandoned for row in rows.values())
    places = {}
    for rank, row in rows.items():
        if _closes(row):
            places[rank] = f"the end of watch, after step {row.step - 1}"
        else:
            places[rank] = f"optimizer.step() of step {row.step + row.abandoned - fewest}"
    skippers = [rank for rank, row in rows.items() if row.abandoned > fewest]
    ranks = skippers + [rank for rank, row in rows.items() if _closes(row)]
    message = "the ranks are at different places: "
    if skippers:
        message = f"{name_ranks(ranks)} ran a forward pass and skipped its reduction, so {message}"
    message += "; ".join(f"rank {rank} is at {place}" for rank, place in places.items())
    return _report(step, ranks or list(places), message, _SKIP_ADVICE, places)


def _mismatch(step: int, places: dict[int, str], advice: str) -> Report | None:
    if len(set(places.values())) <= 1:
        return None
    message = "the ranks are not doing the same work: "
    message += "; ".join(f"rank {rank} has {place}" for rank, place in places.items())
    return _report(step, list(places), message, advice, places)


def _report(step: int, ranks: list[int], text: str, advice: str, places: dict[int, str]) -> Report:
    return make_report(
        "collective-mismatch",
        f"{text}.",
        advice,
        step=step,
        ranks=ranks,
        phase="verdict",
        evidence={"places": places},
    )


def _closes(row: Row) -> bool:
    return bool(row.flags & Flag.CLOSING)


CHECK = DifferentWork

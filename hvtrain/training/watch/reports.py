"""The reports that only a user's own loop can give rise to."""

from typing import Any

from hvtrain.trace.report import Report, locate, make_report, name_ranks
from hvtrain.training.watch.evidence import Row

NEVER_BROADCAST = (
    "The ranks built or loaded different weights. Before the loop, call "
    "hvd.broadcast_parameters(model.state_dict(), root_rank=0), or wrap the model in DDP."
)
NEVER_REDUCED = (
    "Reduce after the step's last backward pass: leave DDP's no_sync() for the last micro-batch, "
    "and call Horovod's synchronize() or your own allreduce after it, and before clipping. If the "
    "replicas are meant to differ, pass compare_replicas=False."
)
EDITED = (
    "Its gradient was the same on all ranks, so look for code under `if rank == 0`, an edit "
    "outside the optimizer, or a learning rate, loss scale or optimizer state that differs by rank."
)
BROKEN_LINK = (
    "The link from {0} to {1} is at fault. On GPUs the usual cause is peer-to-peer traffic through "
    "an IOMMU or PCIe ACS: boot with iommu=pt or disable ACS, and confirm with `hvtrain doctor`. "
    "Until then, stage this copy through the host: tensor.cpu().to(device)."
)
RACE = (
    "Look for code that uses streams of its own or non_blocking copies; each needs wait_stream and "
    "record_stream. watch(..., check_streams=True) names both accesses. If there is no such code, "
    "look for randomness or state outside PyTorch, then suspect the hardware: run `hvtrain doctor`."
)
_TRUE_OF_THE_TRAINER_ONLY = (
    " on_fault='skip' drops such a batch and goes on.",
    " No checkpoint holds these values.",
    " If a micro-batch can have only ignored targets, return (sum, count).",
)


def for_own_loop(report: Report) -> Report:
    advice = " " + report["advice"]
    for sentence in _TRUE_OF_THE_TRAINER_ONLY:
        advice = advice.replace(sentence, "")
    return report | {"advice": advice.strip() or "Check this operation's inputs."}


def mismatch_report(rows: list[Row]) -> Report | None:
    """Ranks whose reductions were paired, although they belong to different batches."""
    if len({(row.step, row.leaving, row.abandoned) for row in rows}) == 1:
        return None
    fewest = min(row.abandoned for row in rows)
    places = {
        rank: f"the end of watch, after step {row.step - 1}"
        if row.leaving
        else f"optimizer.step() of step {row.step + row.abandoned - fewest}"
        for rank, row in enumerate(rows)
    }
    step = min(row.step for row in rows)
    ranks = [rank for rank, row in enumerate(rows) if row.leaving or row.abandoned > fewest]
    skipped = any(row.abandoned > fewest for row in rows)
    return make_report(
        "collective-mismatch",
        f"{locate(step, ranks)}: "
        + f"{name_ranks(ranks)} ran a forward pass and skipped its reduction, so " * skipped
        + "the ranks are at different places: "
        + "; ".join(f"rank {rank} is at {place}" for rank, place in places.items())
        + ".",
        "Every rank must take the same steps: agree on a skip with an allreduce before `continue` "
        "or `break`. Run a pass that is not for training under torch.no_grad() or model.eval().",
        step=step,
        ranks=ranks or places,
        phase="verdict",
        evidence={"places": places},
    )


def loss_function_report(step: int, ranks: list[int], seen: dict[str, Any]) -> Report:
    ranges = " and ".join(f"[{low:.4g}, {high:.4g}]" for low, high in seen["ranges"])
    what = "a loss that is not finite"
    if seen["phase"] == "backward":
        what = "a finite loss whose gradient is not"
    return make_report(
        f"nonfinite-{seen['phase']}",
        f"{locate(step, ranks, None, seen['microbatch'])}: the model's output was in {ranges}, and "
        f"the code after it made {what}.",
        "Check the loss function and its target. Compute the loss inside the watched module to "
        "have the operation named.",
        step=step,
        ranks=ranks,
        microbatch=seen["microbatch"],
        phase=seen["phase"],
        evidence={"output_ranges": seen["ranges"]},
    )


def after_backward_report(step: int, ranks: list[int], parameter: str | None) -> Report:
    return make_report(
        "nonfinite-backward",
        f"{locate(step, ranks)}: the gradient of '{parameter}' was finite when backward() "
        "returned, and is not at optimizer.step().",
        "Check the code between the two: a division by a zero norm or count, or a reduction that "
        "overflows float16.",
        step=step,
        ranks=ranks,
        module=parameter,
        phase="reduction",
    )


def untraced_report(
    step: int, ranks: list[int], phase: str, seen: dict[str, Any], reason: str
) -> Report:
    what = "the loss" if phase == "forward" else f"the gradient of '{seen['parameter']}'"
    return make_report(
        f"nonfinite-{phase}",
        f"{locate(step, ranks, None, seen['microbatch'])}: {what} is not finite. A replay could "
        f"not name the operation, because {reason}.",
        "Watch a module whose forward method computes the whole loss, or run this batch under "
        "torch.autograd.detect_anomaly().",
        step=step,
        ranks=ranks,
        microbatch=seen["microbatch"],
        module=None if phase == "forward" else seen["parameter"],
        phase=phase,
        evidence={"not_replayed": reason},
    )

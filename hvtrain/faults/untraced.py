"""What can be said of a NaN for which the rerun named no operation."""

from collections.abc import Sequence
from typing import Any

from hvtrain.faults.origins import SKIP_HINT
from hvtrain.faults.races import find_race, vanished_report
from hvtrain.faults.record import Record, Rerun
from hvtrain.faults.status import Flag
from hvtrain.report import Hint, Report, advise, make_report, place_of


def blame_loss_function(record: Record, reruns: Sequence[Rerun]) -> Report | None:
    """If the model's outputs were sound, and the code after them is not run again."""
    outside = {rank: rerun.outside for rank, rerun in enumerate(reruns) if rerun.outside}
    if not outside or any(rerun.gap for rerun in reruns):
        return None
    # A race may have given the loss finite values that were wrong.
    race = find_race(record)
    return race or _loss_function_report(record.step, list(outside), outside[min(outside)])


def explain_untraced(record: Record, reruns: Sequence[Rerun]) -> Report:
    """The first explanation that fits. All ranks call this."""
    ranks, seen = first_sighting([rerun.sighting for rerun in reruns])
    holders = record.status.ranks_with(Flag.NONFINITE_GRADIENT)
    ranks = ranks or holders
    parameter = reruns[ranks[0]].spoilt_gradient

    # No value is spoilt, and only their sum or their norm has overflowed.
    is_oversized = any(rerun.is_oversized for rerun in reruns)
    is_spoilt = any(rerun.spoilt_gradient for rerun in reruns)
    if record.status.spoilt_phase == "backward" and is_oversized and not is_spoilt:
        if "stage" in seen:
            return _oversized_report(record, ranks, seen["stage"])
        return _oversized_report(record, holders, None)

    # The rerun did not get as far as the step. That must not hide the fault.
    for rerun in reruns:
        if rerun.error:
            return _failed_rerun_report(record, ranks, seen, rerun.error)
        if rerun.gap:
            return _gap_report(record, ranks, seen, parameter, rerun.gap)

    # The cause lies in code that is not run again.
    if not seen:
        return _after_backward_report(record.step, holders, parameter)
    if any(rerun.is_chained for rerun in reruns):
        gap = "the gradient also passed through code before a call"
        return _gap_report(record, ranks, seen, parameter, gap)

    # The whole step was run again, and was finite: a race, the hardware, or a random model.
    makers = {rank: rerun.spoilt_here for rank, rerun in enumerate(reruns) if rerun.spoilt_here}
    if makers:
        ranks = list(makers)  # the reduction has spread it since
        if record.status.spoilt_phase == "backward":
            name = makers[ranks[0]]
            seen["module"] = name.rpartition(".")[0] or name
    return find_race(record) or vanished_report(record, ranks, seen)


def first_sighting(sightings: Sequence[dict[str, Any] | None]) -> tuple[list[int], dict[str, Any]]:
    """Of each rank's sighting, the ranks that have the earliest, and that one."""
    found = {rank: seen for rank, seen in enumerate(sightings) if seen}
    if not found:
        return [], {}
    first = min(seen["order"] for seen in found.values())
    ranks = [rank for rank, seen in found.items() if seen["order"] == first]
    return ranks, found[ranks[0]]


def _oversized_report(record: Record, ranks: list[int], stage: int | None) -> Report:
    advice = "Training has diverged. Lower the learning rate, or scale the loss down."
    return make_report(
        "nonfinite-backward",
        "each rank's gradients are finite, but so large that their sum or their norm overflows.",
        advise(advice, SKIP_HINT, ruled_out=record.ruled_out),
        step=record.step,
        ranks=ranks,
        stage=stage,
        phase="backward",
    )


def _failed_rerun_report(
    record: Record, ranks: list[int], seen: dict[str, Any], error: str
) -> Report:
    phase = record.status.spoilt_phase
    advice = "Run with trace='module' to see the module without a replay."
    return make_report(
        f"nonfinite-{phase}",
        f"the {phase} pass made a value that is not finite. The replay that would have named its "
        f"cause failed with {error}",
        advise(Hint(advice, about="trace='module'"), ruled_out=record.ruled_out),
        step=record.step,
        ranks=ranks,
        evidence={"replay_error": error},
        **place_of(seen | {"phase": phase}),
    )


def _loss_function_report(step: int, ranks: list[int], seen: dict[str, Any]) -> Report:
    ranges = " and ".join(f"[{low:.4g}, {high:.4g}]" for low, high in seen["ranges"])
    if seen["part"]:
        output = f"the output of '{seen['part']}'"
    else:
        output = "the model's output"
    what = "a loss that is not finite"
    if seen["phase"] == "backward":
        what = "a finite loss whose gradient is not"
    return make_report(
        f"nonfinite-{seen['phase']}",
        f"{output} was in {ranges}, and the code after it made {what}.",
        "Check the loss function and its target. Compute the loss inside the watched module to "
        "have the operation named.",
        step=step,
        ranks=ranks,
        microbatch=seen["microbatch"],
        phase=seen["phase"],
        evidence={"output_ranges": seen["ranges"]},
    )


def _after_backward_report(step: int, ranks: list[int], parameter: str | None) -> Report:
    return make_report(
        "nonfinite-backward",
        f"the gradient of '{parameter}' was finite when backward() returned, and is not at "
        "optimizer.step().",
        "Check the code between the two: a division by a zero norm or count, or a reduction that "
        "overflows float16.",
        step=step,
        ranks=ranks,
        module=parameter,
        phase="reduction",
    )


def _gap_report(
    record: Record, ranks: list[int], seen: dict[str, Any], parameter: str | None, reason: str
) -> Report:
    phase = record.status.spoilt_phase
    what = f"the gradient of '{parameter}'"
    if phase == "forward":
        what = "the loss"
        parameter = None
    return make_report(
        f"nonfinite-{phase}",
        f"{what} is not finite. A replay could not name the operation, because {reason}.",
        "Watch a module whose forward method computes the whole loss, or run this batch under "
        "torch.autograd.detect_anomaly().",
        step=record.step,
        ranks=ranks,
        microbatch=seen.get("microbatch"),
        module=parameter,
        phase=phase,
        evidence={"not_replayed": reason},
    )

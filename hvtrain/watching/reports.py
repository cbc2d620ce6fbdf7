"""The reports that only a user's own loop can give rise to."""

from typing import Any

from hvtrain.report import Report, make_report

_TRUE_OF_THE_TRAINER_ONLY = (
    " on_fault='skip' drops such a batch and goes on.",
    " No checkpoint holds these values.",
    " If a micro-batch can have only ignored targets, return (sum, count).",
)
_ANOTHER_MODEL = " If another model made it, watch that one too, and call it outside no_grad()."


def for_own_loop(report: Report) -> Report:
    origin = report["evidence"].get("origin", {})
    if report["kind"] == "bad-input" and "receiver" in origin:
        report = _computed_input_report(report, origin)
    elif report["kind"] == "bad-input":
        report = report | {"advice": report["advice"] + _ANOTHER_MODEL}
    if "model" in origin:
        where = f" That is in {origin['model']}, the model of another watch block."
        report = report | {"message": report["message"] + where}
    advice = " " + report["advice"]
    for sentence in _TRUE_OF_THE_TRAINER_ONLY:
        advice = advice.replace(sentence, "")
    return report | {"advice": advice.strip() or "Check this operation's inputs."}


def _computed_input_report(report: Report, origin: dict[str, Any]) -> Report:
    return make_report(
        "bad-input",
        f"{origin['name']} holds {origin['value']}, and was computed by the code before this call.",
        "Check that code and its data." + _ANOTHER_MODEL,
        step=report["step"],
        ranks=report["ranks"],
        microbatch=report["microbatch"],
        module=origin["receiver"] or None,
        phase="input",
        evidence=report["evidence"],
    )


def loss_function_report(step: int, ranks: list[int], seen: dict[str, Any]) -> Report:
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


def after_backward_report(step: int, ranks: list[int], parameter: str | None) -> Report:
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


def untraced_report(
    step: int, ranks: list[int], phase: str, seen: dict[str, Any], reason: str
) -> Report:
    if phase == "forward":
        what = "the loss"
    else:
        what = f"the gradient of '{seen['parameter']}'"
    return make_report(
        f"nonfinite-{phase}",
        f"{what} is not finite. A replay could not name the operation, because {reason}.",
        "Watch a module whose forward method computes the whole loss, or run this batch under "
        "torch.autograd.detect_anomaly().",
        step=step,
        ranks=ranks,
        microbatch=seen["microbatch"],
        module=None if phase == "forward" else seen["parameter"],
        phase=phase,
        evidence={"not_replayed": reason},
    )

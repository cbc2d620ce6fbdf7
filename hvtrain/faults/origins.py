"""From the origins that each rank's replay found to one report."""

from collections.abc import Sequence
from typing import Any

from hvtrain.comm.grid import Grid
from hvtrain.report import Report, make_report
from hvtrain.trace.origins import Origin

SKIP_ADVICE = " on_fault='skip' drops such a batch and goes on."
_FORWARD_HINTS = {
    ("log", "sqrt", "pow", "acos", "asin", "atanh"): "Clamp its input to the function's domain.",
    ("div", "reciprocal", "norm"): "Add an epsilon to the divisor.",
    ("exp",): "Subtract the maximum first, or use log_softmax or logsumexp.",
    ("softmax", "attention"): "Check for a row whose positions are all masked.",
    ("nll_loss",): "If a micro-batch can have only ignored targets, return (sum, count).",
}


def trace_back(
    replays: Sequence[dict[str, Any]], symptom: str, grid: Grid
) -> tuple[Origin, list[int]] | None:
    """The earliest birth that led to `symptom` ("losses" or "gradients"), and its ranks."""
    births = [
        _birthplace(replays, rank, origin, grid)
        for rank, replay in enumerate(replays)
        for origin in replay[symptom]
    ]
    if not births:
        return None
    _, first = min(births, key=lambda birth: _causal_order(birth[1]))
    site = ("cause", "stage", "module", "phase", "name")
    alike = [rank for rank, o in births if all(o.get(key) == first.get(key) for key in site)]
    return first, sorted(set(alike))


def origin_report(
    step: int, ranks: list[int], origin: Origin, symptom: str, *, scaled: bool = False
) -> Report:
    cause = origin["cause"]
    value = origin["value"]
    module = origin["module"] or None
    phase = origin["phase"]
    if cause == "input":
        kind = "bad-input"
        module = None
        phase = "input"
        message = f"{origin['name']} holds {value} before the model has touched it."
        if examples := origin.get("examples"):
            message += f" Such values are in {'; '.join(examples)}."
        advice = "Fix the data or its preprocessing; the model is not at fault." + SKIP_ADVICE
    elif cause == "weight":
        kind = "nonfinite-update"
        module = origin["name"]
        message = f"'{module}' held {value} before this step began."
        advice = "Check the initial weights and the optimizer's settings."
    elif symptom == "losses":
        kind = "nonfinite-forward"
        message = _describe(origin)
        advice = _forward_advice(origin) + SKIP_ADVICE
    else:
        kind = "nonfinite-backward"
        message = f"The loss was finite. {_describe(origin)}"
        if scaled:
            message += " It does so at loss scale 1 too, so this is no overflow."
        advice = _backward_advice(origin) + SKIP_ADVICE
    return make_report(
        kind,
        message,
        advice,
        step=step,
        ranks=ranks,
        stage=origin["stage"],
        microbatch=origin["microbatch"],
        module=module,
        phase=phase,
        evidence={"origin": origin} | ({"input": origin["name"]} if cause == "input" else {}),
    )


def oversized_report(step: int, ranks: list[int], stage: int | None) -> Report:
    return make_report(
        "nonfinite-backward",
        "each rank's gradients are finite, but so large that their sum or their norm overflows.",
        "Training has diverged. Lower the learning rate, or scale the loss down." + SKIP_ADVICE,
        step=step,
        ranks=ranks,
        stage=stage,
        phase="backward",
    )


def blame_runaway(report: Report, runaway: dict[str, Any]) -> tuple[str, str]:
    """A message and advice for a non-finite value that huge updates have led to."""
    origin = report["evidence"].get("origin") or {}
    before, after = runaway["norms"]
    is_half = (origin.get("output") or {}).get("dtype") == "float16"
    rate = ""
    if runaway["rate"]:
        rate = f", at a learning rate of {runaway['rate']:g}"
    return (
        f"{report['message']} This is {'a float16' if is_half else 'an'} overflow after huge "
        f"updates: since step {runaway['since']} the weights' norm has grown from {before:.3g} to "
        f"{after:.3g}{rate}.",
        "Training has diverged. Lower the learning rate, or warm it up for longer.",
    )


def _birthplace(
    replays: Sequence[dict[str, Any]], rank: int, origin: Origin, grid: Grid
) -> tuple[int, Origin]:
    replica = grid.select(replica=grid.place_of(rank).replica)
    while origin["cause"] == "arrival":
        senders = [peer for peer in replica if origin["key"] in replays[peer]["sent"]]
        if not senders:
            return rank, origin | {"cause": "operation", "operation": "a transfer", "inputs": []}
        rank = senders[0]
        origin = replays[senders[0]]["sent"][origin["key"]]
    return rank, origin


def _causal_order(origin: Origin) -> tuple[Any, ...]:
    backward = origin["phase"] == "backward"
    stage = origin["stage"] or 0
    if backward:
        stage = -stage
    return backward, origin["microbatch"] or 0, stage, origin["order"]


def _describe(origin: Origin) -> str:
    named = {None: "Code outside any module", "": "The model's own forward method"}
    who = named.get(origin["module"]) or f"'{origin['module']}'"
    operation = origin["node"] or origin["operation"]
    ranges = " and ".join(f"[{i['min']:.4g}, {i['max']:.4g}]" for i in origin["inputs"])
    text = f"{who} made {origin['value']} in its {origin['phase']} pass, in {operation}"
    if ranges:
        text += f", from inputs in {ranges}"
    return f"{text}."


def _overflows_float16(origin: Origin) -> bool:
    return origin["output"]["dtype"] == "float16" and origin["value"] != "nan"


def _forward_advice(origin: Origin) -> str:
    hints = [
        h for words, h in _FORWARD_HINTS.items() if any(w in origin["operation"] for w in words)
    ]
    if _overflows_float16(origin):
        hints.append(
            "float16 ends at 65504, and loss scaling cannot cure an overflow in the forward pass. "
            "Compute this module in float32. Or use opt_level='bf16'."
        )
    return " ".join(hints) or "Check this operation's inputs, and the learning rate."


def _backward_advice(origin: Origin) -> str:
    if origin["phase"] == "forward":
        return (
            "The forward pass discarded this value, as torch.where does, but its derivative still "
            "multiplies it by zero. Make the operation's input safe instead of masking its output."
        )
    advice = (
        "Some derivatives are infinite where the value is not, as sqrt's is at 0: add an epsilon."
    )
    if _overflows_float16(origin):
        advice += " If the gradient is just too large for float16, use opt_level='bf16'."
    return advice

"""From the origins that each rank's rerun found to one report."""

from collections.abc import Collection, Sequence
from typing import Any

from hvtrain.comm.grid import Grid
from hvtrain.faults.record import Record, Rerun
from hvtrain.report import Hint, Report, advise, make_report
from hvtrain.trace.origins import Origin

SKIP_HINT = Hint("on_fault='skip' drops such a batch and goes on.", about="on_fault='skip'")
_ANOTHER_MODEL = Hint(
    "If another model made it, watch that one too, and call it outside no_grad().", about="watch"
)
_FORWARD_ADVICE: dict[tuple[str, ...], str | Hint] = {  # by words in the operation's name
    ("log", "sqrt", "pow", "acos", "asin", "atanh"): "Clamp its input to the function's domain.",
    ("div", "reciprocal", "norm"): "Add an epsilon to the divisor.",
    ("exp",): "Subtract the maximum first, or use log_softmax or logsumexp.",
    ("softmax", "attention"): "Check for a row whose positions are all masked.",
    ("nll_loss",): Hint(
        "If a micro-batch can have only ignored targets, return (sum, count).", about="loss_fn"
    ),
}


def trace_back(reruns: Sequence[Rerun], grid: Grid) -> tuple[Origin, list[int]] | None:
    """The earliest birth among the origins that the ranks found, and the ranks that saw it."""
    births = [
        _birthplace(reruns, rank, origin, grid)
        for rank, rerun in enumerate(reruns)
        for origin in rerun.origins
    ]
    if not births:
        return None
    _, first = min(births, key=lambda birth: _causal_order(birth[1]))
    site = ("cause", "stage", "module", "phase", "name")
    alike = [rank for rank, o in births if all(o.get(key) == first.get(key) for key in site)]
    return first, sorted(set(alike))


def origin_report(record: Record, ranks: list[int], origin: Origin, *, scaled: bool) -> Report:
    value = origin["value"]
    stage = origin["stage"]
    module = origin["module"] or None
    phase = origin["phase"]
    evidence: dict[str, Any] = {"origin": origin}
    advice: list[str | Hint]
    if origin["cause"] == "input":
        kind = "bad-input"
        phase = "input"
        evidence["input"] = origin["name"]
        if "receiver" in origin:  # the module that was called with it
            stage = None
            module = origin["receiver"] or None
            message = (
                f"{origin['name']} holds {value}, and was computed by the code before this call."
            )
            advice = ["Check that code and its data.", _ANOTHER_MODEL]
        else:
            module = None
            message = f"{origin['name']} holds {value} before the model has touched it."
            if origin["examples"]:
                message += f" Such values are in {'; '.join(origin['examples'])}."
            remedy = "Fix the data or its preprocessing; the model is not at fault."
            advice = [remedy, SKIP_HINT, _ANOTHER_MODEL]
    elif origin["cause"] == "weight":
        kind = "nonfinite-update"
        module = origin["name"]
        message = f"'{module}' held {value} before this step began."
        advice = ["Check the initial weights and the optimizer's settings."]
    elif record.status.spoilt_phase == "forward":
        kind = "nonfinite-forward"
        message = _describe(origin)
        advice = [_forward_advice(origin, record.ruled_out), SKIP_HINT]
    else:
        kind = "nonfinite-backward"
        message = f"The loss was finite. {_describe(origin)}"
        if scaled:
            message += " It does so at loss scale 1 too, so this is no overflow."
        advice = [_backward_advice(origin, record.ruled_out), SKIP_HINT]
    if "model" in origin:
        message += f" That is in {origin['model']}, the model of another watch block."
    return make_report(
        kind,
        message,
        advise(*advice, ruled_out=record.ruled_out),
        step=record.step,
        ranks=ranks,
        stage=stage,
        microbatch=origin["microbatch"],
        module=module,
        phase=phase,
        evidence=evidence,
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
    reruns: Sequence[Rerun], rank: int, origin: Origin, grid: Grid
) -> tuple[int, Origin]:
    rank = origin.get("rank", rank)  # it may have come from another tensor rank, in a sum
    while origin["cause"] == "arrival":
        place = grid.place_of(rank)
        replica = grid.select(replica=place.replica, tensor_rank=place.tensor_rank)
        senders = [peer for peer in replica if origin["key"] in reruns[peer].sent]
        if not senders:
            return rank, origin | {"cause": "operation", "operation": "a transfer", "inputs": []}
        origin = reruns[senders[0]].sent[origin["key"]]
        rank = origin.get("rank", senders[0])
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


def _forward_advice(origin: Origin, ruled_out: Collection[str]) -> str:
    advice = [
        sentence
        for words, sentence in _FORWARD_ADVICE.items()
        if any(word in origin["operation"] for word in words)
    ]
    if _overflows_float16(origin):
        advice += [
            "float16 ends at 65504, and loss scaling cannot cure an overflow in the forward pass.",
            "Compute this module in float32.",
            Hint("Or use opt_level='bf16'.", about="opt_level='bf16'"),
        ]
    if not advice:
        return "Check this operation's inputs, and the learning rate."
    return advise(*advice, ruled_out=ruled_out) or "Check this operation's inputs."


def _backward_advice(origin: Origin, ruled_out: Collection[str]) -> str:
    if origin["phase"] == "forward":
        return (
            "The forward pass discarded this value, as torch.where does, but its derivative still "
            "multiplies it by zero. Make the operation's input safe instead of masking its output."
        )
    advice = (
        "Some derivatives are infinite where the value is not, as sqrt's is at 0: add an epsilon."
    )
    if _overflows_float16(origin):
        remedy = "If the gradient is just too large for float16, use opt_level='bf16'."
        return advise(advice, Hint(remedy, about="opt_level='bf16'"), ruled_out=ruled_out)
    return advice

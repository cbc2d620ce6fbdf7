"""Reports for a race that was caught in the act, and for a fault that does not recur."""

from typing import Any

from hvtrain.faults.report import Report, make_report, place_of

_ADVICE = (
    "Look for code that uses streams of its own or non_blocking copies, or that overwrites a "
    "tensor it has already returned; each needs wait_stream and record_stream. To see both "
    "accesses, run on devices=['cpu', ...] with HVTRAIN_CHECK_STREAMS=1. If there is no such "
    "code, suspect the hardware, and run `hvtrain doctor`."
)
_OWN_LOOP_ADVICE = (
    "Look for code that uses streams of its own or non_blocking copies; each needs wait_stream and "
    "record_stream. watch(..., check_streams=True) names both accesses. If there is no such code, "
    "look for randomness or state outside PyTorch, then suspect the hardware: run `hvtrain doctor`."
)


def race_advice(*, own_loop: bool) -> str:
    return _OWN_LOOP_ADVICE if own_loop else _ADVICE


def vanished_report(
    step: int, ranks: list[int], symptom: str, seen: dict[str, Any], *, own_loop: bool
) -> Report:
    """`seen` is the earliest place at which the step's own probes met a non-finite value."""
    where = f", first seen in the output of '{seen['module']}'" if seen.get("module") else ""
    hint = " trace='module' names the module even when a fault does not recur." * (not own_loop)
    return make_report(
        "stream-race",
        f"{'the loss' if symptom == 'losses' else 'a gradient'} was not finite{where}. A replay "
        "with the same data, weights and randomness, waiting after every operation, was finite, so "
        "the arithmetic is not to blame: this is a race, or a passing hardware fault.",
        race_advice(own_loop=own_loop) + hint,
        step=step,
        ranks=ranks,
        evidence={"recurs_when_serialised": False},
        **place_of(seen),
    )


def race_report(step: int, rank: int, failure: dict[str, Any]) -> Report:
    race = failure["race"]
    return make_report(
        "stream-race",
        f"{race['earlier']}, then {race['later']}, and no event orders the two.",
        f"{race['missing'][0].upper()}{race['missing'][1:]}.",
        step=step,
        ranks=[rank],
        evidence={
            "accesses": [race["earlier"], race["later"]],
            "missing_wait": race["missing"],
            "traceback": failure["traceback"],
        },
        **place_of(failure),
    )

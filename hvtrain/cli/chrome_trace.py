"""A schedule's timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

from typing import Any

from hvtrain.pipeline.schedule.actions import Kind
from hvtrain.pipeline.schedule.timeline import Timeline

TRACE_VERSION = 1
TRACE_MARK = "hvtrain_timeline_version"
MAX_ACTIONS = 250_000  # forward passes in a step, past which a timeline takes minutes to make
_MICROSECONDS_PER_UNIT = 1000
_PASSES = {
    Kind.FORWARD: "forward",
    Kind.BACKWARD: "backward",
    Kind.INPUT_GRADIENT: "input gradient",
    Kind.WEIGHT_GRADIENT: "weight gradient",
}


def chrome_trace(timeline: Timeline, schedule: str, assumption: str) -> dict[str, Any]:
    """The timeline's unit is an average forward pass, and is shown as a millisecond."""
    title = f"{schedule}: the cost model's timeline, not a measurement ({assumption})"
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}
    ]
    for worker in range(timeline.workers):
        name = {"name": f"device {worker}"}
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": worker + 1, "args": name})
    for (kind, stage, microbatch), worker, start, end in timeline.spans:
        # Whole numbers, because viewers drop slices that overlap by a rounding error.
        began = round(start * _MICROSECONDS_PER_UNIT)
        ended = round(end * _MICROSECONDS_PER_UNIT)
        events.append(
            {
                "ph": "X",
                "name": f"{_PASSES[kind]} {microbatch}",
                "cat": _PASSES[kind],
                "pid": 1,
                "tid": worker + 1,
                "ts": began,
                "dur": ended - began,
                "args": {"stage": stage, "microbatch": microbatch},
            }
        )
    about = {TRACE_MARK: TRACE_VERSION, "source": title, "unit": "1 ms is an average forward pass"}
    return {"otherData": about, "displayTimeUnit": "ms", "traceEvents": events}

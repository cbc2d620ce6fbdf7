"""A timeline as text: a row for each device, and a character for each slice of time."""

from collections.abc import Iterator
from string import ascii_lowercase, ascii_uppercase, digits

from hvtrain.pipeline.schedule.actions import Kind
from hvtrain.pipeline.schedule.timeline import Timeline

_WIDTH = 88
_MOST_BANDS = 3
_IDLE = "."
_SYMBOLS = {
    Kind.FORWARD: (digits, "forward"),
    Kind.BACKWARD: (ascii_lowercase[:10], "backward"),
    Kind.INPUT_GRADIENT: (ascii_lowercase[:10], "input gradient"),
    Kind.WEIGHT_GRADIENT: (ascii_uppercase[:10], "weight gradient"),
}


def draw(timeline: Timeline) -> Iterator[str]:
    """The timeline's unit is an average forward pass. Even the shortest action gets a column."""
    per_unit = max(1, min(4, int(_WIDTH / timeline.makespan)))
    rows: list[list[str]] = [[] for _ in range(timeline.workers)]
    for (kind, _, microbatch), worker, start, end in timeline.spans:
        row = rows[worker]
        row += _IDLE * (round(start * per_unit) - len(row))
        row += _SYMBOLS[kind][0][microbatch % 10] * max(1, round(end * per_unit) - len(row))
    columns = max(map(len, rows))
    lines = ["".join(row).ljust(columns, _IDLE) for row in rows]
    starts = list(range(0, columns, _WIDTH))
    separator = ""
    if len(starts) > _MOST_BANDS:
        starts = [0, columns - _WIDTH]
        separator = "(the steady middle is left out)"
    for start in starts:
        if start:
            yield separator
        for worker, line in enumerate(lines):
            yield f"device {worker:<3} {line[start : start + _WIDTH]}"
    used = {span.action.kind for span in timeline.spans}
    key = [f"{s[0]}-{s[-1]} {meaning}" for kind, (s, meaning) in _SYMBOLS.items() if kind in used]
    yield f"{', '.join(key)}, by the micro-batch's last digit; {_IDLE} idle"

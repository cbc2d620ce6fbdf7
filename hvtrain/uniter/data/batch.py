"""Pack rows of text and regions into the model's input.

Rows lie end to end with no padding, and every index that the model needs is worked out here,
on the host, so that a forward pass never has to wait for the device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hvtrain.uniter.data.image_db import Regions

REGION_TYPE = 1


class Row(NamedTuple):
    """One sequence through the encoder: tokens, with their specials, and then regions."""

    tokens: Sequence[int]
    regions: Regions
    token_types: Sequence[int] | None = None
    region_types: np.ndarray | None = None


class Example(NamedTuple):
    """Rows that a head or a loss needs together, so they always share a micro-batch."""

    id: str
    rows: Sequence[Row]
    label: Any = None
    database: str = ""  # of its text

    @property
    def positions(self) -> int:
        return sum(len(row.tokens) + len(row.regions.boxes) for row in self.rows)

    def describe_nonfinite(self) -> str | None:
        """The example and its images, if it holds a NaN or an infinity."""
        images = dict.fromkeys(name for row in self.rows for name in row.regions.nonfinite())
        own = f"example {self.id!r} of {self.database}"
        if images:
            return f"{own}, in {' and '.join(images)}"
        if isinstance(self.label, np.ndarray) and not np.isfinite(self.label).all():
            return f"{own}, in its label"
        return None


class Microbatch(NamedTuple):
    inputs: dict[str, Any]
    target: dict[str, Any]


class Packing:
    """Where each row's tokens and regions fall in the packed sequence."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.rows = [row for example in examples for row in example.rows]
        self.token_counts = np.array([len(row.tokens) for row in self.rows])
        self.region_counts = np.array([len(row.regions.boxes) for row in self.rows])
        self.lengths = self.token_counts + self.region_counts
        self.first_tokens = np.cumsum(self.lengths) - self.lengths
        self.tokens = _ranges(self.first_tokens, self.token_counts)
        self.regions = _ranges(self.first_tokens + self.token_counts, self.region_counts)

    def inputs(self, picks: np.ndarray | None) -> dict[str, Any]:
        """`picks` are the packed positions whose outputs the head reads; None is all."""
        rows = self.rows
        order = np.empty(self.lengths.sum(), np.int64)
        order[np.concatenate([self.tokens, self.regions])] = np.arange(len(order))
        token_types = [row.token_types or [0] * len(row.tokens) for row in rows]
        region_types = [
            np.full(count, REGION_TYPE) if row.region_types is None else row.region_types
            for row, count in zip(rows, self.region_counts, strict=True)
        ]
        return {
            "input_ids": np.array([token for row in rows for token in row.tokens], np.int64),
            "position_ids": _ranges(np.zeros_like(self.token_counts), self.token_counts),
            "txt_type_ids": np.array([kind for kinds in token_types for kind in kinds], np.int64),
            "img_feat": np.concatenate([row.regions.features for row in rows]),
            "img_pos_feat": np.concatenate([row.regions.boxes for row in rows]),
            "img_type_ids": np.concatenate(region_types),
            "order": order,
            "layout": {**row_layout(self.lengths), "picks": picks},
        }


def pooled_inputs(examples: Sequence[Example]) -> dict[str, Any]:
    """The input for a head that reads only each row's first token."""
    packing = Packing(examples)
    return packing.inputs(packing.first_tokens)


def row_layout(lengths: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
    """Where rows of these lengths lie, packed and padded."""
    mask = present(np.asarray(lengths))
    return {
        "offsets": np.cumsum([0, *lengths], dtype=np.int32),  # where each begins, and the end
        "mask": mask,
        "slots": np.flatnonzero(mask),  # for each packed position, its place in the mask
        **share_out(np.asarray(lengths)),
    }


def share_out(lengths: np.ndarray) -> dict[str, np.ndarray]:
    """Rows of unlike lengths, put several to a bin as long as the longest, to spare padding."""
    width = int(lengths.max())
    starts = np.empty_like(lengths)
    filled = np.zeros_like(lengths)
    for row in np.argsort(-lengths, kind="stable"):
        first = np.argmax(filled + lengths[row] <= width)
        starts[row] = first * width + filled[first]
        filled[first] += lengths[row]
    rows = np.full((np.count_nonzero(filled), width), -1, np.int32)
    slots = _ranges(starts, lengths)
    rows.flat[slots] = np.repeat(np.arange(len(lengths)), lengths)
    return {"bin_rows": rows, "bin_slots": slots}  # the row at each place; each position's place


def present(lengths: np.ndarray) -> np.ndarray:
    """Rows by positions: true where a padded row would have content."""
    return np.asarray(np.arange(lengths.max()) < lengths[:, None])


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    ends = np.cumsum(counts)
    return np.asarray(np.repeat(starts - (ends - counts), counts) + np.arange(ends[-1]))

"""Where each example of a padded batch begins and ends, by its attention masks and its labels."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hvtrain.pipeline.label_counts import IGNORED

_MASK = "attention_mask"


class Axis(NamedTuple):
    """Dimension 1 of some inputs. An encoder-decoder's batch has two such axes."""

    keys: list[str]
    width: int
    starts: np.ndarray  # for each example, its first column that is needed
    ends: np.ndarray
    is_solid: bool  # whether its mask is one from each start to each end
    labels: np.ndarray  # how many each example has

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts


def find_axes(inputs: Any, target: Any, examples: int) -> list[Axis]:
    """None if a mask or the labels are on a card, since reading them would make the host wait."""
    if not isinstance(inputs, Mapping):
        return []
    masks: dict[int, list[np.ndarray]] = defaultdict(list)
    labels: dict[int, list[np.ndarray]] = defaultdict(list)
    for key, value in [*inputs.items(), ("target", target)]:
        is_mask = str(key).endswith(_MASK)
        if not (is_mask or key in ("labels", "target")) or not _has_rows(value, examples):
            continue
        if not value.is_cpu:
            return []
        if is_mask:
            masks[value.size(1)].append((value != 0).numpy())
        elif key == "labels" or bool((value == IGNORED).any()):
            # A target that marks padding in another way is left to the proof.
            labels[value.size(1)].append((value != IGNORED).numpy())
    axes = []
    for width in masks.keys() | labels.keys():
        keys = sorted(key for key, value in inputs.items() if is_along(value, examples, width))
        if keys:
            axes.append(_axis(keys, masks[width], labels[width], (examples, width)))
    return sorted(axes, key=lambda axis: axis.keys)


def is_along(value: Any, examples: int, width: int) -> bool:
    """Whether it has that width, and a row for each example or one for all."""
    if not isinstance(value, Tensor) or value.is_nested or value.is_sparse or value.dim() < 2:
        return False
    return value.size(0) in (1, examples) and value.size(1) == width


def _has_rows(value: Any, examples: int) -> bool:
    if not isinstance(value, Tensor) or value.is_nested or value.dim() != 2:
        return False
    return value.size(1) > 1 and len(value) == examples and not value.is_sparse


def _axis(
    keys: list[str], masks: list[np.ndarray], labels: list[np.ndarray], shape: tuple[int, int]
) -> Axis:
    nothing = np.zeros(shape, dtype=bool)
    is_token = np.logical_or.reduce([nothing, *masks])
    is_labelled = np.logical_or.reduce([nothing, *labels])
    needed = is_token | is_labelled
    needed[:, :-1] |= is_labelled[:, 1:]  # a label may be predicted from the column before it
    # Without a mask, what comes before the labels is a prompt. An empty example keeps one column.
    needed[:, 0] |= ~is_token.any(1)
    starts = needed.argmax(1)
    ends = shape[1] - needed[:, ::-1].argmax(1)
    is_solid = len(masks) == 1 and np.array_equal(is_token.sum(1), ends - starts)
    return Axis(keys, shape[1], starts, ends, is_solid, is_labelled.sum(1))

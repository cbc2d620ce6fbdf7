"""Entries of a batch in which an example has any number of rows, such as its images' patches.

The batch itself tells whose rows they are: by the placeholder tokens in each example's text, by a
grid that gives each image's size, or by a count for each example.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

Bounds = Sequence[int]  # the row at which each example begins, and the end

_MARKER = re.compile(r"(image|video|audio)_token_(id|index)")
_TOKENS = "inputs['input_ids']"


def markers_of(model: nn.Module) -> dict[str, int]:
    """The placeholder token of each medium, as a transformers configuration names it."""
    markers = {}
    for module in model.modules():
        settings = getattr(vars(module).get("config"), "__dict__", {})
        for key, value in settings.items():
            if (match := _MARKER.fullmatch(key)) and isinstance(value, int):
                markers[match[1]] = value
    return markers


def packed_bounds(
    entries: Mapping[str, Any], examples: int, markers: Mapping[str, int]
) -> dict[str, Bounds]:
    """Only for the entries that do not simply have one row for each example."""
    tensors = {
        name: value
        for name, value in entries.items()
        if name.startswith("inputs") and isinstance(value, Tensor) and value.dim()
    }
    tokens = tensors.get(_TOKENS)
    found: dict[str, Bounds] = {}
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or tensor.dim() < 2:
            continue
        if markers and tokens is not None and tensor.shape[:2] != tokens.shape:
            found |= _by_markers(name, tensors, tokens, markers)
        if name not in found and len(tensor) not in (1, examples):
            found |= _by_counts(name, len(tensor), entries, examples)
    plain = list(range(examples + 1))
    return {name: bounds for name, bounds in found.items() if bounds != plain}


def _by_markers(
    name: str, tensors: dict[str, Tensor], tokens: Tensor, markers: Mapping[str, int]
) -> dict[str, Bounds]:
    """The rows are shared out as the placeholders are, and what describes them goes along."""
    rows = len(tensors[name])
    examples = len(tokens)
    if rows == examples and tensors[name].dim() == 2:
        return {}
    # A medium that the entry is named after is tried first.
    for medium in sorted(markers, key=lambda medium: medium not in name):
        # For each example, how many placeholders the examples before it have.
        before = [0, *accumulate((tokens == markers[medium]).sum(-1).tolist())]
        if not before[-1] or any(rows * count % before[-1] for count in before):
            continue
        bounds = [rows * count // before[-1] for count in before]
        found: dict[str, Bounds] = {name: bounds}
        items = bounds  # the images, of which each may have many rows
        for other, grid in tensors.items():
            if not _is_grid(grid):
                continue
            starts = [0, *accumulate(_sizes(grid))]
            if starts[-1] == rows and set(bounds) <= set(starts):
                items = [starts.index(bound) for bound in bounds]
                found[other] = items
        if items[-1] not in (1, examples):
            for other, tensor in tensors.items():
                if len(tensor) == items[-1]:
                    found.setdefault(other, items)
        return found
    return {}


def _by_counts(
    name: str, rows: int, entries: Mapping[str, Any], examples: int
) -> dict[str, Bounds]:
    for other, value in entries.items():
        sizes: list[int] = []
        if isinstance(value, Tensor):
            # Reading one that is on a card would make the host wait in every step.
            if value.is_cpu and (_is_grid(value) or _is_whole_numbers(value, 1)):
                sizes = _sizes(value)
        elif isinstance(value, list | tuple) and all(type(item) is int for item in value):
            sizes = list(value)
        fits = len(sizes) == examples and sum(sizes) == rows and min(sizes) > 0
        if fits and other.startswith("inputs"):
            return {name: [0, *accumulate(sizes)]}
    return {}


def _is_grid(tensor: Tensor) -> bool:
    """A row for each image: its height and width, after its frames if it has any."""
    return _is_whole_numbers(tensor, 2) and tensor.size(1) in (2, 3)


def _is_whole_numbers(tensor: Tensor, dimensions: int) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.dim() == dimensions and not is_inexact and not tensor.is_sparse


def _sizes(tensor: Tensor) -> list[int]:
    if tensor.dim() == 2:  # a grid
        return tensor.prod(1).tolist()
    return tensor.tolist()

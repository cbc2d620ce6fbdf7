"""Picks of the best scores, as a router makes them. Where two scores tie, rounding decides, and
two healthy runs may then go different ways. These make them go the same way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hvtrain.internals import no_function_modes

CHOOSERS = frozenset({"topk", "argmax", "max", "sort", "argsort"})
_NEAR_TIE = 1e-3  # relative to the best score


class Choices:
    """Those of one run. Where scores tie, it makes the picks that `guide` lists for each call.
    If it is `pinned`, it always picks the first."""

    def __init__(self, *, pinned: bool = False, guide: Sequence[Tensor | None] = ()) -> None:
        self._pinned = pinned
        self._guide = guide
        self.picks: list[Tensor] = []  # of each call
        self.among: set[int] = set()  # how many there were to pick from, along a last dimension
        self._ties: list[Tensor] = []

    def has_tied(self) -> bool:
        return any(map(bool, self._ties))

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        dim = _dimension_of(func.__name__, args, kwargs)
        if dim is None:
            return result
        scores = args[0]
        with no_function_modes():
            own = result
            if not isinstance(result, Tensor):
                own = result.indices
            is_kept = own.dim() == scores.dim()
            if not is_kept:
                own = own.unsqueeze(dim)
            picks = self._picks(scores.detach(), dim, own)
            self.picks.append(picks)
            if dim in (-1, scores.dim() - 1):
                self.among.add(scores.size(dim))
            if picks is own:
                return result
            values = scores.gather(dim, picks)
            if not is_kept:
                values = values.squeeze(dim)
                picks = picks.squeeze(dim)
        if isinstance(result, Tensor):
            return picks
        return type(result)((values, picks))

    def _picks(self, scores: Tensor, dim: int, own: Tensor) -> Tensor:
        if self._pinned:
            return torch.ones_like(own).cumsum(dim) - 1
        best = scores.topk(min(own.size(dim) + 1, scores.size(dim)), dim).values.float()
        size = best.nan_to_num(0.0, 0.0, 0.0).abs().amax(dim, keepdim=True)
        margin = size * max(_NEAR_TIE, 4 * torch.finfo(scores.dtype).eps)
        self._ties.append((best.diff(dim=dim).abs() <= margin).any())
        number = len(self.picks)
        if number >= len(self._guide):
            return own
        guide = self._guide[number]
        if guide is None or guide.shape != own.shape or guide.max() >= scores.size(dim):
            return own
        apart = (scores.gather(dim, guide) - scores.gather(dim, own)).abs()
        return torch.where((apart <= margin).all(dim, keepdim=True), guide, own)


def joined_picks(pieces: Sequence[Sequence[Tensor]]) -> list[Tensor | None]:
    """A guide for the run on joined examples, from the picks for each piece of them."""
    return [
        torch.cat(picks) if len({own.shape[1:] for own in picks}) == 1 else None
        for picks in zip(*pieces, strict=False)
    ]


def _dimension_of(name: str, args: Any, kwargs: dict[str, Any]) -> int | None:
    """That along which the call ranks floating-point scores, if it does."""
    if not args:
        return None
    scores, *given = args
    if not isinstance(scores, Tensor) or not scores.is_floating_point() or not scores.numel():
        return None
    if name == "topk":
        given = given[1:]  # after k
    if given:
        dim = given[0]
    elif name.endswith("max"):
        dim = kwargs.get("dim")
    else:
        dim = kwargs.get("dim", -1)
    if type(dim) is int and scores.dim() and scores.size(dim) > 1:
        return dim
    return None

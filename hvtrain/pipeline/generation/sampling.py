"""Sampling draws from a copy of PyTorch's random streams, so that training's are left alone.

The copy carries on from call to call, or two calls would give the same samples. It is taken anew
after `torch.manual_seed`, so a seed gives the samples that it gives in one process.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch

from hvtrain.comm.group import Group
from hvtrain.randomness import Randomness, randomness_kept

_seedings = 0


class SamplingStreams:
    def __init__(self) -> None:
        self._own = Randomness(())
        self._taken_after = -1  # this many seedings

    @contextmanager
    def in_use(self, streams: Sequence[torch.Generator], replica: Group) -> Iterator[None]:
        _count_seedings()
        with randomness_kept(streams):
            if self._taken_after == _seedings:
                self._own.restore()
            self._taken_after = _seedings
            # Each rank samples for itself, and all must pick the same tokens.
            states = [stream.get_state() for stream in streams]
            replica.broadcast(states, replica.ranks[0])
            for stream, state in zip(streams, states, strict=True):
                stream.set_state(state)
            try:
                yield
            finally:
                self._own = Randomness(streams)


@cache
def _count_seedings() -> None:
    """A stream's state cannot show that it was given the same seed again."""
    seed_all = torch.cuda.manual_seed_all  # which torch.manual_seed calls, with or without a GPU

    @wraps(seed_all)
    def counted(*args: Any, **kwargs: Any) -> None:
        global _seedings
        _seedings += 1
        seed_all(*args, **kwargs)

    torch.cuda.manual_seed_all = counted

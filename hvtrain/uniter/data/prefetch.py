"""Assemble micro-batches ahead of their use, and hand them over as tensors."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvtrain.uniter.config.architecture import Architecture
from hvtrain.uniter.data.batch import Microbatch
from hvtrain.uniter.data.sampler import WHOLE, Cut
from hvtrain.uniter.data.source import Draw, Source
from hvtrain.uniter.data.workers import Workers


class Order(NamedTuple):
    """Batches of one source that are packed together."""

    source: int
    draws: Sequence[Draw]
    cut: Cut = WHOLE


class Assembler:
    """Its workers start at first use, and serve training and validation until it is closed."""

    def __init__(
        self, sources: Sequence[Source], sizes: Architecture, workers: int = 0, pin: bool = False
    ) -> None:
        self.sources = sources
        self._assemble = partial(_assemble, sources, sizes)
        self._count = workers
        self._pin = pin and torch.cuda.is_available()
        self._workers: Workers | None = None

    def assemble(self, order: Order) -> list[Microbatch]:
        """In this process."""
        return [as_tensors(microbatch) for microbatch in self._assemble(order)]

    def stream(self, orders: Iterable[Order], ahead: int) -> Iterator[list[Microbatch]]:
        """Keep at least `ahead` orders under way."""
        if not self._count:
            return map(self.assemble, orders)
        if self._workers is None:
            gpu = torch.cuda.current_device() if self._pin else None
            self._workers = Workers(self._assemble, self._count, partial(_allocate, gpu))
        return self._workers.map(orders, max(ahead, self._count))

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()


def as_tensors(microbatch: Microbatch) -> Microbatch:
    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert(child) for key, child in value.items()}
        if isinstance(value, np.ndarray):
            return torch.as_tensor(value)
        return value

    return Microbatch(convert(microbatch.inputs), convert(microbatch.target))


def _assemble(sources: Sequence[Source], sizes: Architecture, order: Order) -> list[Microbatch]:
    return sources[order.source].assemble(order.draws, sizes, order.cut)


def _allocate(pin_for: int | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    if pin_for is not None:
        torch.cuda.set_device(pin_for)  # or this thread would open a context on GPU 0
    return torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=pin_for is not None)

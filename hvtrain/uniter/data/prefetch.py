"""Assemble batches ahead of their use, in worker processes, and hand them over as tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from hvtrain.errors import InputError
from hvtrain.uniter.config.architecture import Architecture
from hvtrain.uniter.data.batch import Microbatch
from hvtrain.uniter.data.source import Source

# A tensor leaves a worker through shared memory, which costs an open file. With a dozen tensors
# a micro-batch that would pass the limit on open files, so small arrays go through the pipe.
_SHARED_FROM_BYTES = 2**18


class Order(NamedTuple):
    """All that determines a batch, whichever process makes it."""

    source: int
    keys: np.ndarray
    seed: Sequence[int]


def as_tensors(microbatch: Microbatch, pin: bool = False) -> Microbatch:
    def convert(array: Any) -> torch.Tensor:
        tensor = torch.as_tensor(array)
        return tensor.pin_memory() if pin else tensor

    return _map_arrays(convert, microbatch)


def _map_arrays(convert: Callable[[Any], Any], microbatch: Microbatch) -> Microbatch:
    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: visit(child) for key, child in value.items()}
        return convert(value) if isinstance(value, np.ndarray | torch.Tensor) else value

    return Microbatch(visit(microbatch.inputs), visit(microbatch.target), microbatch.units)


@dataclass
class Batch:
    source: int
    microbatches: list[Microbatch]

    def pin_memory(self) -> "Batch":
        """DataLoader calls this, on a thread of its own."""
        return Batch(self.source, [as_tensors(m, pin=True) for m in self.microbatches])


@dataclass
class Assembler(Dataset[Batch | InputError]):
    sources: Sequence[Source]
    sizes: Architecture
    pieces: int = 1
    workers: int = 0
    pin: bool = False

    def __getitem__(self, order: Order) -> Batch | InputError:
        rng = np.random.default_rng(order.seed)
        try:
            cut = self.sources[order.source].assemble(order.keys, rng, self.pieces, self.sizes)
        except InputError as error:
            return error  # if it were raised, DataLoader would put a traceback in its message
        return Batch(order.source, [_map_arrays(_share_if_large, m) for m in cut])

    def batches(self, orders: Iterable[Order], ahead: int) -> Iterator[Batch]:
        """Keep about `ahead` batches ready."""
        parallel: dict[str, Any] = {}
        if self.workers:
            # Forked workers share the indexes and the mapped databases, where others would copy.
            depth = max(2, -(-ahead // self.workers))
            parallel = {"multiprocessing_context": "fork", "prefetch_factor": depth}
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=orders,
            num_workers=self.workers,
            collate_fn=lambda batch: batch,
            pin_memory=self.pin and torch.cuda.is_available(),
            generator=torch.Generator(),  # or starting the loader would draw from the global one
            **parallel,
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield Batch(batch.source, [as_tensors(m) for m in batch.microbatches])


def _share_if_large(array: np.ndarray) -> Any:
    return torch.from_numpy(array) if array.nbytes >= _SHARED_FROM_BYTES else array

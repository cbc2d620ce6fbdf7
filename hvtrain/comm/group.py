"""A set of ranks, and its collectives. Nothing here is unpickled."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hvtrain.bits import as_flat, as_words
from hvtrain.comm.backends.base import Backend, Ranks, Wait
from hvtrain.comm.progress import Progress
from hvtrain.errors import DamagedCheckpointError, InputError, shared
from hvtrain.internals import no_dispatch

_BROADCAST_BYTES = 64 * 2**20
_SHARED_ERRORS = (DamagedCheckpointError, InputError, OSError)


class Group:
    """All its ranks make the same calls in the same order. It tells the watchdog of its waits."""

    def __init__(self, backend: Backend, ranks: Ranks, progress: Progress) -> None:
        self.ranks = ranks
        self.size = len(ranks)
        self._backend = backend
        self._progress = progress
        self._rank = backend.rank
        self._is_first = backend.rank == ranks[0]

    def gather_bytes(self, data: bytes, call: str, *, agreed: bool = False) -> list[bytes]:
        """Every rank's `data`. `agreed` vouches for their equal length, and may be quicker."""
        with self._waiting(call), no_dispatch():  # bookkeeping, of no concern to any probe
            if self.size == 1:
                return [data]
            row = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            rows = self._backend.allgather(row, self.ranks, agreed=agreed)
            return [peer.tobytes() for peer in rows.numpy()]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value."""
        return [json.loads(text) for text in self.gather_uneven(json.dumps(value).encode())]

    def gather_uneven(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, of any length."""
        # The lengths go first, because all rows of a gather must be equally long.
        lengths = [*map(int.from_bytes, self.gather_bytes(len(data).to_bytes(8), "gather"))]
        # Few distinct widths, because Horovod caches each one.
        rows = self.gather_bytes(data.ljust(1 << max(lengths).bit_length()), "gather")
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def allgather(self, flat: Tensor) -> Tensor:
        """A matrix of every rank's equally long tensor, on its device."""
        if flat.is_cuda:  # if this rank's own card hangs before it, the peers are not at fault
            self._progress.issued(torch.cuda.current_stream(flat.device).record_event())
        with self._waiting("allgather"):
            rows = self._backend.allgather(flat.view(torch.uint8), self.ranks, agreed=True)
        return rows.view(flat.dtype)

    def barrier(self) -> None:
        self.gather_bytes(b"\0", "barrier")

    @torch.no_grad()
    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        """Overwrite `tensors` with the root's, bit for bit, whatever their type and device."""
        if self.size == 1:
            return
        for batch in _batches(tensors):
            sizes = [tensor.nbytes for tensor in batch]
            data = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
            parts = list(zip(batch, data.split(sizes), strict=True))
            if self._rank == root:
                for tensor, part in parts:
                    part.copy_(as_words(as_flat(tensor), 1))
            with self._waiting("broadcast"):
                self._backend.broadcast(data, root, self.ranks)
            if self._rank != root:
                for tensor, part in parts:
                    aligned = part.clone()
                    tensor.copy_(aligned.view(tensor.dtype).view(tensor.shape))

    def allreduce(self, tensor: Tensor, name: str) -> Wait:
        """Start an in-place sum, after the current stream. Call the result on that stream."""
        return partial(self._finish_sum, self._backend.allreduce(tensor, name, self.ranks))

    def reduce_scatter(self, rows: Tensor, name: str) -> Wait:
        """The same for a matrix with a row for each rank. Only the row `place` becomes the sum."""
        return partial(self._finish_sum, self._backend.reduce_scatter(rows, name, self.ranks))

    @property
    def place(self) -> int:
        """This rank's number within the group."""
        return self.ranks.index(self._rank)

    def count_wrong_sums(self, device: torch.device | str, elements: int) -> int:
        """Try an allreduce. The first on a GPU also sets NCCL up, which blocks and allocates."""
        # Small whole numbers, so that the sum is exact in any order.
        terms = torch.arange(elements) * (1 + torch.tensor(self.ranks))[:, None] % 251
        summed = terms[self.place].to(device, torch.float32)
        with self._waiting("allreduce"):
            self._backend.allreduce(summed, f"hvtrain.trial.{summed.device.type}", self.ranks)()
            return int(torch.count_nonzero(summed.cpu() != terms.sum(0)))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Around long work with no collective in it: any rank's input or file error is all's."""
        problem = None
        try:
            with self._progress.busy():
                yield
        except _SHARED_ERRORS as error:
            problem = [[isinstance(error, kind) for kind in _SHARED_ERRORS].index(True), str(error)]
        # A rank that raised alone would leave the others waiting in their next collective.
        problems = [found for found in self.gather(problem) if found]
        if problems:
            kind, message = problems[0]
            raise shared(_SHARED_ERRORS[kind](message))

    def from_first(self, work: Callable[[], Any]) -> Any:
        """The JSON result of work that only the first rank does."""
        result = None
        with self.together():
            if self._is_first:
                result = work()
        return self.gather(result)[0]

    def require_agreement(self, settings: dict[str, Any]) -> None:
        digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
        if len(set(self.gather(digest))) == 1:  # the settings name every parameter, and are long
            return
        first, *others = self.gather(settings)
        difference = next(
            (
                f"{key}: rank {self.ranks[0]} has {first.get(key)}, and rank {rank} has "
                f"{other.get(key)}"
                for rank, other in zip(self.ranks[1:], others, strict=True)
                for key in first | other
                if first.get(key) != other.get(key)
            ),
            "the order of their parameters",
        )
        message = f"The ranks disagree on {difference}. All must build the same model and options."
        raise shared(InputError(message))

    def _finish_sum(self, wait: Wait) -> None:
        with self._waiting("allreduce"):
            wait()

    def _waiting(self, call: str) -> AbstractContextManager[None]:
        if self.size == self._backend.size:
            return self._progress.waiting(call, None)
        return self._progress.waiting(call, self.ranks)


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    batch = []
    size = 0
    for tensor in tensors:
        if not tensor.nbytes:
            continue
        batch.append(tensor)
        size += tensor.nbytes
        if size >= _BROADCAST_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch

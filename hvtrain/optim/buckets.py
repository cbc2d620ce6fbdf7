"""Gradients as views into flat buckets, each summed over its ranks as soon as it is complete."""

import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from hvtrain.comm.backends.base import Ranks, Wait
from hvtrain.devices.foreach import norms_of
from hvtrain.devices.worker import Worker
from hvtrain.errors import InputError
from hvtrain.internals import foreach_mul_
from hvtrain.weights.weight import Weight

BUCKET_BYTES = 16 * 2**20
SCATTERED_ELEMENTS = 2**18  # under a sharded optimizer, a weight of this size is reduce-scattered
_ALIGNMENT = 64  # elements; vectorised kernels are slower on a misaligned view
_ROW = 4096  # elements summed in float32; over millions at once, a CPU's norm is off by 0.1%


def flat_views(
    tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device, spare: int = 0
) -> tuple[Tensor, list[Tensor]]:
    """A zeroed flat buffer, and in it a view that is laid out like each tensor."""
    sizes = [-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    sizes[-1] += spare
    sizes[-1] += -sum(sizes) % _ROW
    flat = torch.zeros(sum(sizes), dtype=dtype, device=device)
    views = [
        part.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
        for tensor, part in zip(tensors, flat.split(sizes), strict=True)
    ]
    return flat, views


class Bucket:
    def __init__(self, weights: list[Weight], worker: Worker, spare: int = 0) -> None:
        first = weights[0]
        self.weights = weights
        self.stage = first.stage
        self.worker = worker
        self.group = first.copies
        self.name = f"hvtrain.gradients.{first.number}.{len(weights)}"
        tensors = [weight.tensor for weight in weights]
        self.flat, self.views = flat_views(tensors, first.tensor.dtype, first.tensor.device, spare)
        self.worker.device.place(self.flat)
        self._repeats = max(weight.repeats for weight in weights)
        pairs = zip(weights, self.views, strict=True)
        self._repeated = [view for weight, view in pairs if weight.repeats > 1]
        self.unfinished = len(weights)
        self.held = False
        self.wait: Wait | None = None
        self.keeps_own = False
        self._own: Tensor | None = None

    @property
    def summable(self) -> Tensor:
        if self.flat.is_complex():
            return torch.view_as_real(self.flat)
        return self.flat

    def start_sum(self) -> None:
        if self.group.size > 1:
            # The library waits for the current stream only, which must be the gradients' own.
            with self.worker.active():
                self._share_repeats()
                if self.keeps_own:
                    self._own = norms_of(self.views)
                else:
                    self._own = None
                self.worker.device.hand_over(self.flat)
                self.wait = self._start_collective()

    def finish_sum(self) -> None:
        if self.wait is not None:
            # On the stream that started it, which owns any staging buffer.
            with self.worker.active():
                self.wait()
                self.worker.device.hand_over(self.flat)
            self.wait = None

    def own_norms(self) -> Tensor:
        """Of each weight's gradient on this rank alone, unless that was not kept."""
        if self._own is None:
            return norms_of(self.views)
        return self._own

    def is_oversized(self) -> bool:
        """Whether finite gradients could overflow when summed over the ranks, or squared."""
        largest = self.summable.abs().amax().item() * self.group.size
        return largest > min(torch.finfo(self.summable.dtype).max, 1e17)

    def norm(self) -> Tensor:
        """Of the summed gradients."""
        return _norm_of_rows(self.summable.view(-1, _ROW))

    def _share_repeats(self) -> None:
        """Taking their mean keeps the copies equal, even if a kernel is not deterministic."""
        if self._repeated:
            foreach_mul_(self._repeated, 1 / self._repeats)

    def _start_collective(self) -> Wait:
        return self.group.allreduce(self.summable, self.name)


class ScatteredBucket(Bucket):
    """One large weight of a sharded optimizer. A replica gets the sum for its own share alone.

    The shares are the rows of the gradient's own memory, so nothing is copied. The other rows keep
    this replica's own gradient.
    """

    whole_norm: Tensor  # which `GradientBuckets` adds up from the replicas' shares

    def __init__(self, weight: Weight, worker: Worker) -> None:
        replicas = weight.copies.size
        super().__init__([weight], worker, spare=replicas)
        share = -(-weight.tensor.numel() // replicas)
        self._rows = self.flat[: replicas * share].view(replicas, share)

    def norm(self) -> Tensor:
        return self.whole_norm

    def norm_of_share(self) -> Tensor:
        share = self._rows[self.group.place]
        even = len(share) // _ROW * _ROW
        parts = share[:even].view(-1, _ROW), share[None, even:]
        return torch.hypot(*map(_norm_of_rows, parts))

    def _start_collective(self) -> Wait:
        return self.group.reduce_scatter(self._rows, self.name)


def _norm_of_rows(rows: Tensor) -> Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)
    return torch.linalg.vector_norm(torch.linalg.vector_norm(rows, dim=1, dtype=wide).double())


class GradientBuckets:
    """Losses are divided by the global count before the backward pass, so the sum over replicas
    is already their mean, and float16 cannot overflow on the way to it.

    `in_runs` has the numbers of the weights of which each replica updates one run of elements.
    """

    def __init__(
        self,
        weights: Iterable[Weight],
        workers: Mapping[int, Worker],
        *,
        in_runs: Container[int] = (),
    ) -> None:
        self.buckets = list(_fill_buckets(weights, workers, in_runs))
        self.used: set[int] = set()
        self._started = len(self.buckets)
        self._closing_stage: int | None = None
        self._counted: set[int] = set()
        self._open = False
        notify = weakref.WeakMethod(self._on_gradient)
        self._hooks = [
            weight.tensor.register_post_accumulate_grad_hook(
                partial(_notify, notify, index, weight.number)
            )
            for index, bucket in enumerate(self.buckets)
            for weight in bucket.weights
        ]

    def __del__(self) -> None:
        for hook in getattr(self, "_hooks", ()):
            hook.remove()

    def begin(self, *, reduce: bool = True, keep_own: bool = False) -> None:
        """With `keep_own`, the norms from before the allreduce are kept."""
        self.used = set()
        self._counted = set()
        self._started = 0
        self._closing_stage = None
        self._open = reduce
        for bucket in self.buckets:
            bucket.flat.zero_()
            bucket.keeps_own = keep_own
            bucket.unfinished = len(bucket.weights)
            bucket.held = False
            bucket.wait = None
            for weight, view in zip(bucket.weights, bucket.views, strict=True):
                if weight.tensor.grad is not view:
                    weight.tensor.grad = view

    def arm(self, stage: int, lent: Iterable[Tensor]) -> None:
        """Before the stage's last backward pass. Other stages will add to those that are `lent`."""
        self._closing_stage = stage
        late = {id(tensor) for tensor in lent}
        for bucket in self.buckets:
            if late and bucket.stage == stage:
                bucket.held = any(id(weight.tensor) in late for weight in bucket.weights)

    def reduce(self, stage: int) -> None:
        """After the stage's last backward pass."""
        self._closing_stage = None
        for bucket in self.buckets:
            if bucket.stage == stage:
                bucket.unfinished = 0  # the rest went unused in this pass
        self._start_complete_buckets()

    def finish(self) -> None:
        """Sum them all, complete or not, because the peers will."""
        self._open = False
        for _, alike in groupby(enumerate(self.buckets), key=lambda pair: pair[1].group):
            # One group at a time: NCCL's communicators may deadlock if they run side by side.
            numbered = list(alike)
            for index, bucket in numbered:
                if index >= self._started:
                    bucket.start_sum()
            for _, bucket in numbered:
                bucket.finish_sum()
        self._started = len(self.buckets)
        self._add_up_norms()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """They wait on the host, since a device may have no room for a second set."""
        copies = [bucket.worker.device.read(bucket.flat) for bucket in self.buckets]
        yield
        for bucket, copy in zip(self.buckets, copies, strict=True):
            bucket.flat.copy_(bucket.worker.device.upload(copy))

    def _add_up_norms(self) -> None:
        """So that every replica clips alike, and sees a NaN that is in another's share."""
        scattered = [bucket for bucket in self.buckets if isinstance(bucket, ScatteredBucket)]
        for worker, of_worker in groupby(scattered, key=lambda bucket: bucket.worker):
            buckets = list(of_worker)
            with worker.active():
                squares = torch.stack([bucket.norm_of_share() for bucket in buckets]).square()
                worker.device.hand_over(squares)
                buckets[0].group.allreduce(squares, f"{buckets[0].name}.norms")()
                for bucket, norm in zip(buckets, squares.sqrt(), strict=True):
                    bucket.whole_norm = norm

    def _on_gradient(self, index: int, number: int) -> None:
        if not self._open:
            return
        self.used.add(number)
        bucket = self.buckets[index]
        if bucket.wait is not None:
            name = next(weight.name for weight in bucket.weights if weight.number == number)
            raise InputError(
                f"'{name}' got more gradient after its allreduce had begun. If the model calls "
                "torch.utils.checkpoint, pass use_reentrant=False, or use recompute=True."
            )
        if bucket.stage == self._closing_stage and number not in self._counted:
            self._counted.add(number)
            bucket.unfinished -= 1
            self._start_complete_buckets()

    def _start_complete_buckets(self) -> None:
        # Strictly in order: torch.distributed pairs collectives by order alone.
        while self._started < len(self.buckets):
            bucket = self.buckets[self._started]
            if bucket.unfinished or bucket.held or bucket.weights[0].is_tied:
                return
            bucket.start_sum()
            self._started += 1


def _notify(method: weakref.WeakMethod, index: int, number: int, _: Tensor) -> None:
    if on_gradient := method():
        on_gradient(index, number)


def _fill_buckets(
    weights: Iterable[Weight], workers: Mapping[int, Worker], in_runs: Container[int]
) -> Iterator[Bucket]:
    """In the order in which backward passes finish. Tied weights go last, in an order that all
    their stages agree on."""

    def kind(weight: Weight) -> tuple[bool, Ranks, int, str]:
        stage = 0
        if not weight.is_tied:
            stage = -weight.stage
        return weight.is_tied, weight.copies.ranks, stage, str(weight.tensor.dtype)

    for _, alike in groupby(sorted(weights, key=lambda w: (kind(w), -w.number)), key=kind):
        gathered: list[Weight] = []
        size = 0
        for weight in alike:
            if weight.number in in_runs and _is_worth_scattering(weight):
                yield ScatteredBucket(weight, workers[weight.stage])
                continue
            gathered.append(weight)
            size += weight.tensor.nbytes
            if size >= BUCKET_BYTES:
                yield Bucket(gathered, workers[gathered[0].stage])
                gathered = []
                size = 0
        if gathered:
            yield Bucket(gathered, workers[gathered[0].stage])


def _is_worth_scattering(weight: Weight) -> bool:
    """A tied weight's copies are not only its replicas, among which its shares are dealt."""
    is_large = weight.tensor.numel() >= SCATTERED_ELEMENTS
    return is_large and weight.tensor.is_floating_point() and not weight.is_tied

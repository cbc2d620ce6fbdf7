"""Give the optimizer the reduced gradients, and let it update this rank's weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from hvtrain.devices.foreach import copy_all
from hvtrain.devices.worker import Worker
from hvtrain.optim.buckets import Bucket, GradientBuckets, flat_views
from hvtrain.optim.edits import Edits
from hvtrain.optim.fusing import fused
from hvtrain.optim.offload import Downloads
from hvtrain.optim.several import Optimizers
from hvtrain.weights.masters import MasterWeights
from hvtrain.weights.weight import Weight


class Update:
    """It lasts until the weights move, are frozen or thawed, or join the optimizer."""

    def __init__(
        self,
        optimizers: Optimizers,
        masters: MasterWeights,
        weights: list[Weight],
        workers: Mapping[int, Worker],
        *,
        fuses: bool,
    ) -> None:
        self._fuses = fuses
        self._optimizers = optimizers
        self._masters = masters
        self._weights = weights
        self._workers = {weight.device: workers[weight.stage] for weight in weights}.values()
        trained = [weight for weight in weights if weight.tensor.requires_grad]
        in_runs = {weight.number for weight in trained if masters.is_cut(weight.tensor)}
        self.gradients = GradientBuckets(trained, workers, in_runs=in_runs)
        self._downloads = None
        if masters.are_on_host:
            self._downloads = Downloads(set(workers.values()))
        self.edits = Edits(weight for weight in weights if masters.is_wider(weight.tensor))
        self.factor = 1.0  # the latest update's
        self._master_gradients = {
            bucket: self._in_float32(bucket)
            for bucket in self.gradients.buckets
            if any(masters.is_wider(weight.tensor) for weight in bucket.weights)
        }

    def apply(self, factor: float, was_used: Callable[[int], bool]) -> None:
        """`factor` unscales and clips. A weight that no rank used gets no gradient."""
        self.factor = factor
        with self._on_the_workers_streams():
            self._masters.before_update()
            if self.edits.are_possible():
                self._masters.follow_edits()
            self._fill_master_gradients()
            for bucket in self.gradients.buckets:
                self._hand_over(bucket, was_used)
            for optimizer in self._optimizers:
                with fused(optimizer) if self._fuses else nullcontext():
                    optimizer.step()
            self._masters.copy_to_model(w.tensor for w in self._weights if was_used(w.number))
        self.edits.note_update()

    def clear_gradients(self) -> None:
        for weight in self._weights:
            weight.tensor.grad = weight.updated.grad = None

    def place_state(self) -> None:
        """Bring each weight's master and optimizer state to its device."""
        self.clear_gradients()
        self._masters.before_update()
        for weight in self._weights:
            place: Callable[[Tensor], Tensor] = weight.device.place
            weight.tensor.data = place(weight.tensor.data)
            if self._masters.is_on_host(weight.tensor):
                place = Tensor.cpu
            weight.updated.data = place(weight.updated.data)
            for optimizer in self._optimizers:
                state = optimizer.state.get(weight.updated, {})
                for key, value in state.items():
                    if isinstance(value, Tensor) and not (value.is_cpu and key == "step"):
                        state[key] = place(value)

    @contextmanager
    def _on_the_workers_streams(self) -> Iterator[None]:
        """The allocator gives no stream another's memory, so only here is the passes' reused."""
        with ExitStack() as stack:
            for worker in self._workers:
                worker.enter()
                stack.callback(worker.leave)
                stack.enter_context(worker.active())
            yield

    def _own_gradients(self, bucket: Bucket) -> dict[int, Tensor]:
        """For each weight that has a master, the part of its gradient that belongs to that."""
        return {
            weight.number: self._masters.part(weight.tensor, view)
            for weight, view in zip(bucket.weights, bucket.views, strict=True)
            if weight.master is not None
        }

    def _fill_master_gradients(self) -> None:
        for bucket, (_, wide) in self._master_gradients.items():
            own = self._own_gradients(bucket)
            narrow = [own[number] for number in wide]
            if self._downloads is None:
                copy_all(list(wide.values()), narrow)
            else:
                self._downloads.start(bucket.worker, narrow, list(wide.values()))
        if self._downloads is not None:
            self._downloads.finish()

    def _hand_over(self, bucket: Bucket, was_used: Callable[[int], bool]) -> None:
        if bucket in self._master_gradients:
            flat, gradients = self._master_gradients[bucket]
        else:
            flat = bucket.flat
            gradients = self._own_gradients(bucket)
        if self.factor != 1:
            flat.mul_(self.factor)
        for weight in bucket.weights:
            if not was_used(weight.number):
                weight.tensor.grad = weight.updated.grad = None
            elif weight.number in gradients and self._masters.is_updated_here(weight.tensor):
                weight.updated.grad = gradients[weight.number]

    def _in_float32(self, bucket: Bucket) -> tuple[Tensor, dict[int, Tensor]]:
        """Room for the gradients of the bucket's masters, which may be only a replica's shares."""
        weights = [weight for weight in bucket.weights if self._masters.is_wider(weight.tensor)]
        masters = [weight.updated for weight in weights]
        if self._masters.are_on_host:
            flat, views = flat_views(masters, torch.float32, torch.device("cpu"))
        else:
            flat, views = flat_views(masters, torch.float32, bucket.flat.device)
            bucket.worker.device.place(flat)
        numbers = [weight.number for weight in weights]
        return flat, dict(zip(numbers, views, strict=True))

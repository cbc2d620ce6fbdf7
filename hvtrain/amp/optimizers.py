"""Scale and unscale an optimizer's gradients, and skip its step after an overflow."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvtrain.amp.models import CastModels
from hvtrain.devices.choose import device_of
from hvtrain.devices.foreach import grouped, multiply_all, norms_of
from hvtrain.errors import InputError
from hvtrain.internals import note_step_as_taken
from hvtrain.optim.scaler import LossScaler

_ATTRIBUTE = "_hvtrain_scaling"


def scaling_of(optimizer: object) -> "Scaling | None":
    """None for an optimizer that has not been through `amp.initialize`."""
    return getattr(optimizer, _ATTRIBUTE, None)


class Scaling:
    """Gradients that are already there are scaled up for each backward pass, not set aside, so
    that Horovod and DDP reduce the whole sum."""

    def __init__(self, optimizer: Optimizer, models: CastModels) -> None:
        self._optimizer: Any = optimizer
        self.models = models
        self.masters = models.masters
        self.latest_scale = 1.0
        self.dynamic = False
        self.must_skip = False
        self.on_skip: list[Callable[[], None]] = []
        self.on_unscale: list[Callable[[], None]] = []  # called just before it
        self._held_scale: float | None = None  # of the model's gradients, until they are unscaled
        self._reduced_here = False
        setattr(optimizer, _ATTRIBUTE, self)
        _wrap(optimizer, "step", self._step)
        _wrap(optimizer, "zero_grad", self._zero_grad)

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each weight of the model, and the tensor that the optimizer updates for it."""
        self.masters.adopt(self._optimizer)
        weights = {master: weight for weight, master in self.masters.pairs()}
        groups = self._optimizer.param_groups
        return [(weights.get(t, t), t) for group in groups for t in group["params"]]

    @torch.no_grad()
    def before_backward(self, scaler: LossScaler) -> None:
        if self.must_skip and self._held_scale is None:
            self._clear()  # or the same overflow would halve the scale again
        if (factor := scaler.scale / (self._held_scale or 1.0)) != 1:
            multiply_all([w.grad for w, _ in self.pairs() if w.grad is not None], factor)
        self._held_scale = self.latest_scale = scaler.scale
        self.dynamic = scaler.dynamic
        self._expect_reduction()

    @torch.no_grad()
    def unscale(self) -> list[Tensor]:
        """Returns the gradients that the optimizer will see."""
        if self._is_horovod and not self._optimizer._synchronized:  # noqa: SLF001
            self._optimizer.synchronize()  # or its thread would write while this one reads
            self._reduced_here = True
        for listener in self.on_unscale:
            listener()
        factor = 1 / (self._held_scale or 1.0)
        self._held_scale = None
        pairs = self.pairs()
        if factor != 1:
            multiply_all([w.grad for w, own in pairs if w is own and w.grad is not None], factor)
        for weight, master in pairs:
            if master is not weight and weight.grad is not None:
                gradient = weight.grad.to(master.dtype, copy=True).mul_(factor)
                if master.grad is None:
                    master.grad = gradient
                else:
                    master.grad = master.grad.add_(gradient)
                weight.grad = None
        return [updated.grad for _, updated in pairs if updated.grad is not None]

    @property
    def _is_horovod(self) -> bool:
        return hasattr(self._optimizer, "skip_synchronize")

    def _expect_reduction(self) -> None:
        if self._is_horovod:
            self._optimizer._synchronized = False  # noqa: SLF001

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        pairs = self.pairs()
        if self._held_scale is not None and any(w.grad is not None for w, _ in pairs):
            raise InputError(
                "optimizer.step() would use gradients that are still scaled. The last backward "
                "pass before it must have delay_unscale=False, and be outside DDP's no_sync()."
            )
        mastered = [tensor for pair in pairs if pair[0] is not pair[1] for tensor in pair]
        if mastered and any(map(callable, (*args, *kwargs.values()))):
            raise InputError(
                "A closure cannot be used with master weights. Use 'O1', on a float32 model."
            )
        if any(weight is not own and weight.grad is not None for weight, own in pairs):
            self.unscale()  # a backward pass outside `scale_loss` has left them with the model
        reduced = self._reduced_here
        self._reduced_here = False
        if self.must_skip:
            return self._skip()
        self.models.follow_edits()
        with self._optimizer.skip_synchronize() if reduced else nullcontext():
            result = step(*args, **kwargs)
        if mastered:
            self.masters.copy_to_model()
        for tensor in mastered:  # `model.zero_grad()` would miss the masters
            tensor.grad = None
        return result

    def _skip(self) -> None:
        self.must_skip = False
        note_step_as_taken(self._optimizer)
        self._expect_reduction()
        try:
            for listener in self.on_skip:
                listener()
        finally:
            self._clear()

    def _zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        zero_grad(*args, **kwargs)
        for weight, updated in self.pairs():
            if weight is not updated:
                weight.grad = None

    def _clear(self) -> None:
        for weight, updated in self.pairs():
            weight.grad = updated.grad = None


@torch.no_grad()
def overflowed(gradients: list[Tensor]) -> bool:
    """One read from each device, after all have been given their work."""
    by_device = defaultdict(list)
    for alike in grouped(gradients):
        by_device[device_of(alike[0])].append(norms_of(alike, torch.inf).isfinite().all())
    finite = [torch.stack(flags).all() for flags in by_device.values()]
    return not all(finite)


def _wrap(optimizer: Optimizer, name: str, handler: Callable[..., Any]) -> None:
    original = getattr(optimizer, name)

    @wraps(getattr(original, "__func__", original))
    def method(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    # A real method, because a learning-rate scheduler rebinds its `__func__`.
    setattr(optimizer, name, MethodType(method, optimizer))

"""Takes the chance out of a forward pass, and leaves the model in training mode.

Evaluation mode would hide what matters most: batch norm, and losses that only training computes.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain.devices.patching import intercepted
from hvtrain.internals import HOROVOD_CALL, NormWithStatistics
from hvtrain.pipeline.proof.choices import CHOOSERS, Choices
from hvtrain.pipeline.proof.draws import OTHER_DRAWS, USUAL_DRAWS
from hvtrain.pipeline.unmodified.calls import edited_by

_DROPOUTS = {
    *("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_dropout", "feature_alpha_dropout"),
}
_DROPOUT_POSITIONS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_LAYERS = {"linear", "addmm", "matmul", "layer_norm", "rms_norm", "conv1d", "conv2d", "conv3d"}


@dataclass(frozen=True)
class Conditions:
    """Those of one run. Two runs that are compared have the same."""

    in_float32: bool = False
    # For a model that still draws: all modules but norms are in evaluation mode, and every kind of
    # draw is held.
    as_in_evaluation: bool = False
    # Without these, batch norm uses its running statistics, and no buffer is updated in place.
    batch_statistics: bool = True
    pinned: bool = False  # whether a router takes its first experts, so that no tie can flip
    jitter: float = 0.0  # relative noise on each layer's result, to see what rounding can do
    in_pipeline: bool = False  # if so, `Steady` adds that noise, since there is no `Whole`


class CannotRun(Exception):
    """The trial must not do what the model asks of it."""


class NoMemory(CannotRun):
    def __init__(self) -> None:
        super().__init__("there is not enough memory")


class NeedsOtherRanks(CannotRun):
    """The model or the loss calls a collective."""


class Steady(TorchFunctionMode):
    """`before_write` is told of each tensor that is about to be edited in place."""

    def __init__(
        self, conditions: Conditions, choices: Choices, before_write: Callable[[Tensor], None]
    ) -> None:
        super().__init__()
        self._conditions = conditions
        self._choices = choices
        self._before_write = before_write

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name == "__get__":  # a property, as most calls are
            return func(*args)
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise NeedsOtherRanks(f"it calls {name}, which other ranks would have to join")
        if name in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if name in _DROPOUT_POSITIONS:
            args, kwargs = _without_dropout(_DROPOUT_POSITIONS[name], args, kwargs)
        for tensor in edited_by(name, args, kwargs):
            self._before_write(tensor)
        if kwargs.get("max_norm") is not None:  # an embedding then rescales its own rows
            self._before_write(args[1])
        if func is nn.functional.batch_norm and not self._conditions.batch_statistics:
            return _by_running_statistics(*args, **kwargs)
        if name in USUAL_DRAWS:
            return USUAL_DRAWS[name](*args, **kwargs)
        if name in OTHER_DRAWS and self._conditions.as_in_evaluation:
            return OTHER_DRAWS[name](*args, **kwargs)
        if name in _LAYERS and self._conditions.in_pipeline:
            return jittered(func(*args, **kwargs), self._conditions.jitter)
        if name in CHOOSERS:
            return self._choices.call(func, args, kwargs)
        return func(*args, **kwargs)


@contextmanager
def under(conditions: Conditions, modules: Iterable[nn.Module]) -> Iterator[None]:
    """The caller's `Saved` puts the modules' flags back."""
    for module in modules:
        if conditions.as_in_evaluation and not isinstance(module, NormWithStatistics):
            module.training = False  # not by eval(), in which a model may merge its weights
    # Attention's fast path leaves padding at zero, and is taken only where no mode is watching.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    with ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, had_fast_path)
        # No mode sees Horovod's collectives, and other replicas may not be making the same trial.
        module_name, function_name = HOROVOD_CALL
        if hasattr(horovod := sys.modules.get(module_name), function_name):
            stack.enter_context(intercepted(horovod, function_name, _refuse_horovod))
        yield


def _without_dropout(position: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if len(args) > position:
        return (*args[:position], 0.0, *args[position + 1 :]), kwargs
    return args, kwargs | {"dropout_p": 0.0}


def _by_running_statistics(x: Tensor, mean: Any, variance: Any, **options: Any) -> Tensor:
    if mean is None:
        mean = x.new_zeros(x.size(1))
        variance = x.new_ones(x.size(1))
    options["training"] = False
    return nn.functional.batch_norm(x, mean, variance, **options)


def jittered(tensor: Tensor, size: float, serial: int = 0) -> Tensor:
    """Each `serial` has other noise, or it would cancel between a model and its frozen copy."""
    if not size:
        return tensor
    generator = torch.Generator(tensor.device).manual_seed(tensor.numel() + serial)
    noise = torch.empty_like(tensor).uniform_(-2 * size, 2 * size, generator=generator)
    return noise.mul_(tensor).add_(tensor)


def _refuse_horovod(*_: Any) -> None:
    raise NeedsOtherRanks("it calls Horovod, which other ranks would have to join")

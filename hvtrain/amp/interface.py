"""`initialize`, `scale_loss` and the rest of `apex.amp`'s calls, with its arguments and state."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from hvtrain.amp.casts import Casting
from hvtrain.amp.models import CastModels
from hvtrain.amp.optimizers import Scaling, overflowed, scaling_of
from hvtrain.amp.overrides import choose_level, require_dtype
from hvtrain.errors import InputError, require_count
from hvtrain.job import current_job
from hvtrain.optim.scaler import LossScaler

log = logging.getLogger("hvtrain")
_Item = TypeVar("_Item")


@dataclass
class _State:
    scalers: list[LossScaler]
    enabled: bool
    verbosity: int


_state: _State | None = None  # one for the process, as in apex


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Prepare models and optimizers, each one or a list, and return them as they were given.

    Call it once the models are on their devices, after `hvd.DistributedOptimizer` and before DDP.
    """
    global _state
    if optimizers is None:
        given = models
    else:
        given = (models, optimizers)
    if not enabled:
        _state = _State([], False, verbosity)
        Casting.dtype = None
        return given
    level = choose_level(
        opt_level,
        cast_model_type,
        patch_torch_functions,
        keep_batchnorm_fp32,
        master_weights,
        loss_scale,
    )
    require_count("num_losses", num_losses)
    _require_range(min_loss_scale, max_loss_scale)
    scalers = [
        LossScaler(level.loss_scale, min_loss_scale, max_loss_scale) for _ in range(num_losses)
    ]
    output_dtype = require_dtype("cast_model_outputs", cast_model_outputs)
    modules = _listed("models", models, nn.Module)
    updaters = []
    if optimizers is not None:
        updaters = _listed("optimizers", optimizers, Optimizer)
    _require_fresh(modules, updaters)
    cast = CastModels(level, modules, updaters, output_dtype)
    for optimizer in updaters:
        Scaling(optimizer, cast)
    _state = _State(scalers, True, verbosity)
    Casting.dtype = level.autocast_dtype
    if verbosity and level.uses_float16 and any(p.is_cpu for m in modules for p in m.parameters()):
        log.warning(
            "%s computes in float16, which is slow on a CPU; try opt_level='bf16'.", opt_level
        )
    return given


@contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yields the loss to call `backward()` on, and unscales the gradients on exit.

    All ranks agree there on an overflow, so each must make the same undelayed calls.
    """
    state = _initialized("scale_loss")
    if not state.enabled:
        yield loss
        return
    if loss_id not in range(len(state.scalers)):
        raise InputError(f"loss_id={loss_id!r} needs a larger num_losses in amp.initialize.")
    scaler = state.scalers[loss_id]
    scalings = [_scaling(optimizer) for optimizer in _listed("optimizers", optimizers, Optimizer)]
    for scaling in scalings:
        scaling.before_backward(scaler)
    yield loss.float() * scaler.scale
    # Under no_sync(), DDP has yet to reduce the model's gradients, so they must stay with it.
    if delay_unscale or any(scaling.models.reduction_deferred for scaling in scalings):
        return
    gradients = [gradient for scaling in scalings for gradient in scaling.unscale()]
    for scaling in scalings:
        scaling.models.settle(current_job().mesh.world)
    if delay_overflow_check:
        return
    if scaler.update(overflow=scaler.dynamic and _on_any_rank(overflowed(gradients))):
        for scaling in scalings:
            scaling.must_skip = True
        if state.verbosity and current_job().rank == 0:
            log.info(
                "gradient overflow; skipping the step, loss scale %d now %g", loss_id, scaler.scale
            )


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The tensors that the optimizer updates, whose gradients are the ones to clip."""
    for group in optimizer.param_groups:
        yield from group["params"]


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    if destination is None:
        destination = {}
    for index, scaler in enumerate(_initialized("state_dict").scalers):
        destination[f"loss_scaler{index}"] = scaler.state_dict()
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    scalers = _initialized("load_state_dict").scalers
    for key, saved in state_dict.items():
        if "loss_scaler" not in str(key) or not _is_scaler_state(saved):
            raise InputError(f"{key!r} is not a loss scaler. Pass what amp.state_dict() returned.")
    if len(state_dict) != len(scalers):
        message = f"Loading {len(state_dict)} loss scaler(s) into {len(scalers)}; see num_losses."
        warnings.warn(message, stacklevel=2)
    for scaler, saved in zip(scalers, state_dict.values(), strict=False):
        scaler.load_state_dict(saved)


def _on_any_rank(overflow: bool) -> bool:
    flags = current_job().mesh.world.gather_bytes(bytes([overflow]), "the overflow check")
    return any(flag[0] for flag in flags)


def _initialized(call: str) -> _State:
    if _state is None:
        raise InputError(f"Call amp.initialize(model, optimizer) before amp.{call}.")
    return _state


def _scaling(optimizer: Optimizer) -> Scaling:
    if (scaling := scaling_of(optimizer)) is None:
        raise InputError(
            "This optimizer has not been through amp.initialize. Pass it there, after wrapping it "
            "in hvd.DistributedOptimizer if you use that."
        )
    return scaling


def _listed(name: str, given: Any, kind: type[_Item]) -> list[_Item]:
    if isinstance(given, list | tuple):
        items = list(given)
    else:
        items = [given]
    if not all(isinstance(item, kind) for item in items):
        raise InputError(f"{name} must be one {kind.__name__} or a list of them.")
    return items


def _require_fresh(models: list[nn.Module], optimizers: list[Optimizer]) -> None:
    if any(isinstance(model, DistributedDataParallel | DataParallel) for model in models):
        raise InputError("Call amp.initialize first, and wrap the model that it returns in DDP.")
    if any(map(scaling_of, optimizers)):
        raise InputError("This optimizer has been through amp.initialize already. Call it once.")


def _require_range(smallest: Any, largest: Any) -> None:
    if smallest is None:
        limits = [largest]
    else:
        limits = [smallest, largest]
    if not all(isinstance(x, int | float) and x > 0 for x in limits) or limits != sorted(limits):
        raise InputError(
            f"min_loss_scale={smallest!r} and max_loss_scale={largest!r} must be positive numbers, "
            "the smaller first."
        )


def _is_scaler_state(saved: Any) -> bool:
    keys = ("loss_scale", "unskipped")
    return isinstance(saved, Mapping) and all(isinstance(saved.get(k), int | float) for k in keys)

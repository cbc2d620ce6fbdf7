"""What `watch` accepts, and the user's own module inside its wrappers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import UninitializedParameter
from torch.optim import Optimizer

from hvtrain.amp.optimizers import scaling_of
from hvtrain.errors import InputError
from hvtrain.internals import uncompiled
from hvtrain.watching.shards import reshard, sharded_modules
from hvtrain.weights.weight import is_sharded, local

# By name, since none of them need be installed.
_HIDE_THE_WEIGHTS = {"DeepSpeedEngine", "DeepSpeedOptimizerWrapper", "FullyShardedDataParallel"}


def unwrap(model: nn.Module) -> tuple[nn.Module, nn.Module]:
    """The module to hook, which is never inside compiled code, and the user's own."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    inner = uncompiled(model)
    if inner is not model:
        return model, unwrap(inner)[1]
    return model, model


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """The one that updates: accelerate's and Lightning's only pass some calls on to it."""
    inner = getattr(optimizer, "optimizer", None)
    is_wrapper = isinstance(inner, Optimizer) and "param_groups" not in vars(optimizer)
    if inner and is_wrapper:
        return unwrap_optimizer(inner)
    return optimizer


def require_watchable(model: Any, optimizer: Any, timeout: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"watch needs a torch.nn.Module first, not a {type(model).__name__}. A Pipeline needs "
            "no watch: Trainer makes the same checks."
        )
    if isinstance(unwrap(model)[1], torch.jit.ScriptModule):
        raise InputError("watch cannot hook into TorchScript. Train the module before scripting.")
    hiding = _HIDE_THE_WEIGHTS & {type(part).__name__ for part in (optimizer, *model.modules())}
    if hiding:
        kind = min(hiding)
        raise InputError(f"watch cannot see the weights inside {kind}. Use DDP or fully_shard.")
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"watch needs the model's optimizer, not a {type(optimizer).__name__}.")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"timeout={timeout!r} must be a positive number of seconds.")
    if hasattr(optimizer, "_starting_models"):
        raise InputError("watch cannot follow Adasum, which steps inside backward(). Use Average.")
    reshard(model)
    under_fsdp = {id(p) for module in sharded_modules(model) for p in module.parameters()}
    for name, parameter in model.named_parameters():
        _require_plain(name, parameter, id(parameter) in under_fsdp)
    scaling = scaling_of(optimizer)
    own = {id(scaling.masters.of(p) if scaling else p) for p in model.parameters()}
    if not any(id(tensor) in own for group in optimizer.param_groups for tensor in group["params"]):
        raise InputError(
            "The optimizer updates none of this model's parameters. Give watch the optimizer that "
            "was built from model.parameters()."
        )


def _require_plain(name: str, parameter: Tensor, under_fsdp: bool) -> None:
    if isinstance(parameter, UninitializedParameter):
        raise InputError(f"'{name}' is lazy. Run one forward pass before watch.")
    if is_sharded(parameter) and not (under_fsdp and _only_sliced(parameter)):
        raise InputError(
            f"'{name}' is tensor-parallel or offloaded, or its fully_shard module is not in this "
            "model. watch needs whole parameters, or those of fully_shard alone."
        )
    if parameter.device.type not in ("cpu", "cuda"):
        raise InputError(
            f"'{name}' is on {parameter.device}. Move the model to a CPU or CUDA first."
        )


def _only_sliced(parameter: Any) -> bool:
    on_its_device = local(parameter).device.type == parameter.device_mesh.device_type
    *outer, last = parameter.placements
    return on_its_device and last.is_shard() and all(place.is_replicate() for place in outer)

"""What `watch` accepts, and the user's own module inside its wrappers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import UninitializedParameter
from torch.optim import Optimizer

from hvtrain.amp.optimizers import scaling_of
from hvtrain.errors import InputError


def unwrap(model: nn.Module) -> tuple[nn.Module, nn.Module]:
    """The module to hook, which is never inside compiled code, and the user's own."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    if isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):
        return model, unwrap(inner)[1]
    return model, model


def require_watchable(model: Any, optimizer: Any, timeout: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"watch needs a torch.nn.Module first, not a {type(model).__name__}. A Pipeline needs "
            "no watch: Trainer makes the same checks."
        )
    if isinstance(unwrap(model)[1], torch.jit.ScriptModule):
        raise InputError("watch cannot hook into TorchScript. Train the module before scripting.")
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"watch needs the model's optimizer, not a {type(optimizer).__name__}.")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"timeout={timeout!r} must be a positive number of seconds.")
    if hasattr(optimizer, "_starting_models"):
        raise InputError("watch cannot follow Adasum, which steps inside backward(). Use Average.")
    for name, parameter in model.named_parameters():
        _require_plain(name, parameter)
    scaling = scaling_of(optimizer)
    own = {id(scaling.masters.of(p) if scaling else p) for p in model.parameters()}
    if not any(id(tensor) in own for group in optimizer.param_groups for tensor in group["params"]):
        raise InputError(
            "The optimizer updates none of this model's parameters. Give watch the optimizer that "
            "was built from model.parameters()."
        )


def _require_plain(name: str, parameter: Tensor) -> None:
    if isinstance(parameter, UninitializedParameter):
        raise InputError(f"'{name}' is lazy. Run one forward pass before watch.")
    if hasattr(parameter, "device_mesh"):
        raise InputError(f"'{name}' is sharded. watch needs each rank to hold whole parameters.")
    if parameter.device.type not in ("cpu", "cuda"):
        raise InputError(
            f"'{name}' is on {parameter.device}. Move the model to a CPU or CUDA first."
        )

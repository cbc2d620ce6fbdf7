"""Find out whether an optimizer's update of one parameter depends on the others.

D-Adaptation and Prodigy work out one step size from all the gradients. With one rank per stage,
each stage's optimizer would find a size of its own, and so would each replica's if it is sharded.
"""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvtrain.devices.base import Device
from hvtrain.errors import InputError
from hvtrain.optim.sharded import is_elementwise
from hvtrain.randomness import python_seeded, randomness_kept, seed_device

_STEPS = 12  # an adaptive step size takes a few to leave its first value
_SHAPE = (8, 8)
_TOLERANCE = 1e-4

Builder = Callable[[Optimizer, dict[str, Any]], Optimizer]


def require_separable(optimizer: Optimizer, device: Device) -> None:
    """For one rank per stage."""
    if not _couples_parameters(optimizer, device):
        return
    raise InputError(
        f"The optimizer {type(optimizer).__name__} updates each parameter according to the others' "
        "gradients too, and a rank has only those of its own stage. Use an optimizer such as "
        "AdamW, with the Trainer's grad_norm for clipping, or keep all stages in one rank: "
        "Pipeline(model, devices=[...]) without hvtrain.init(stages=...)."
    )


def require_shardable(optimizer: Optimizer, device: Device) -> None:
    if is_elementwise(optimizer):
        return
    name = type(optimizer).__name__
    if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
        raise InputError(
            f"shard_optimizer=True cannot shard {name}, whose train() and eval() would change "
            "only each replica's own share of the weights. Drop shard_optimizer."
        )
    if _couples_parameters(optimizer, device):
        raise InputError(
            f"shard_optimizer=True cannot shard {name}, which updates each parameter according to "
            "the others' gradients too. Drop shard_optimizer."
        )


def _couples_parameters(optimizer: Optimizer, device: Device) -> bool:
    """The trial is on a copy. An optimizer that cannot be copied for it is let through."""
    owner = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    if owner.__module__.startswith("torch.optim."):
        return False
    for build in (_constructed, _copied):
        with (
            suppress(Exception),  # it may need what only the real parameters have
            warnings.catch_warnings(action="ignore"),
            randomness_kept(device.generators()),
            python_seeded(0),
        ):
            alone = _update_of_first(optimizer, build, device, parameters=1)
            again = _update_of_first(optimizer, build, device, parameters=1)
            together = _update_of_first(optimizer, build, device, parameters=2)
            noise = (again - alone).norm()
            return bool((together - alone).norm() > _TOLERANCE * alone.norm() + 4 * noise)
    return False


def _update_of_first(
    optimizer: Optimizer, build: Builder, device: Device, parameters: int
) -> Tensor:
    """The first parameter's gradient is steady. That of the second is larger, and swings."""
    generator = torch.Generator().manual_seed(0)
    start, slope = torch.randn(2, *_SHAPE, generator=generator).to(device.torch_device)
    start = start / 1000  # so that a small update is not lost in rounding
    dummies = [nn.Parameter(start.clone()) for _ in range(parameters)]
    group = optimizer.param_groups[0] | {"params": dummies}
    group.pop("param_names", None)
    if "lr" in group and not group["lr"]:  # as at the start of a warm-up
        group["lr"] = group.get("initial_lr") or 1e-3
    twin = build(optimizer, copy.deepcopy(group, {id(dummy): dummy for dummy in dummies}))
    for step in range(_STEPS):
        gradients = (slope.clone(), slope.T * (1 + step) * (-2) ** (step % 3))
        for dummy, gradient in zip(dummies, gradients, strict=False):
            dummy.grad = gradient.contiguous()
        seed_device(device, step)  # for stochastic rounding
        twin.step()
    return dummies[0].detach() - start


def _constructed(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    """Each argument is looked for among the optimizer's defaults and its attributes."""
    kind: Any = type(optimizer)
    known = vars(optimizer) | optimizer.defaults
    _, *names = inspect.signature(kind).parameters
    arguments = {name: known[name] for name in names if name in known}
    return kind([group], **copy.deepcopy(arguments, _stand_ins(optimizer, group)))


def _copied(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    """For one whose constructor takes something else, such as another optimizer."""
    # A scheduler puts a `step` on the instance, which leads to the real optimizer.
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if name != "step" and not name.endswith("hooks")
    }
    twin = object.__new__(type(optimizer))
    Optimizer.__setstate__(twin, copy.deepcopy(attributes, _stand_ins(optimizer, group)))
    return twin


def _stand_ins(optimizer: Optimizer, group: dict[str, Any]) -> dict[int, Any]:
    """For `deepcopy`, so that the copy neither reaches nor duplicates the real parameters."""
    stand_ins: dict[int, Any] = {
        id(parameter): nn.Parameter(torch.empty(0))
        for own in optimizer.param_groups
        for parameter in own["params"]
    }
    stand_ins[id(optimizer.param_groups)] = [group]
    stand_ins[id(optimizer.state)] = defaultdict(dict)
    return stand_ins

"""Has PyTorch's Adam use its fused kernel, where the program has left the choice to PyTorch.

The other kernels make temporary tensors as large as the weights. That is memory on a card, and most
of an update's time on a CPU. The results differ only in their rounding.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from hvtrain.weights.levels import HALF_TYPES, OptLevel

LARGE_WEIGHT = 2**22  # elements


def is_worth_fusing(parameters: Iterable[Tensor], level: OptLevel) -> bool:
    """Of the whole model's, since all ranks that hold a tied weight must round it alike."""
    # Frozen ones too, which may be thawed.
    weights = [p for p in parameters if p.is_floating_point() or p.is_complex()]
    types = [torch.float32]
    if level.master_weights:
        types += HALF_TYPES
    are_plain = all(weight.dtype in types and weight.is_contiguous() for weight in weights)
    return are_plain and any(weight.numel() >= LARGE_WEIGHT for weight in weights)


@contextmanager
def fused(optimizer: Optimizer) -> Iterator[None]:
    """For one step only, so that the optimizer's settings stay the program's."""
    with ExitStack() as stack:
        for group in optimizer.param_groups:
            if type(optimizer) in (Adam, AdamW) and _leaves_the_choice(group):
                _move_counters(optimizer, group["params"])
                group["fused"] = True
                stack.callback(group.update, fused=None)
        yield


def _leaves_the_choice(group: dict[str, Any]) -> bool:
    is_special = group["capturable"] or group["differentiable"]
    has_tensors = any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
    return group["fused"] is None and group["foreach"] is None and not (is_special or has_tensors)


def _move_counters(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """A load leaves them on the host, and the fused kernel reads them beside the weights."""
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        if "step" in state and state["step"].device != parameter.device:
            state["step"] = state["step"].to(parameter.device, torch.float32)

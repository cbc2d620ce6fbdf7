"""FSDP2: each rank holds a slice of every weight, and no rank can run the model alone."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from hvtrain.weights.weight import is_sharded


def sharded_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and loaded if it is in use
    return [module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)]


def reshard(model: nn.Module) -> None:
    """A forward pass that no backward pass follows leaves whole copies in the slices' places."""
    for module in sharded_modules(model):
        module.reshard()


@contextmanager
def gradients_set_aside(model: nn.Module, on_gradient: Callable[[Tensor], None]) -> Iterator[None]:
    """`on_gradient` sees each whole weight before FSDP mixes its gradient with other ranks'."""
    seen: set[Tensor] = set()

    def follow(module: nn.Module, _: Any) -> None:
        for weight in module.parameters():
            if weight.requires_grad and not is_sharded(weight) and weight not in seen:
                seen.add(weight)
                stack.enter_context(weight.register_post_accumulate_grad_hook(on_gradient))

    reshard(model)
    with ExitStack() as stack:
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        stack.callback(reshard, model)
        for module in sharded_modules(model):
            stack.enter_context(module.register_forward_pre_hook(follow))
        yield

"""What each opt level casts."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain.errors import require_choice
from hvtrain.internals import BatchNorm
from hvtrain.tree import flatten, map_tensors

log = logging.getLogger("hvtrain")

_HALF_TYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class OptLevel:
    model_dtype: torch.dtype | None = None
    autocast_dtype: torch.dtype | None = None
    keep_batchnorm_fp32: bool = False
    master_weights: bool = False
    loss_scale: float | str = 1.0

    @property
    def uses_float16(self) -> bool:
        return torch.float16 in (self.model_dtype, self.autocast_dtype)

    def autocast(self, device_type: str) -> AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return nullcontext()
        return torch.autocast(device_type, self.autocast_dtype)

    def cast_inputs(self, tree: Any) -> Any:
        dtype = self.model_dtype
        if dtype is None:
            return tree
        return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)

    def cast_outputs(self, tree: Any) -> Any:
        if self.model_dtype is None and self.autocast_dtype is None:
            return tree
        return map_tensors(widen, tree)

    def for_loss(self, output: Any) -> tuple[Any, AbstractContextManager[Any]]:
        """The output in float32, as long as it is used inside the block.

        A model that computes its own loss has widened its logits once, and they are a step's
        largest tensor. So they are widened again only if they are used.
        """
        casts = self.model_dtype is not None or self.autocast_dtype is not None
        if not (casts and isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor)):
            return self.cast_outputs(output), nullcontext()
        return output, _WidenOnUse(flatten(output)[0])

    def tensors_to_cast(self, model: nn.Module) -> list[Tensor]:
        """The parameters and buffers that this level keeps in `model_dtype`."""
        found = {
            id(tensor): tensor
            for module in model.modules()
            if not (self.keep_batchnorm_fp32 and isinstance(module, BatchNorm))
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
            if tensor.is_floating_point()
        }
        return list(found.values()) if self.model_dtype else []

    def warn_of_rounded_buffers(self, model: nn.Module) -> None:
        """No master copy makes up for it, and rotary frequencies, for one, need every bit."""
        cast = set(self.tensors_to_cast(model))
        names = [
            f"'{name}'"
            for name, buffer in model.named_buffers()
            if buffer in cast and not buffer.is_meta and buffer.layout is torch.strided
            if not buffer.to(self.model_dtype).to(buffer.dtype).equal(buffer)
        ]
        if names:
            log.warning(
                "This opt level casts the model to %s, so %d buffer(s) lose precision: %s. To keep "
                "them in float32, use opt_level 'O1' or 'bf16'.",
                *(self.model_dtype, len(names), ", ".join(names[:4]) + ", ..." * (len(names) > 4)),
            )


class _WidenOnUse(TorchFunctionMode):
    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._versions = {id(tensor): tensor for tensor in tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self._widened, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _widened(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._versions:
            with torch.enable_grad():  # the first use may be under no_grad, and the next not
                self._versions[id(tensor)] = widen(self._versions[id(tensor)])
        return self._versions.get(id(tensor), tensor)


# O0 leaves the model as it is, so a model built in bfloat16 or float64 trains in that type.
LEVELS = {
    "O0": OptLevel(),
    "O1": OptLevel(autocast_dtype=torch.float16, loss_scale="dynamic"),
    "O2": OptLevel(
        torch.float16, keep_batchnorm_fp32=True, master_weights=True, loss_scale="dynamic"
    ),
    "O3": OptLevel(torch.float16),
    "bf16": OptLevel(autocast_dtype=torch.bfloat16),
}


def find_level(name: str) -> OptLevel:
    require_choice("opt_level", name, LEVELS)
    return LEVELS[name]


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF_TYPES else tensor

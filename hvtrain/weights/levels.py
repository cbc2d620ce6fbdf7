"""What each opt level casts."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode

from hvtrain.errors import require_choice
from hvtrain.internals import BatchNorm, NormWithStatistics
from hvtrain.tree import flatten, map_tensors

HALF_TYPES = (torch.float16, torch.bfloat16)
_NORMS = (NormWithStatistics, nn.LayerNorm, nn.GroupNorm)


@dataclass(frozen=True)
class OptLevel:
    model_dtype: torch.dtype | None = None
    autocast_dtype: torch.dtype | None = None
    keep_batchnorm_fp32: bool = False
    master_weights: bool = True  # for weights in half precision, whether cast or stored so
    loss_scale: float | str = 1.0
    retries_overflow: bool = False  # at half the scale, where otherwise the step is skipped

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

    def for_buffers_of(self, model: nn.Module) -> "OptLevel":
        """Buffers keep their precision, so autocast must reconcile them with half weights."""
        is_mixed = any(buffer.dtype not in HALF_TYPES for buffer in _free_buffers(model))
        if self.model_dtype in HALF_TYPES and is_mixed:
            return replace(self, autocast_dtype=self.model_dtype)
        return self

    def for_weights_of(self, model: nn.Module) -> "OptLevel":
        """A model that is stored in float16 has gradients in it, which underflow unless scaled."""
        is_float16 = any(parameter.dtype == torch.float16 for parameter in model.parameters())
        if is_float16 and not self.uses_float16:
            return replace(self, loss_scale="dynamic", retries_overflow=True)
        return self

    def types_in(self, model: nn.Module) -> dict[Tensor, torch.dtype]:
        """The type that this level gives each floating parameter and buffer, if it casts any."""
        if self.model_dtype is None:
            return {}
        types = {}
        for module in model.modules():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if tensor.is_floating_point():
                    types[tensor] = self.model_dtype
                    if self._keeps_in_float32(module):
                        types[tensor] = torch.float32
        for buffer in _free_buffers(model):
            if self.model_dtype in HALF_TYPES and buffer.dtype not in HALF_TYPES:
                types[buffer] = torch.float32
        return types

    def _keeps_in_float32(self, module: nn.Module) -> bool:
        if self.model_dtype not in HALF_TYPES:
            return False
        if self.autocast_dtype is not None:
            # On a CPU, autocast leaves norms alone, and half weights refuse a float32 input.
            return isinstance(module, _NORMS)
        return self.keep_batchnorm_fp32 and isinstance(module, BatchNorm)


def _free_buffers(model: nn.Module) -> Iterator[Tensor]:
    """The floating buffers, but for those that must have the type of a weight.

    Those are batch norm's statistics, and what a weight is computed from, as in spectral norm.
    """
    bound: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, BatchNorm | ParametrizationList):
            bound.update(module.buffers())
        parameters = dict(module.named_parameters(recurse=False))
        for name, buffer in module.named_buffers(recurse=False):
            if name.rpartition("_")[0] + "_orig" in parameters:  # `weight_u`, beside `weight_orig`
                bound.add(buffer)
    for buffer in model.buffers():
        if buffer.is_floating_point() and buffer not in bound:
            yield buffer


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


# O0 leaves the model as it is, so a model built in bfloat16 or float64 computes in that type.
LEVELS = {
    "O0": OptLevel(),
    "O1": OptLevel(autocast_dtype=torch.float16, loss_scale="dynamic"),
    "O2": OptLevel(torch.float16, keep_batchnorm_fp32=True, loss_scale="dynamic"),
    "O3": OptLevel(torch.float16, master_weights=False),
    "bf16": OptLevel(autocast_dtype=torch.bfloat16),
}


def find_level(name: str) -> OptLevel:
    require_choice("opt_level", name, LEVELS)
    return LEVELS[name]


def widen(tensor: Tensor) -> Tensor:
    if tensor.dtype in HALF_TYPES:
        return tensor.float()
    return tensor

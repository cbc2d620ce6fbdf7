"""A copy of a model with random weights, on which a plan is made and tried.

The model's own may not be loaded yet. And its biases of zero and norms of one would hide errors.
"""

import copy
import statistics
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.internals import ATTENTION_SETTING

_DRAWN = 1_000_003  # numbers, which are then repeated. A prime, so that no two rows are alike.
_STRIDE = 64  # elements from the start of one weight to that of the next
_OFFSETS = 1009


def stand_in_for(model: nn.Module) -> nn.Module:
    """On the host, in float32 and in evaluation mode. It takes the memory of its largest weight."""
    generator = torch.Generator().manual_seed(0)
    weights = list(model.parameters())
    widths = [min(weight.shape[-2:]) for weight in weights if weight.dim() > 1]
    needed = max((weight.numel() for weight in weights), default=0) + _STRIDE * _OFFSETS
    drawn = torch.randn(min(needed, _DRAWN), generator=generator, device="cpu", dtype=torch.float32)
    pool = (drawn / statistics.median(widths or [1]) ** 0.5).repeat(needed // len(drawn) + 1)
    copies: dict[int, Any] = {id(buffer): _on_host(buffer) for buffer in model.buffers()}
    for number, weight in enumerate(weights):
        start = number % _OFFSETS * _STRIDE
        values = pool[start : start + weight.numel()].view(weight.shape)
        if weight.dim() < 2:
            values = values + 0.5
        copies[id(weight)] = nn.Parameter(values.data)
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor):  # which may have a graph, or be on a card
                copies.setdefault(id(value), _on_host(value))
    twin = copy.deepcopy(model, copies).eval()
    for module in twin.modules():
        _suit_the_host(module)
        _use_all_adapters(module)
    return twin


def _on_host(buffer: Tensor) -> Tensor:
    if buffer.is_meta:
        buffer = torch.ones_like(buffer, device="cpu")
    if buffer.is_floating_point():
        return buffer.detach().to("cpu", torch.float32, copy=True)
    return buffer.to("cpu", copy=True)


def _use_all_adapters(layer: Any) -> None:
    """The program may switch between them, so the plan must hold for each."""
    if hasattr(layer, "base_layer") and hasattr(layer, "lora_A"):
        layer.enable_adapters(True)
        layer.set_adapter(list(layer.lora_A))


def _suit_the_host(module: nn.Module) -> None:
    config: Any = vars(module).get("config")
    if getattr(config, ATTENTION_SETTING, None) not in (None, "eager", "sdpa"):
        setattr(config, ATTENTION_SETTING, "eager")  # the others need a GPU
    if getattr(config, "use_cache", None) is True:
        config.use_cache = False

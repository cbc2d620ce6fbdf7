"""Post-norm BERT layers over packed rows."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from hvtrain.internals import mark_size_unknown, promise_compiler
from hvtrain.uniter.config.architecture import Architecture
from hvtrain.uniter.model.attention import Layout, attend

# What passes from layer to layer: the states, positions by width, and the layout of their rows.
# Its `picks` are the positions that the head reads, or None for all.
Encoding = tuple[Tensor, Layout]

_USUAL_POSITIONS = 8192  # what compiled kernels are tuned for
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "relu": functional.relu,
    "swish": functional.silu,
}


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-12)


class SelfAttention(nn.Module):
    def __init__(self, sizes: Architecture, dropout: float) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self._heads = sizes.num_attention_heads
        self._dropout = dropout

    def forward(self, states: Tensor, layout: Layout) -> Tensor:
        # Joined for each call, so that checkpoints and optimizer state keep the three names.
        parts = self.query, self.key, self.value
        weight = torch.cat([p.weight for p in parts])
        bias = torch.cat([p.bias for p in parts])
        qkv = functional.linear(states, weight, bias).unflatten(1, (3, self._heads, -1))
        return attend(qkv, layout, self._dropout if self.training else 0.0).flatten(1)


class AddAndNorm(nn.Module):
    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.dense = nn.Linear(inputs, width)
        self.LayerNorm = layer_norm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, update: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dropout(self.dense(update)) + residual)


class ActivatedDense(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.dense = nn.Linear(inputs, outputs)
        self._activation = activation

    def forward(self, states: Tensor) -> Tensor:
        return self._activation(self.dense(states))


def activation_of(sizes: Architecture) -> Callable[[Tensor], Tensor]:
    return _ACTIVATIONS[sizes.hidden_act]


class EncoderLayer(nn.Module):
    def __init__(self, sizes: Architecture, dropout: float, is_last: bool) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.attention = nn.ModuleDict(
            {"self": SelfAttention(sizes, dropout), "output": AddAndNorm(width, width, dropout)}
        )
        self.intermediate = ActivatedDense(width, sizes.intermediate_size, activation_of(sizes))
        self.output = AddAndNorm(sizes.intermediate_size, width, dropout)
        self._is_last = is_last
        self.compiled = False

    def forward(self, encoding: Encoding) -> Encoding:
        states, layout = encoding
        attended = self.attention["self"](states, layout)
        if self._is_last and (picks := layout["picks"]) is not None:
            # After attention positions no longer interact, so the rest of this layer's work is
            # done only for those that the head reads.
            attended = attended.index_select(0, picks)
            states = states.index_select(0, picks)
        if not self.compiled:
            return _after_attention(self, attended, states), layout
        for tensor in (attended, states):
            mark_size_unknown(tensor, _USUAL_POSITIONS)
        return _compiled()(self, attended, states), layout


def _after_attention(layer: EncoderLayer, attended: Tensor, states: Tensor) -> Tensor:
    """All of a layer that a compiler can fuse. Only the number of positions varies."""
    promise_compiler(attended.size(0) == states.size(0))
    states = layer.attention["output"](attended, states)
    return layer.output(layer.intermediate(states), states)


@cache
def _compiled() -> Callable[[EncoderLayer, Tensor, Tensor], Tensor]:
    # With PyTorch's own dropout, a fault recurs when the step is run again, which is uncompiled.
    return torch.compile(_after_attention, options={"fallback_random": True})

"""Post-norm BERT layers over packed rows: only attention ever sees padding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hvtrain.uniter.config.architecture import Architecture

# What passes from layer to layer: the states, positions by width, and their layout.
#   mask:  rows by longest row, true where there is content
#   slots: for each packed position, its place in the flattened mask
#   picks: the positions that the head reads, or None for all
#   first_only: whether those are just each row's first
Encoding = tuple[Tensor, dict[str, Any]]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "relu": functional.relu,
    "swish": functional.silu,
}


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-12)


def pad(packed: Tensor, mask: Tensor, slots: Tensor, fill: float = 0.0) -> Tensor:
    """Spread packed positions out to the shape of `mask`."""
    if len(packed) < mask.numel():
        padded = packed.new_full((mask.numel(), *packed.shape[1:]), fill)
        packed = padded.index_copy_(0, slots, packed)
    return packed.unflatten(0, tuple(mask.shape))


class SelfAttention(nn.Module):
    def __init__(self, sizes: Architecture, dropout: float) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self._heads = sizes.num_attention_heads
        self._dropout = dropout

    def forward(
        self, states: Tensor, mask: Tensor, slots: Tensor, first_only: bool = False
    ) -> Tensor:
        """The result is padded, and flat: index it by `slots`. Or it is each row's first."""
        if first_only:
            return self._of_first_tokens(states, mask, slots)
        query, key, value = (
            pad(project(states), mask, slots).unflatten(2, (self._heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask[:, None, None, :] if len(states) < mask.numel() else None,
            dropout_p=self._dropout if self.training else 0.0,
        )
        return attended.transpose(1, 2).reshape(mask.numel(), -1)

    def _of_first_tokens(self, states: Tensor, mask: Tensor, slots: Tensor) -> Tensor:
        """With one query a row, it is cheaper to pass that through the key and value weights
        than to pass every position through them."""
        rows = pad(states, mask, slots)
        key, key_bias, value, value_bias = (
            tensor.unflatten(0, (self._heads, -1))
            for tensor in (self.key.weight, self.key.bias, self.value.weight, self.value.bias)
        )
        query = self.query(rows[:, 0]).unflatten(1, (self._heads, -1)) * key.size(1) ** -0.5
        scores = torch.einsum("rhd,hdw->rhw", query, key) @ rows.mT
        scores = scores + (query * key_bias).sum(2, keepdim=True)
        shares = scores.masked_fill(~mask[:, None], torch.finfo(scores.dtype).min).softmax(2)
        shares = functional.dropout(shares, self._dropout, self.training)
        attended = torch.einsum("rhw,hdw->rhd", shares @ rows, value)
        return (attended + shares.sum(2, keepdim=True) * value_bias).flatten(1)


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

    def forward(self, encoding: Encoding) -> Encoding:
        states, layout = encoding
        attention = self.attention["self"]
        mask, slots, picks = layout["mask"], layout["slots"], layout["picks"]
        if self._is_last and picks is not None:
            # After attention positions no longer interact, so the rest of this layer's work is
            # done only for those that the head reads.
            if layout["first_only"]:
                attended = attention(states, mask, slots, first_only=True)
            else:
                attended = attention(states, mask, slots).index_select(0, slots[picks])
            states = states.index_select(0, picks)
        else:
            attended = attention(states, mask, slots)
            if len(states) < len(attended):
                attended = attended.index_select(0, slots)
        states = self.attention["output"](attended, states)
        return self.output(self.intermediate(states), states), layout

"""Self-attention within each of several rows that lie end to end."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hvtrain.control.exceptions import headline
from hvtrain.internals import flash_attention_forward
from hvtrain.uniter.data.batch import row_layout

logger = logging.getLogger(__name__)

Layout = dict[str, Any]  # see `row_layout`
FLASH_DEVICES = ("cuda",)
_TRIAL_LENGTHS = (1, 40, 145, 70)  # one row is longer than the kernel's blocks of 128
_TRIAL_HEADS = 2


def attend(qkv: Tensor, layout: Layout, dropout: float) -> Tensor:
    """From positions by 3 by heads by head size, to positions by heads by head size."""
    is_half = qkv.dtype in (torch.float16, torch.bfloat16)
    applies = is_half and qkv.device.type in FLASH_DEVICES
    if applies and flash_works(qkv.device, qkv.dtype, qkv.size(3), dropout):
        return flash_attention(qkv, layout, dropout)
    return padded_attention(qkv, layout, dropout)


def flash_attention(qkv: Tensor, layout: Layout, dropout: float) -> Tensor:
    # torch.nn.attention.varlen wraps this operator, but offers no dropout.
    offsets = layout["offsets"]
    longest = layout["mask"].size(1)
    query, key, value = qkv.unbind(1)
    return flash_attention_forward(
        query, key, value, offsets, offsets, longest, longest, dropout, False, False
    )


def padded_attention(qkv: Tensor, layout: Layout, dropout: float) -> Tensor:
    rows = layout["bin_rows"]
    slots = layout["bin_slots"]
    bins = qkv.new_zeros(rows.numel(), *qkv.shape[1:]).index_copy_(0, slots, qkv)
    query, key, value = (part.transpose(1, 2) for part in bins.unflatten(0, rows.shape).unbind(2))
    in_one_row = rows[:, None, :, None] == rows[:, None, None, :]
    attended = functional.scaled_dot_product_attention(query, key, value, in_one_row, dropout)
    return attended.transpose(1, 2).flatten(0, 1).index_select(0, slots)


def pad(packed: Tensor, mask: Tensor, slots: Tensor, fill: float = 0.0) -> Tensor:
    """Spread packed positions out to the shape of `mask`."""
    if len(packed) < mask.numel():
        padded = packed.new_full((mask.numel(), *packed.shape[1:]), fill)
        packed = padded.index_copy_(0, slots, packed)
    return packed.unflatten(0, tuple(mask.shape))


@cache
def flash_works(device: torch.device, dtype: torch.dtype, head_size: int, dropout: float) -> bool:
    """Whether the flash kernel is there, and agrees with the padded path on this card."""
    # A new thread has none of the caller's modes: no_grad, autocast or saved-tensor hooks.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(_try_flash, device, dtype, head_size, dropout).exception()
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    if error is not None:
        _warn_once(headline(error))
    return error is None


@cache
def _warn_once(reason: str) -> None:
    logger.warning("flash attention is not used, so attention pads its rows: %s", reason)


def _try_flash(device: torch.device, dtype: torch.dtype, head_size: int, dropout: float) -> None:
    layout = {name: torch.as_tensor(a).to(device) for name, a in row_layout(_TRIAL_LENGTHS).items()}
    shape = (sum(_TRIAL_LENGTHS), 4, _TRIAL_HEADS, head_size)
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    qkv = drawn[:, :3].contiguous().requires_grad_()
    upstream = drawn[:, 3]

    def flash(qkv: Tensor) -> Tensor:
        # Every call drops the same weights, and training's random numbers stay as they were.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return flash_attention(qkv, layout, dropout)

    kept = _attention_weights(flash, torch.zeros_like(qkv)) > 0
    dropped = 1 - kept.sum().item() / (_TRIAL_HEADS * sum(n * n for n in _TRIAL_LENGTHS))
    if abs(dropped - dropout) > 0.02:
        raise RuntimeError(f"it drops {dropped:.0%} of the weights, not {dropout:.0%}")
    weights = _attention_weights(partial(padded_attention, layout=layout, dropout=0), qkv.float())
    expected = torch.einsum("qhk,khd->qhd", weights * kept / (1 - dropout), qkv[:, 2].float())
    results = [
        (output.float(), torch.autograd.grad(output, qkv, upstream.to(output.dtype))[0].float())
        for output in (flash(qkv), expected)
    ]
    for name, found, right in zip(("output", "gradient"), *results, strict=True):
        if not (found - right).norm() <= 4 * torch.finfo(dtype).eps * right.norm():
            raise RuntimeError(f"its {name} differs from that of plain attention")


def _attention_weights(attention: Callable[[Tensor], Tensor], qkv: Tensor) -> Tensor:
    """Queries by heads by keys, read off by attending to the columns of an identity matrix."""
    query, key, _ = qkv.unbind(1)
    positions = len(query)
    head_size = query.size(2)
    identity = torch.eye(positions, positions + -positions % head_size).to(query)
    values = (block[:, None].expand_as(query) for block in identity.split(head_size, 1))
    columns = [attention(torch.stack([query, key, value], 1)) for value in values]
    return torch.cat(columns, 2)[..., :positions]

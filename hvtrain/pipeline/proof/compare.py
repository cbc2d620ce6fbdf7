"""How far apart two results are, and how far rounding may put them."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvtrain.pipeline.logits.deferred import Deferred

MOST_COLUMNS = 256
_IN_FLOAT32 = 1e-4
_IN_TEN_BITS = 5e-3
_IN_SEVEN_BITS = 2e-2
_USERS_OF_CUDNN = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.RNNBase)


class Sample(NamedTuple):
    """What is kept of a tensor: all its rows, but of a wide one, such as logits, few columns."""

    values: Tensor
    shape: tuple[int, ...]


def sample_of(tensor: Tensor) -> Sample:
    if isinstance(tensor, Deferred):
        columns = slice(None, None, math.ceil(tensor.size(-1) / MOST_COLUMNS))
        return Sample(tensor.columns(columns).clone(), tuple(tensor.shape))
    values = tensor.detach().to_dense()
    if values.dim() > 1 and values.size(-1) > MOST_COLUMNS:
        values = values[..., :: math.ceil(values.size(-1) / MOST_COLUMNS)]
    return Sample(values.clone(), tuple(tensor.shape))


def distance(first: Tensor, second: Tensor) -> float:
    """Relative to the larger norm. Values that are not finite must be so in both."""
    if first.shape != second.shape:
        return math.inf
    wide = torch.complex128 if first.is_complex() else torch.float64
    first = first.to(wide)
    second = second.to(wide)
    finite = first.isfinite()
    if not torch.equal(finite, second.isfinite()):
        return math.inf
    first = first.where(finite, 0)
    second = second.where(finite, 0)
    size = max(float(first.norm()), float(second.norm()))
    if not size:
        return 0.0
    return float((first - second).norm()) / size


def side_by_side(pieces: Sequence[Sample], whole: Sample) -> Tensor | None:
    """The pieces joined along the dimension in which they add up to the whole, if there is one."""
    if any(len(piece.shape) != len(whole.shape) for piece in pieces):
        return None
    for dim, size in enumerate(whole.shape):
        rest = whole.shape[:dim] + whole.shape[dim + 1 :]
        fit = all(piece.shape[:dim] + piece.shape[dim + 1 :] == rest for piece in pieces)
        is_complete = whole.values.size(dim) == size
        if fit and is_complete and sum(piece.shape[dim] for piece in pieces) == size:
            return torch.cat([piece.values for piece in pieces], dim)
    return None


def tolerance_for(
    dtypes: Collection[torch.dtype], device: torch.device, modules: Iterable[nn.Module]
) -> float:
    """For a pass that has computed in these types."""
    backends = torch.backends
    if device.type == "cuda":
        settings = {backends.cuda.matmul.fp32_precision}
        if any(isinstance(module, _USERS_OF_CUDNN) for module in modules):
            settings.add(backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    else:
        settings = {backends.mkldnn.matmul.fp32_precision}  # type: ignore[attr-defined]
    if torch.bfloat16 in dtypes or "bf16" in settings:
        return _IN_SEVEN_BITS
    if torch.float16 in dtypes or "tf32" in settings:
        return _IN_TEN_BITS
    return _IN_FLOAT32

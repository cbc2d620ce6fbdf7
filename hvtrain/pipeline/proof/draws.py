"""What random functions give while the proof holds them still.

Each gives the same for an example wherever it stands in its batch, and moves no generator.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

_HIGH = 0.99  # a high uniform number keeps every layer, under LayerDrop and DropPath alike
_DEVIATIONS = 0.5  # of a normal number from its mean


def _filled(
    empty: Callable[..., Tensor], value: float, *args: Any, generator: Any = None, **options: Any
) -> Tensor:
    tensor = empty(*args, **options)
    tensor.data.fill_(value)
    return tensor


def _normal_(tensor: Tensor, *_: Any, **__: Any) -> Tensor:
    return tensor.fill_(_DEVIATIONS)


def _normal(
    mean: Any = 0.0, std: Any = 1.0, size: Any = None, *, generator: Any = None, **options: Any
) -> Tensor:
    value = mean + _DEVIATIONS * std
    if size is None:
        return value
    return torch.full(size, value, **options)


def _uniform_(tensor: Tensor, low: float = 0.0, to: float = 1.0, **options: Any) -> Tensor:
    low = options.get("from", low)
    return tensor.fill_(low + _HIGH * (to - low))


def _bernoulli(input: Tensor, p: Any = None, **_: Any) -> Tensor:
    if p is None:
        return (input >= 0.5).to(input.dtype)
    return torch.zeros_like(input) + (p >= 0.5)


def _bernoulli_(tensor: Tensor, p: Any = 0.5, **_: Any) -> Tensor:
    return tensor.copy_(_bernoulli(tensor, p))


def _randint(*args: Any, generator: Any = None, **options: Any) -> Tensor:
    if "size" in options:
        args = *args, options.pop("size")
    *bounds, size = args
    middle = _middle(bounds, options)
    return torch.full(size, middle, **options)


def _randint_like(input: Tensor, *bounds: int, generator: Any = None, **options: Any) -> Tensor:
    middle = _middle(list(bounds), options)
    return torch.full_like(input, middle, **options)


def _middle(bounds: list[int], options: dict[str, Any]) -> int:
    """Of `high` or of `low, high`. Those that are among the `options` are taken out."""
    named = [options.pop(key) for key in ("low", "high") if key in options]
    return sum(bounds + named) // 2


def _randperm(n: int, *, generator: Any = None, **options: Any) -> Tensor:
    """Backwards, so that a model which mixes its examples still does."""
    return torch.arange(n - 1, -1, -1, **options)


def _multinomial(input: Tensor, num_samples: int, replacement: bool = False, **_: Any) -> Tensor:
    if replacement:
        return input.argmax(-1, keepdim=True).repeat_interleave(num_samples, -1)
    return input.topk(num_samples).indices


def _gumbel_softmax(logits: Tensor, tau: float = 1.0, dim: int = -1, **_: Any) -> Tensor:
    return (logits / tau).softmax(dim)


# Both are by the function's name.
USUAL_DRAWS: dict[str, Callable[..., Tensor]] = {
    "rand": partial(_filled, torch.empty, _HIGH),
    "rand_like": partial(_filled, torch.empty_like, _HIGH),
    "randn": partial(_filled, torch.empty, _DEVIATIONS),
    "randn_like": partial(_filled, torch.empty_like, _DEVIATIONS),
    "normal_": _normal_,
}
# A constant may not suit these, as when it masks no token. So they are held only as a last resort.
OTHER_DRAWS: dict[str, Callable[..., Tensor]] = {
    "normal": _normal,
    "uniform_": _uniform_,
    "bernoulli": _bernoulli,
    "bernoulli_": _bernoulli_,
    "randint": _randint,
    "randint_like": _randint_like,
    "randperm": _randperm,
    "multinomial": _multinomial,
    "gumbel_softmax": _gumbel_softmax,
}

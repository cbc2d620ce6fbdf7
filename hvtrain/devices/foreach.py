"""One operation for all the tensors of a device and type, in place of one for each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hvtrain.devices.choose import device_of
from hvtrain.internals import foreach_copy_, foreach_mul_, foreach_norm, stored_values


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for indices in _alike(targets):
        foreach_copy_([targets[i] for i in indices], [sources[i] for i in indices])


@torch.no_grad()
def multiply_all(tensors: Iterable[Tensor], factor: float) -> None:
    for values in grouped(tensors):
        foreach_mul_(values, factor)


@torch.no_grad()
def norms_of(alike: list[Tensor], order: float = 2) -> Tensor:
    """Each one's norm, in float32 or wider. It is not finite if any element is not."""
    wide = torch.promote_types(alike[0].dtype, torch.float)
    if order == torch.inf and alike[0].is_cpu and not wide.is_complex:
        # PyTorch's kernel for this norm is six times slower on a CPU.
        limits = torch.stack([limit for tensor in alike for limit in torch.aminmax(tensor)])
        return limits.view(-1, 2).to(wide).abs().amax(1)
    return torch.stack(foreach_norm(alike, order, wide))


def grouped(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The stored values of those that have any, by device and type."""
    values = [stored for stored in map(stored_values, tensors) if stored.numel()]
    return [[values[index] for index in indices] for indices in _alike(values)]


def _alike(tensors: Sequence[Tensor]) -> Iterable[list[int]]:
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[device_of(tensor), tensor.dtype].append(index)
    return groups.values()

"""The optimal-transport distance between a row's words and its regions."""

import torch
from torch import Tensor
from torch.nn import functional

_ITERATIONS = 50
_TEMPERATURE = 0.5
_NORM_FLOOR = 1e-5


def transport_distance(
    words: Tensor, has_word: Tensor, regions: Tensor, has_region: Tensor
) -> Tensor:
    """One distance a row, from padded states and the masks of their content."""
    with torch.autocast(words.device.type, enabled=False):
        words = functional.normalize(words.float(), dim=-1, eps=_NORM_FLOOR)
        regions = functional.normalize(regions.float(), dim=-1, eps=_NORM_FLOOR)
        cost = 1 - words @ regions.transpose(1, 2)
        return (cost * _plan(cost.detach(), has_word, has_region)).sum((1, 2))


def _plan(cost: Tensor, has_word: Tensor, has_region: Tensor) -> Tensor:
    """Inexact proximal-point iterations (IPOT). The plan is zero on padding."""
    has_word = has_word[:, :, None]
    has_region = has_region[:, None, :]
    word_count = has_word.sum(1, keepdim=True)
    region_count = has_region.sum(2, keepdim=True)
    kernel = torch.exp(-cost / _TEMPERATURE) * (has_word & has_region)
    # Padding would divide by zero; any finite scale leaves its zeros as they are.
    word_floor = (~has_word).float()
    region_floor = (~has_region).float()
    plan = torch.ones_like(kernel)
    word_scale = has_word / word_count
    for _ in range(_ITERATIONS):
        plan = plan * kernel
        region_scale = 1 / (region_count * (word_scale.mT @ plan) + region_floor)
        word_scale = 1 / (word_count * (plan @ region_scale.mT) + word_floor)
        plan = word_scale * plan * region_scale
    return plan

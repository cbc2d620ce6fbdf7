import pytest
import torch

from hvtrain.trace import fingerprint
from hvtrain.trace.fingerprint import Fingerprinter


def of(tensor):
    return Fingerprinter()(tensor).item()


def sample(dtype, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values > 0 if dtype is torch.bool else (values * 50).to(dtype)


DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]


@pytest.mark.parametrize("shape", [(5, 7), (8, 16)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_depends_on_values_and_their_order_but_not_on_layout(dtype, shape):
    tensor = sample(dtype, shape)
    shifted = torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(shape)
    assert of(tensor) == of(tensor.t().contiguous().t()) == of(shifted)
    assert of(tensor[:, 0]) == of(tensor[:, 0].clone())
    swapped = tensor[[1, 0, *range(2, len(tensor))]]
    negated = ~tensor if dtype is torch.bool else -tensor
    changed = [tensor, swapped, negated, tensor.roll(1), torch.zeros_like(tensor)]
    assert len({of(variant) for variant in changed}) == len(changed)


def test_every_flipped_bit_and_every_pair_of_flipped_signs_shows(monkeypatch):
    monkeypatch.setattr(fingerprint, "_CHUNK_WORDS", 4)
    tensor = sample(torch.float32, (10,))
    variants = [tensor]
    for index in range(10):
        for bit in range(32):
            variants.append(tensor.clone())
            variants[-1].view(torch.uint8)[4 * index + bit // 8] ^= 1 << bit % 8
        for other in range(index):
            variants.append(tensor.clone())
            variants[-1][[index, other]] *= -1
    assert len({of(variant) for variant in variants}) == len(variants)


def test_masks_and_degenerate_tensors_have_one():
    mask = torch.full((64, 64), torch.finfo(torch.float32).min).triu(1)
    assert of(mask) != of(mask.t())
    assert of(torch.eye(8)) != of(torch.eye(8).flip(0))
    assert (of(torch.ones(0)), of(torch.tensor(1.0))) == (0, of(torch.ones(1)))

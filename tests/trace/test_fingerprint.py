import pytest
import torch

from benchmarks.operations import OperationCounter
from hvtrain.bits import as_flat
from hvtrain.trace import fingerprint
from hvtrain.trace.fingerprint import Fingerprinter


def of(tensor):
    return Fingerprinter()(as_flat(tensor)).item()


def sample(dtype, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values > 0 if dtype is torch.bool else (values * 50).to(dtype)


DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]


@pytest.mark.parametrize("shape", [(5, 7), (8, 16), (131, 129), (256, 256)])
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


@pytest.mark.parametrize("size", [10, 53, 64])  # as it is, and folded with and without odd bytes
def test_every_flipped_bit_pair_of_flipped_signs_and_swap_shows(monkeypatch, size):
    monkeypatch.setattr(fingerprint, "_LARGEST_UNFOLDED", 200)
    tensor = sample(torch.float32, (size,))
    variants = [tensor]
    for index in range(size):
        for bit in range(32):
            variants.append(tensor.clone())
            variants[-1].view(torch.uint8)[4 * index + bit // 8] ^= 1 << bit % 8
        for other in range(index):
            variants.append(tensor.clone())
            variants[-1][[index, other]] *= -1
            variants.append(tensor.clone())
            variants[-1][[index, other]] = tensor[[other, index]]
    original, *changed = map(of, variants)
    assert original not in changed
    assert size > 50 or len(set(changed)) == len(changed)


def test_a_large_tensor_is_read_twice_and_never_copied():
    tensor, fingerprinter = sample(torch.float16, (2**21 + 3,)), Fingerprinter()
    fingerprinter(tensor)
    with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile:
        fingerprinter(tensor)
    assert max(event.cpu_memory_usage for event in profile.events()) < tensor.nbytes / 50
    with OperationCounter() as counter:
        fingerprinter(tensor)
    assert counter.counts == {"sum": 2, "cat": 1, "_to_copy": 1, "dot": 1}


@pytest.mark.parametrize("size", [8, 64, 363, 1024])
def test_masks_and_degenerate_tensors_have_one(size):
    mask = torch.full((size, size), torch.finfo(torch.float32).min).triu(1)
    assert of(mask) != of(mask.t())
    assert of(torch.eye(size)) != of(torch.eye(size).flip(0))
    assert (of(torch.ones(0)), of(torch.tensor(1.0))) == (0, of(torch.ones(1)))

import pytest
import torch

from hvtrain.devices.foreach import norms_of


@pytest.mark.parametrize("order", [2, torch.inf])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
)
def test_norms_are_pytorchs_whatever_the_values(dtype, order):
    rows = [[0, 0], [-3, 2], [-2, 6e4], [1, torch.nan], [-torch.inf, 1], [torch.inf, torch.nan]]
    tensors = [torch.tensor(row * 50).to(dtype).view(4, 25).T for row in rows]
    tensors.append(torch.tensor(-5).to(dtype))
    wide = torch.promote_types(dtype, torch.float32)
    expected = torch.stack([torch.linalg.vector_norm(t, order, dtype=wide) for t in tensors])
    torch.testing.assert_close(norms_of(tensors, order), expected, equal_nan=True)

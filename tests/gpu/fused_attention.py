"""Lets the stand-in take the fused attention of a real card, for tests of memory.

PyTorch's own host code allocates the results. Their values are zeros.
"""

from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cuda import standin

_OPERATOR = "_scaled_dot_product_efficient_attention"
_ROW_MULTIPLE = 32


def _forward(query, _key, value, _bias, with_sums, *_, **__):
    rows = -(-query.size(2) // _ROW_MULTIPLE) * _ROW_MULTIPLE
    output = query.new_zeros(*query.shape[:3], value.size(-1))
    sums = query.new_zeros(*query.shape[:2], rows if with_sums else 0)
    return output, sums, torch.tensor(0), torch.tensor(0)


def _backward(_gradient, query, key, value, *_, **__):
    return torch.zeros_like(query), torch.zeros_like(key), torch.zeros_like(value), None


@contextmanager
def fused_attention():
    if not standin.IS_IN_USE:
        yield
        return
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION),
    ):
        library.impl(_OPERATOR, _forward, "CPU")
        library.impl(f"{_OPERATOR}_backward", _backward, "CPU")
        yield

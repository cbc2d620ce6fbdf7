"""A stand-in for the flash kernel on CPUs, which refuses what the real one refuses.

It is registered as the operator's CPU kernel, so PyTorch's own schema and derivative are used.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import torch


def _attention(query, key, value, offsets, longest, dropout, seed):
    assert query.dtype in (torch.float16, torch.bfloat16)
    assert all(t.dim() == 3 and t.stride(-1) == 1 for t in (query, key, value))
    assert query.size(2) % 8 == 0
    assert offsets.dtype == torch.int32
    assert offsets.is_contiguous()
    assert offsets.diff().max() <= longest
    generator, rows = torch.Generator().manual_seed(seed), []
    for start, end in pairwise(offsets.tolist()):
        q, k, v = (t[start:end].float().transpose(0, 1) for t in (query, key, value))
        weights = (q @ k.mT / q.size(2) ** 0.5).softmax(2)
        kept = torch.rand(weights.shape, generator=generator) >= dropout
        rows.append((weights * kept / (1 - dropout) @ v).transpose(0, 1))
    return torch.cat(rows).to(query.dtype)


@contextmanager
def flash_on_cpu(flaw=None):
    """Yields the list of the positions in each forward call."""
    calls = []

    def forward(query, key, value, offsets, key_offsets, longest, _, dropout, causal, *__, **___):
        assert not causal
        assert torch.equal(offsets, key_offsets)
        calls.append(len(query))
        seed = torch.randint(1 << 30, ())
        dropout *= flaw != "no dropout"
        output = _attention(query, key, value, offsets, longest, dropout, int(seed))
        return (
            output * (1.1 if flaw == "output" else 1),
            *torch.empty(1, 0),
            seed.repeat(2),  # a card's seed and offset
            *torch.empty(2, 0),
        )

    def backward(upstream, query, key, value, _, __, offsets, ___, longest, ____, *rest, **_____):
        dropout, _, seed, _ = rest
        seed = seed.tolist()[0] + (flaw == "another mask")
        inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]

        def again():  # on a new thread, where autograd is not switched off
            output = _attention(*inputs, offsets, longest, dropout, seed)
            return torch.autograd.grad(output, inputs, upstream)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(again).result()

    library = torch.library.Library("aten", "IMPL")
    if flaw != "missing":
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
    try:
        yield calls
    finally:
        library._destroy()

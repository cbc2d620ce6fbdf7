"""A tensor's memory, seen without regard to what it means."""

import torch
from torch import Tensor

DTYPES = {name: dtype for name, dtype in vars(torch).items() if type(dtype) is torch.dtype}
DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in DTYPES.values()}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RANGED_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def has_range(tensor: Tensor) -> bool:
    return tensor.dtype in _RANGED_TYPES and tensor.numel() > 0


def address_of(tensor: Tensor) -> int:
    """That of its memory; 0 if it has none of its own."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # a wrapper, such as vmap's
        return 0


def has_storage(tensor: Tensor) -> bool:
    """Sparse and nested tensors have none of their own, nor has one that `torch.func` wraps."""
    is_wrapped = torch.func.debug_unwrap(tensor, recurse=False) is not tensor
    return tensor.layout is torch.strided and not (is_wrapped or tensor.is_nested)


def is_dense(tensor: Tensor) -> bool:
    """Whether it fills a block of memory, in any order. A copy then has the same strides."""
    return tensor.is_contiguous() or (
        torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    )


def as_dense(tensor: Tensor) -> Tensor:
    """The same values, dense and detached. It is copied only if it must be."""
    # The tests are cheaper than the operations that they save, and this runs for every transfer.
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.requires_grad:
        tensor = tensor.detach()
    if is_dense(tensor):
        return tensor
    return tensor.contiguous()


def in_memory_order(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def as_flat(tensor: Tensor) -> Tensor:
    """The elements in logical order, side by side in memory."""
    return in_memory_order(as_dense(tensor).contiguous())


def as_words(flat: Tensor, size: int) -> Tensor:
    """A flat tensor's bits as integers of `size` bytes, or narrower if those do not divide it."""
    while flat.nbytes % size:
        size //= 2
    if not flat.numel():
        return flat.new_empty(0, dtype=_INTEGERS[size])
    if flat.storage_offset() * flat.itemsize % size:  # a view must be aligned
        flat = flat.clone()
    return flat.view(_INTEGERS[size])

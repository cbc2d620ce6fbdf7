"""Faults injected from outside, through hooks and wrapped links."""

import contextlib

import pytest
import torch

import hvtrain
from hvtrain.job import current_job


def fault_of(action, *arguments):
    with pytest.raises(hvtrain.TrainingFault) as caught:
        action(*arguments)
    return caught.value.report


def assert_fault(report, kind, **expected):
    found = {key: report[key] for key in ("kind", *expected)}
    assert found == {"kind": kind, **expected}, report["message"]


def numbered_batch(seed, microbatches, width=8):
    """Micro-batch `i` has `i + 1` examples, so a hook can know it by its size."""
    generator = torch.Generator().manual_seed(seed)
    sizes = range(1, microbatches + 1)
    return hvtrain.Microbatches(tuple(torch.randn(2, n, width, generator=generator)) for n in sizes)


def is_here(tensor, rank, microbatch):
    return rank in (None, current_job().rank) and microbatch in (None, len(tensor) - 1)


def break_forward(module, rank=None, microbatch=None):
    def hook(_module, _inputs, output):
        return (-1 - output.abs()).log() if is_here(output, rank, microbatch) else None

    return module.register_forward_hook(hook)


def break_backward(module, rank=None, microbatch=None):
    """Adds the norm of zero, whose value is fine and whose derivative is not."""

    def hook(_module, _inputs, output):
        zero = output * 0
        return output + (zero * zero).sum().sqrt() if is_here(output, rank, microbatch) else None

    return module.register_forward_hook(hook)


@contextlib.contextmanager
def unchecked():
    """As users run: races give wrong values instead of errors."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVTRAIN_CHECK_STREAMS", "0")
        yield patch

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hvtrain.tree import flatten
from tests.toys import Unmodified, make_trainer, text_batch, text_loss


class PeakMemory(TorchDispatchMode):
    """The most bytes that were alive at once in storages made inside the block."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self._known = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self._known.update(t.untyped_storage() for t in flatten((args, kwargs))[0] if func.is_view)
        result = func(*args, **(kwargs or {}))
        operands = {t.untyped_storage()._cdata for t in flatten((args, kwargs))[0]}
        for storage in (tensor.untyped_storage() for tensor in flatten(result)[0]):
            if storage not in self._known and storage._cdata not in operands:
                self._known.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def peak_bytes(microbatches, schedule, recompute=False):
    layers = [layer for _ in range(16) for layer in (nn.Linear(16, 16), nn.Tanh())]
    pipeline = {"microbatches": microbatches, "schedule": schedule, "recompute": recompute}
    trainer = make_trainer(nn.Sequential(*layers), pipeline=pipeline | {"devices": ["cpu"] * 4})
    batch = tuple(torch.randn(2, 512 * microbatches, 16))
    trainer.step(*batch)
    with PeakMemory() as memory:
        trainer.step(*batch)
    return memory.peak


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.delenv("HVTRAIN_CHECK_STREAMS")


@pytest.mark.parametrize(("schedule", "fewest"), [("1f1b", 4), ("zero-bubble", 8)])
def test_activation_memory_does_not_grow_with_the_micro_batches(schedule, fewest):
    few, many = peak_bytes(fewest, schedule), peak_bytes(40, schedule)
    assert many <= 1.05 * few


def test_a_step_of_an_unmodified_model_leaves_nothing_to_the_garbage_collector():
    trainer = make_trainer(Unmodified(tied=True), text_loss)
    trainer.step(*text_batch(0))
    gc.disable()
    try:
        with PeakMemory() as memory:
            trainer.step(*text_batch(0))
            after_one = memory.live
            trainer.step(*text_batch(0))
    finally:
        gc.enable()
    assert memory.live == after_one


def test_gpipe_holds_every_micro_batch_unless_it_recomputes():
    many = peak_bytes(40, "gpipe")
    assert many > 8 * peak_bytes(4, "gpipe")
    assert peak_bytes(40, "gpipe", recompute=True) < many / 3

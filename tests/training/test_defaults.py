"""Under default settings, nothing is lost or wrong in silence."""

import os

import pytest
import torch
from torch import nn

import hvtrain
from tests.faults import assert_fault, fault_of
from tests.pool import Ranks, on_pool
from tests.toys import WIDTH, assert_identical, make_trainer, mlp, vector_batch

BATCHES = [vector_batch(0)]


def short_of_memory(**options):
    def fail(*_):
        raise torch.OutOfMemoryError("full")

    model = mlp()
    model[0][0].register_forward_hook(fail)
    return make_trainer(model, **options)


def test_a_batch_that_does_not_fit_is_not_dropped():
    assert_fault(fault_of(short_of_memory().step, *vector_batch(0)), "out-of-memory", fatal=True)


def with_frozen_layers(folder, seed=0):
    model = mlp(seed=seed)
    model[0].requires_grad_(False)
    model[3].requires_grad_(False)
    return make_trainer(model, output_dir=folder, save_every=2 if folder else None)


def damage_the_frozen_weights(job, folder):
    job.barrier()
    if job.rank == 0:
        path = max(folder.glob("checkpoints/*/model/frozen-*.safetensors"))
        before = path.stat()
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"\x01\x02\x03\x04")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as a disk's error leaves it
    job.barrier()


@on_pool(Ranks("mpi", 2), Ranks("torchrun", 4, stages=2))
def test_damage_to_the_linked_frozen_weights_costs_no_checkpoint(job, tmp_path):
    batches = [vector_batch(job.replica)]
    with_frozen_layers(tmp_path).fit(batches, 4)
    damage_the_frozen_weights(job, tmp_path)
    resumed = with_frozen_layers(tmp_path)
    assert resumed.resume()
    assert resumed.steps_done == 4
    resumed.fit(batches, 6)
    unbroken = with_frozen_layers(None)
    unbroken.fit(batches, 6)
    assert_identical(resumed.pipe.state_dict(), unbroken.pipe.state_dict())

    stranger = with_frozen_layers(None, seed=1)
    stranger.load(tmp_path)  # the newest has a sound copy again
    assert_identical(stranger.pipe.state_dict(), unbroken.pipe.state_dict())


def test_other_frozen_weights_do_not_stand_in_for_damaged_ones(tmp_path):
    with_frozen_layers(tmp_path).fit(BATCHES, 2)
    damage_the_frozen_weights(hvtrain.init(), tmp_path)
    with pytest.raises(hvtrain.InputError, match="fails its checksum"):
        with_frozen_layers(tmp_path, seed=1).resume()


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH // 2 + 1, dtype=torch.cfloat))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.weight)


def test_a_complex_weight_is_seen_to_learn_and_is_not_saved_as_nan(tmp_path):
    model = Spectral()
    trainer = make_trainer(model, pipeline={"devices": ["cpu"]}, optimizer=torch.optim.Adam)
    trainer.fit([vector_batch(seed) for seed in range(90)], 90)
    assert trainer.findings == []
    model.weight.data[0] = torch.nan
    assert_fault(fault_of(trainer.save, tmp_path / "saved"), "nonfinite-update", module="weight")

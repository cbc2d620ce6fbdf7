"""`offload_optimizer=True` changes where the update is made, and nothing about its result."""

import pytest
import torch

import hvtrain
from hvtrain.devices.memory import allocation_of
from tests.faults import assert_fault, fault_of
from tests.pool import Ranks, on_pool
from tests.toys import (
    LanguageModel,
    Oracle,
    assert_identical,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    vector_batch,
)


def test_it_trains_like_plain_pytorch_with_masters_on_the_host():
    model = LanguageModel(tied=True)
    oracle = Oracle(model, text_loss, grad_norm=0.5)
    trainer = make_trainer(model, text_loss, grad_norm=0.5, offload_optimizer=True)
    for step in range(3):
        trainer.step(*text_batch(step))
        oracle.step(text_batch(step))
    oracle.assert_same_weights(trainer.pipe)
    assert all(map(allocation_of, model.parameters()))
    assert not any(map(allocation_of, trainer.optimizer.param_groups[0]["params"]))


@pytest.mark.parametrize("level", ["O0", "O2", "bf16"])
def test_a_checkpoint_passes_between_the_two_exactly(level, tmp_path):
    def run(steps, **options):
        options |= {"opt_level": level, "loss_scale": 16, "optimizer": torch.optim.AdamW}
        trainer = make_trainer(mlp(), seed=0, **options)
        trainer.fit([vector_batch(step) for step in range(3)], steps)
        return trainer.pipe.state_dict()

    for steps, offloaded in enumerate([True, False, True], start=1):
        found = run(steps, output_dir=tmp_path, offload_optimizer=offloaded)
    assert_identical(found, run(3))


def test_the_programs_own_edit_of_a_weight_is_kept():
    model = mlp()
    trainer = make_trainer(model, optimizer=torch.optim.SGD, offload_optimizer=True)
    trainer.step(*vector_batch(0))
    model[0][0].bias.data.fill_(5)
    trainer.step(*vector_batch(1))
    assert (model[0][0].bias > 4.9).all()


@on_pool(Ranks("mpi", 2))
def test_replicas_that_drift_apart_are_still_found(job):
    trainer = make_trainer(mlp(), offload_optimizer=True)
    trainer.step(*vector_batch(job.replica))
    trainer.optimizer.param_groups[0]["params"][0].data[0, 0] += job.rank
    assert_fault(fault_of(trainer.step, *vector_batch(job.replica)), "replica-divergence")


def test_an_optimizer_that_needs_a_card_is_refused():
    def captured(parameters):
        return torch.optim.AdamW(parameters, capturable=True)

    with pytest.raises(hvtrain.InputError, match="needs a GPU"):
        make_trainer(mlp(), optimizer=captured, offload_optimizer=True)

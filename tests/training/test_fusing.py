"""Adam's fused kernel is used where the program has not chosen, and gives the plain result."""

from functools import partial

import pytest
import torch

from hvtrain.optim import fusing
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

adamw = partial(torch.optim.AdamW, lr=0.01, eps=1e-3)


def kernels_used(trainer):
    used = []
    trainer.optimizer.register_step_pre_hook(
        lambda optimizer, *_: used.append(optimizer.param_groups[0]["fused"])
    )
    return used


@on_pool(Ranks("torchrun", 4, stages=2))
@pytest.mark.parametrize("sharded", [False, True])
def test_it_trains_like_plain_pytorch_and_keeps_tied_weights_equal(job, sharded, monkeypatch):
    monkeypatch.setattr(fusing, "LARGE_WEIGHT", 128)  # which only the first stage has
    model = LanguageModel(tied=True)
    oracle = Oracle(model, text_loss)
    oracle.optimizer = adamw(oracle.model.parameters())
    trainer = make_trainer(model, text_loss, optimizer=adamw, shard_optimizer=sharded)
    used = kernels_used(trainer)
    for step in range(3):
        batches = [text_batch(10 * step + replica) for replica in range(job.replicas)]
        trainer.step(*batches[job.replica])
        oracle.step(*batches)
    oracle.assert_same_weights(trainer.pipe)
    assert used == [True] * 3
    assert trainer.optimizer.param_groups[0]["fused"] is None


@pytest.mark.parametrize(
    "choice", [{"foreach": False}, {"fused": False}, {"lr": torch.tensor(0.1)}]
)
def test_the_programs_own_choice_is_kept(choice, monkeypatch):
    monkeypatch.setattr(fusing, "LARGE_WEIGHT", 1)
    trainer = make_trainer(mlp(), pipeline={"devices": ["cpu"]}, optimizer=partial(adamw, **choice))
    used = kernels_used(trainer)
    trainer.step(*vector_batch(0))
    assert used == [choice.get("fused")]


def test_a_resume_is_exact(tmp_path, monkeypatch):
    def run(steps, folder):
        trainer = make_trainer(mlp(), optimizer=adamw, seed=0, output_dir=tmp_path / folder)
        trainer.fit([vector_batch(step) for step in range(4)], steps)
        return trainer.pipe.state_dict()

    monkeypatch.setattr(fusing, "LARGE_WEIGHT", 1)
    run(2, "broken")
    assert_identical(run(4, "broken"), run(4, "unbroken"))

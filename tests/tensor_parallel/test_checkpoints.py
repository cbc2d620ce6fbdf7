"""A checkpoint holds whole tensors, so it resumes under any other layout."""

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import hvtrain
from tests.tensor_parallel.models import (
    assert_same_weights,
    blocks,
    divide_small_vocabularies,
    language_model,
    plain_step,
    sgd,
    text,
    trainer_of_blocks,
    usually,
    vectors,
)

TWO_BY_TWO = {"stages": 2, "tensor_parallel": 2}
OTHERS = {
    "4 stages": {"stages": 4},
    "4 replicas": {},
    "one process": None,
    "2 sharded replicas of 2 tensor ranks": {"tensor_parallel": 2},
}


def model_with_a_frozen_layer():
    model = language_model("phi3", tie_word_embeddings=True)
    model.model.layers[1].requires_grad_(False)
    return model


def take_a_step(layout, folder, step):
    """From the checkpoint of the step before. Returns the weights."""
    job = hvtrain.init(**layout)
    with pytest.MonkeyPatch.context() as monkeypatch:
        divide_small_vocabularies(monkeypatch)
        pipe = hvtrain.Pipeline(model_with_a_frozen_layer(), prove=False)
        sharded = job.tensor_parallel > 1
        optimizer = sgd(pipe.parameters())
        trainer = hvtrain.Trainer(pipe, optimizer, output_dir=folder, shard_optimizer=sharded)
        assert trainer.resume() == (step > 0)
        trainer.step(text(step, job.replica, job.replicas))
        trainer.save(folder / "checkpoints" / f"step-{step + 1:08d}")
        return pipe.state_dict()


@pytest.mark.parametrize("other", usually(OTHERS, "4 stages", "one process"))
@pytest.mark.parametrize("launcher", [pytest.param("torchrun", id="torchrun-4x1")])
def test_a_checkpoint_goes_to_another_layout_and_back(pool, launcher, other, tmp_path):
    plain = model_with_a_frozen_layer()
    optimizer = sgd(plain.parameters())  # whose momentum must carry over too
    for step, layout in enumerate([TWO_BY_TWO, OTHERS[other], TWO_BY_TWO]):
        if layout is None:
            states = [take_a_step({}, tmp_path, step)]
        else:
            states = pool(launcher, 4).run(take_a_step, layout, tmp_path, step)
        plain_step(plain, optimizer, step)
        for state in states:
            assert_same_weights(state, plain)


def average_of_two_steps(layout, folder):
    hvtrain.init(**layout)
    model = blocks()
    pipe = trainer_of_blocks(model).pipe
    average = AveragedModel(model)
    optimizer = torch.optim.Adam(pipe.parameters())
    trainer = hvtrain.Trainer(
        pipe, optimizer, torch.nn.functional.mse_loss, state={"ema": average}, output_dir=folder
    )
    trainer.fit([vectors(0)], 2, lambda _: average.update_parameters(model))
    return average.module.state_dict()


@pytest.mark.parametrize("launcher", [pytest.param("torchrun", id="torchrun-2x1")])
def test_an_average_of_the_weights_is_saved_whole(pool, launcher, tmp_path):
    first, second = pool(launcher, 2).run(average_of_two_steps, {"tensor_parallel": 2}, tmp_path)
    whole = average_of_two_steps({}, tmp_path)
    assert torch.equal(
        whole["0.up.weight"], torch.cat([first["0.up.weight"], second["0.up.weight"]])
    )
    _, resumed = pool(launcher, 2).run(average_of_two_steps, {"tensor_parallel": 2}, tmp_path)
    assert all(torch.equal(resumed[name], second[name]) for name in second)

import errno
import json
import logging
import os
import random
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import hvtrain
from hvtrain import InputError
from hvtrain.checkpoint import files as checkpoint_files
from hvtrain.checkpoint.encoding import decode, encode
from tests.toys import (
    WIDTH,
    LanguageModel,
    Oracle,
    assert_identical,
    make_trainer,
    mlp,
    text_batch,
    text_loss_sum,
    vector_batch,
)

pytestmark = pytest.mark.usefixtures("_unchecked")


@pytest.fixture
def _unchecked(monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")


class Augmented(Dataset):
    """Draws from all three global generators."""

    def __len__(self):
        return 42

    def __getitem__(self, index):
        inputs, target = vector_batch(index, 1)
        noise = torch.rand(WIDTH) * random.random() * np.random.rand()
        return inputs[0] + noise, target[0] * 3


class Counting:
    """A loader with a state of its own."""

    position = 0

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            yield vector_batch(self.position)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 8, shuffle=True, drop_last=True),
    "own generator": lambda: DataLoader(
        Augmented(), 8, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(1)
    ),
    "workers": lambda: DataLoader(Augmented(), 8, shuffle=True, drop_last=True, num_workers=1),
    "persistent workers": lambda: DataLoader(
        TensorDataset(*vector_batch(0, 40)), 8, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "stateful": Counting,
}


def noisy_trainer(folder, **options):
    """Dropout, batch norm, Adam, a scheduler and O2, which overflows at first."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    layers = (
        nn.Linear(WIDTH, WIDTH),
        nn.BatchNorm1d(WIDTH),
        nn.Dropout(0.2),
        nn.Linear(WIDTH, WIDTH),
    )
    pipe = hvtrain.Pipeline(nn.Sequential(*layers), ["cpu", "cpu"], microbatches=2)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 9, 60], 0.7)
    loss_fn = lambda output, target: (output - target).square().sum(1).mean()  # noqa: E731
    return hvtrain.Trainer(
        pipe, optimizer, loss_fn, "O2", 1.0, scheduler, output_dir=folder, **options
    )


def steps_saved(folder):
    return [
        path.name.removeprefix("step-").lstrip("0") for path in sorted(folder.glob("checkpoints/*"))
    ]


@pytest.mark.parametrize("loader", LOADERS)
def test_a_resumed_run_is_the_unbroken_run(loader, tmp_path):
    expected, found = [], []
    unbroken = noisy_trainer(None)
    unbroken.fit(LOADERS[loader](), 14, expected.append)
    for stop in (3, 5, 6, 12, 14):  # an epoch has five batches
        trainer = noisy_trainer(tmp_path, save_every=4)
        trainer.fit(LOADERS[loader](), stop, found.append)
    assert repr(found) == repr(expected)
    assert {result.skipped for result in found} == {True, False}
    assert_identical(trainer.pipe.state_dict(), unbroken.pipe.state_dict())
    assert steps_saved(tmp_path) == ["8", "12", "14"]


def test_a_position_in_one_loader_is_not_applied_to_the_next(tmp_path):
    first, second = ([vector_batch(10 * part + n) for n in range(5)] for part in (1, 2))
    make_trainer(mlp(), output_dir=tmp_path, save_every=2).fit(first, 2)
    trainers = make_trainer(mlp()), make_trainer(mlp(), output_dir=tmp_path)
    for trainer in trainers:
        trainer.fit(first, 2)
        trainer.fit(second, 4)
    assert_identical(*(trainer.pipe.state_dict() for trainer in trainers))


def test_a_fixed_loss_scale_is_not_handed_to_a_dynamic_scaler(tmp_path):
    trainer = make_trainer(mlp())
    trainer.step(*vector_batch(0))
    trainer.save(tmp_path)
    trainer = make_trainer(mlp(), opt_level="O2")
    trainer.load(tmp_path)
    assert trainer.step(*vector_batch(0)).loss_scale == 2**16


@pytest.mark.parametrize("other", ["notes.txt", "model/tokenizer.json", None])
def test_saving_deletes_no_other_file(other, tmp_path):
    trainer = make_trainer(mlp())
    if other:
        trainer.save(tmp_path)
    own = tmp_path / (other or "manifest.json")
    own.write_text("{}")
    with pytest.raises(InputError, match="Save to another path"):
        trainer.save(tmp_path)
    assert own.read_text() == "{}"


@pytest.mark.parametrize("trace", ["off", "stage"])
def test_a_weight_that_is_a_mask_is_saved_and_one_that_holds_nan_is_not(trace, tmp_path):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(2)), nn.Softmax(1))
    model[1].bias.data[0] = -torch.inf
    trainer = make_trainer(model, optimizer=torch.optim.Adam, trace=trace)
    trainer.step(*vector_batch(0))
    trainer.save(tmp_path / "good")
    model[0].bias.data[0] = torch.nan
    with pytest.raises(hvtrain.TrainingFault, match=r"'0\.bias'"):
        trainer.save(tmp_path / "bad")
    assert [path.name for path in tmp_path.iterdir()] == ["good"]


def test_a_checkpoint_holds_the_float32_masters_under_the_models_names(tmp_path):
    trainer = noisy_trainer(None)
    trainer.fit(Counting(), 8)
    for _ in range(2):
        trainer.save(tmp_path / "saved")
    weights = load_file(tmp_path / "saved" / "model" / "stage-0.safetensors")
    assert_identical(dict(sorted(trainer.pipe.state_dict().items())), dict(sorted(weights.items())))
    assert not torch.equal(weights["0.weight"], weights["0.weight"].half().float())
    assert {path.suffix for path in tmp_path.rglob("*.*")} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in tmp_path.rglob("*.*")}) == 1


def damage(checkpoint, how):
    weights = checkpoint / "model" / "stage-0.safetensors"
    data = weights.read_bytes()
    if how == "flipped":
        weights.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    elif how == "truncated":
        weights.write_bytes(data[:100])
    elif how == "missing":
        (checkpoint / "rank-0.json").unlink()
    else:
        manifest = checkpoint / "manifest.json"
        manifest.write_text(manifest.read_text().replace('"steps_done": ', '"steps_done": 1'))


@pytest.mark.parametrize("how", ["flipped", "truncated", "missing", "manifest"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(how, tmp_path, caplog):
    noisy_trainer(tmp_path, save_every=2).fit(Counting(), 4)
    damage(tmp_path / "checkpoints" / "step-00000004", how)
    trainer = noisy_trainer(tmp_path)
    with caplog.at_level(logging.WARNING, "hvtrain"):
        assert trainer.resume()
    assert trainer.steps_done == 2
    assert "step-00000004" in caplog.messages[-1]
    damage(tmp_path / "checkpoints" / "step-00000002", how)
    with pytest.raises(InputError, match=r"No checkpoint in .* is intact"):
        noisy_trainer(tmp_path).fit(Counting(), 4)
    assert len(steps_saved(tmp_path)) == 2


def test_a_full_disk_keeps_the_old_checkpoint_and_training_goes_on(tmp_path, monkeypatch, caplog):
    trainer = noisy_trainer(tmp_path, save_every=1, keep_checkpoints=1)
    trainer.fit(Counting(), 1)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoint_files.os, "fsync", full)
        trainer.fit(Counting(), 3)
    assert re.search("could not save .*step-00000002.*No space", caplog.text)
    assert (trainer.steps_done, steps_saved(tmp_path)) == (3, ["1"])
    assert noisy_trainer(tmp_path).resume()


def test_what_cannot_be_loaded_or_saved_is_refused(tmp_path):
    make_trainer(mlp()).save(tmp_path / "saved")
    with pytest.raises(InputError, match="another model"):
        make_trainer(mlp(3)).load(tmp_path / "saved")
    with pytest.raises(InputError, match="trained with SGD, not Adam"):
        make_trainer(mlp(), optimizer=torch.optim.Adam).load(tmp_path / "saved")
    with pytest.raises(InputError, match="holds no checkpoint"):
        make_trainer(mlp()).load(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="is not a checkpoint"):
        make_trainer(mlp()).save(tmp_path)
    (tmp_path / "saved" / "manifest.json").write_text('{"version": 99}')
    with pytest.raises(InputError, match="Upgrade hvtrain"):
        make_trainer(mlp()).load(tmp_path / "saved")


def test_values_survive_encoding_as_strict_json():
    value = {1: (float("inf"), None, {2}), "b": [b"\0", np.float32(2)], (3, 4): torch.ones(())}
    tensors = {}
    text = json.dumps(encode(value, tensors, "state"), allow_nan=False)
    assert decode(json.loads(text), tensors) == value
    with pytest.raises(InputError, match="state/f, a builtin_function"):
        encode({"f": print}, {}, "state")


@pytest.mark.parametrize("request_by", ["file", "signal"])
def test_a_request_to_stop_saves_at_the_next_step_and_exits_cleanly(request_by, tmp_path):
    def ask(result):
        if result.step == 2 and request_by == "file":
            (tmp_path / "STOP").touch()
        elif result.step == 2:
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(SystemExit) as stopped:
        noisy_trainer(tmp_path).fit(Counting(), 9, ask)
    assert (stopped.value.code, steps_saved(tmp_path)) == (0, ["3"])
    steps = []
    noisy_trainer(tmp_path).fit(Counting(), 5, lambda result: steps.append(result.step))
    assert steps == [4, 5]


def claim(folder):
    with pytest.raises(InputError) as refusal:
        noisy_trainer(folder)
    return str(refusal.value)


def test_two_jobs_cannot_share_an_output_folder_even_after_a_backup(pool, tmp_path):
    owner = noisy_trainer(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "backup")
    [refusal] = pool("alone", 1).run(claim, tmp_path / "run")
    assert f"Another job (process {os.getpid()} on" in refusal
    assert owner.steps_done == 0


def continue_text_run(stages, folder, last_step, checkpoint=None):
    """Whatever the layout, a step's batch is the same twelve examples."""
    job = hvtrain.init(stages=stages)
    model = LanguageModel(tied=True)
    oracle = Oracle(model, text_loss_sum)
    trainer = make_trainer(model, text_loss_sum, {"devices": ["cpu"]})
    if checkpoint:
        trainer.load(checkpoint)
    for step in range(last_step):
        inputs, target = text_batch(step, 12)
        oracle.step((inputs, target))
        if step >= trainer.steps_done:
            share = slice(job.replica, None, job.replicas)
            trainer.step(inputs | {"ids": inputs["ids"][share]}, target[share])
    assert trainer.steps_done == last_step
    oracle.assert_same_weights(trainer.pipe)
    trainer.save(folder)


def test_a_checkpoint_continues_under_other_numbers_of_stages_and_replicas(pool, tmp_path):
    first, second = tmp_path / "2x2", tmp_path / "3x1"
    pool("torchrun", 4).run(continue_text_run, 2, first, 3)
    pool("mpi", 3).run(continue_text_run, 3, second, 6, first)
    continue_text_run(1, tmp_path / "1x1", 6, first)
    continue_text_run(1, tmp_path / "1x1", 9, second)

"""What earlier releases stored still opens. The samples beside this file are never rewritten."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hvtrain
from hvtrain.runs import newest_run
from hvtrain.uniter.data.image_db import ImageDb, RegionRule
from hvtrain.uniter.data.text_db import TextDb
from tests.launch import launch

SAMPLES = Path(__file__).parent
BATCH = torch.arange(8.0).view(4, 2) / 8, torch.arange(8.0).view(4, 2).flip(0) / 4


def make_trainer(folder, seed, **options):
    torch.manual_seed(seed)
    pipe = hvtrain.Pipeline(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), ["cpu", "cpu"])
    optimizer = torch.optim.AdamW(pipe.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loss_fn = nn.functional.mse_loss
    return hvtrain.Trainer(
        pipe, optimizer, loss_fn, scheduler=scheduler, output_dir=folder, **options
    )


@pytest.fixture
def run(tmp_path):
    """Two steps from seed 0 and a checkpoint, then a batch with a NaN."""
    return shutil.copytree(SAMPLES / "run-v1", tmp_path / "run")


def test_a_version_1_checkpoint_goes_on_like_the_run_that_saved_it(run, caplog):
    unbroken, resumed = make_trainer(None, seed=0), make_trainer(run, seed=1)
    unbroken.fit([BATCH], 4)
    assert resumed.resume()
    assert resumed.steps_done == 2
    resumed.fit([BATCH], 4)
    torch.testing.assert_close(resumed.pipe.state_dict(), unbroken.pipe.state_dict())
    assert not caplog.messages


def train_and_freeze(folder, seed, steps):
    trainer = make_trainer(folder, seed, save_every=folder and 2)
    trainer.fit(
        [BATCH], steps, lambda r: r.step == 1 and trainer.pipe.model[0].requires_grad_(False)
    )
    return trainer.pipe.state_dict()


def test_a_version_2_checkpoint_goes_on_like_the_run_that_saved_it(tmp_path):
    """The sample is that of `train_and_freeze(folder, 0, 2)`."""
    run = shutil.copytree(SAMPLES / "run-v2", tmp_path / "run")
    assert newest_run(run).ending == "exited"
    torch.testing.assert_close(train_and_freeze(run, 1, 4), train_and_freeze(None, 0, 4))


def train_on_examples(folder, kind, steps):
    trainer = make_trainer(folder, seed=0)
    examples = list(zip(*BATCH, strict=True))
    if kind == "job":
        trainer.fit(hvtrain.init().loader(examples, 1, shuffle=True), steps)
    else:
        trainer.fit(DataLoader(examples, 1, shuffle=True), steps)
    return trainer.pipe.state_dict()


@pytest.mark.parametrize("kind", ["job", "plain"])
def test_a_version_3_checkpoint_goes_on_like_the_run_that_saved_it(kind, tmp_path):
    """Each sample is that of `train_on_examples(folder, kind, 2)`, which ends in mid-epoch."""
    run = shutil.copytree(SAMPLES / "run-v3" / kind, tmp_path / "run")
    torch.testing.assert_close(train_on_examples(run, kind, 5), train_on_examples(None, kind, 5))


def test_a_version_1_report_is_shown_and_its_batch_opens(run):
    output = launch("alone", 1, "-m", "hvtrain", "report", run).output
    assert "bad-input: step 3, rank 0, stage 0, micro-batch 1" in output
    (path,) = run.glob("faults/*.batch.pt")
    assert torch.load(path, weights_only=True)["tensors"]["microbatch 1: inputs"].isnan().any()


def test_version_1_databases_open(tmp_path):
    folder = shutil.copytree(SAMPLES / "databases-v1", tmp_path / "databases")
    assert TextDb(folder / "text.db").record("1")["input_ids"] == [5, 6]
    regions = ImageDb(folder / "images", RegionRule(min_bb=1)).regions("cat.npz")
    assert regions.features.tolist() == [[1, 2, 3]]

"""An output folder holds one run: it is saved there, and no other run takes it over."""

import random
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hvtrain
from hvtrain import InputError
from tests.pool import Ranks, on_pool
from tests.toys import WIDTH, assert_identical, make_trainer, mlp, vector_batch


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")


def batches(seed=0):
    return [vector_batch(seed + number) for number in range(3)]


def dataset(seed):
    return TensorDataset(*vector_batch(seed, 24))


def loaded(folder, seed):
    weights = mlp(seed=seed).state_dict()
    trainer = make_trainer(mlp(), output_dir=folder)
    trainer.pipe.load_state_dict(weights)
    return trainer


def loaded_before(folder, seed):
    weights = mlp(seed=seed).state_dict()
    model = mlp()
    model.load_state_dict(weights)
    return make_trainer(model, output_dir=folder)


def plain(folder):
    return make_trainer(mlp(), output_dir=folder)


EXPERIMENTS = {
    "its seed was 0": lambda f, n: (make_trainer(mlp(), output_dir=f, seed=n), batches()),
    "its torch.manual_seed": lambda f, n: (make_trainer(mlp(seed=n), output_dir=f), batches()),
    "other weights": lambda f, n: (loaded(f, n), batches()),
    "first batch was another": lambda f, n: (plain(f), batches(n)),
    "its data, the checksum": lambda f, n: (plain(f), DataLoader(dataset(n), 8, shuffle=True)),
    "started from other": lambda f, n: (loaded_before(f, n), batches()),
    "some examples": lambda f, n: (plain(f), hvtrain.init().loader(dataset(n), 8, shuffle=True)),
}


@pytest.mark.parametrize("difference", EXPERIMENTS)
def test_another_run_is_refused_and_the_same_one_goes_on(difference, tmp_path):
    trainer, loader = EXPERIMENTS[difference](tmp_path, 0)
    trainer.fit(loader, epochs=1)
    stranger, other = EXPERIMENTS[difference](tmp_path, 1)
    weights = stranger.pipe.state_dict()
    for epochs in (1, 2):
        with pytest.raises(InputError, match=f"is of another run: .*{difference}"):
            stranger.fit(other, epochs=epochs)
    assert_identical(stranger.pipe.state_dict(), weights)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-00000003"]

    trainer, loader = EXPERIMENTS[difference](tmp_path, 0)
    trainer.fit(loader, epochs=2)
    unbroken, loader = EXPERIMENTS[difference](None, 0)
    unbroken.fit(loader, epochs=2)
    assert_identical(trainer.pipe.state_dict(), unbroken.pipe.state_dict())

    assert stranger.resume()  # the remedy, which is needed only once
    stranger.fit(other, epochs=3)
    stranger, other = EXPERIMENTS[difference](tmp_path, 1)
    stranger.fit(other, epochs=4)
    assert stranger.steps_done == 12


def test_another_pretrained_model_is_refused_and_a_new_head_is_not(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
    for name in ("base", "other"):
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))
        model.save_pretrained(tmp_path / name)

    def fit(name, steps):
        torch.seed()  # as in a program that sets none
        model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / name)
        trainer = make_trainer(model, None, {"devices": ["cpu"]}, output_dir=tmp_path / "run")
        trainer.fit([{"input_ids": torch.tensor([[1, 2]]), "labels": torch.tensor([1])}], steps)

    fit("base", 1)
    fit("base", 2)
    with pytest.raises(InputError, match="started from other weights"):
        fit("other", 3)


def test_a_model_that_is_drawn_anew_is_not_taken_for_another(tmp_path):
    torch.manual_seed(0)
    for steps in (1, 2):
        trainer = make_trainer(
            nn.Linear(WIDTH, WIDTH), pipeline={"devices": ["cpu"]}, output_dir=tmp_path
        )
        trainer.fit(batches(), steps)
        assert trainer.steps_done == steps


def test_a_fit_with_nothing_to_do_says_so(tmp_path, caplog):
    trainer = plain(tmp_path)
    trainer.fit(batches(), epochs=2)
    with pytest.raises(InputError, match=r"fit\(epochs=2\) has nothing to do"):
        trainer.fit(batches(5), epochs=2)
    assert not caplog.messages
    plain(tmp_path).fit(batches(), epochs=2)
    assert "nothing to do, since 6 step(s) and 2 epoch(s) are done" in caplog.text


class Crash(Exception):
    pass


def three_phases(folder, crash_at=None):
    """The first stops early, and the code between them changes the rate, the data and more."""

    def on_step(result):
        if result.step == crash_at:
            raise Crash
        if result.step == 2:
            trainer.stop()

    random.seed(0)
    trainer = make_trainer(mlp(), output_dir=folder, save_every=folder and 1)
    trainer.fit(batches(), 99, on_step)
    data = batches(5)
    for steps in (6, 10):
        trainer.optimizer.param_groups[0]["lr"] /= 2
        trainer.scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.9)
        data = random.sample(data, 3)
        trainer.fit(data, steps, on_step)
    return trainer.pipe.state_dict()


@pytest.mark.parametrize("crash_at", [4, 7, 9, None])
def test_a_program_with_several_fits_resumes_as_it_would_have_gone_on(crash_at, tmp_path):
    with suppress(Crash):
        three_phases(tmp_path, crash_at)
    assert_identical(three_phases(tmp_path), three_phases(None))


def with_dropout(folder, seed):
    model = nn.Sequential(*mlp(), nn.Dropout(0.5))
    torch.manual_seed(seed)
    return make_trainer(model, output_dir=folder)


def test_dropout_follows_torchs_seed_which_a_resume_keeps(tmp_path):
    def weights(folder, seed, steps):
        trainer = with_dropout(folder, seed)
        trainer.fit(batches(), steps)
        return trainer.pipe.state_dict()

    assert not torch.equal(weights(None, 1, 1)["0.0.bias"], weights(None, 2, 1)["0.0.bias"])
    drawn = 2**50  # like those that PyTorch draws for a program that sets none
    weights(tmp_path, drawn, 2)
    assert_identical(weights(tmp_path, drawn + 1, 4), weights(None, drawn, 4))


@on_pool(Ranks("mpi", 3), Ranks("torchrun", 4, stages=2))
@pytest.mark.parametrize("sharded", [False, True])
def test_every_replica_writes_a_share(job, sharded, tmp_path):
    def trainer_in(folder):
        model = nn.Sequential(*mlp(7), nn.BatchNorm1d(WIDTH))
        model[0].requires_grad_(False)
        options = {"opt_level": "O2", "loss_scale": 8, "shard_optimizer": sharded}
        saving = {"output_dir": folder, "save_every": folder and 1}
        return make_trainer(model, optimizer=torch.optim.Adam, **options, **saving)

    own = [vector_batch(job.replica)]
    trainer = trainer_in(tmp_path)
    trainer.fit(own, 2)
    for step in (1, 2):  # in the background, and in the foreground
        folder = tmp_path / f"checkpoints/step-{step:08d}"
        for prefix in ("model/stage-0", "optimizer-0"):
            shares = [load_file(path) for path in folder.glob(f"{prefix}.*")]
            assert len(shares) == job.replicas and all(shares)
            assert sum(map(len, shares)) == len(set().union(*shares))
    job.barrier()
    if job.rank == 0:
        shutil.rmtree(folder)
    resumed = trainer_in(tmp_path)
    for each in (trainer, resumed):
        each.fit(own, 3)
    assert_identical(resumed.pipe.state_dict(), trainer.pipe.state_dict())


@on_pool(Ranks("mpi", 2))
def test_a_folder_that_the_ranks_do_not_share_is_refused_before_training(job, tmp_path):
    with pytest.raises(InputError, match="Rank 1 does not see"):
        plain(tmp_path / f"host-{job.rank}")

"""A resumed run is the run that was saved, or it says why it cannot be."""

import random
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, TensorDataset

import hvtrain
from tests.pool import Ranks, on_pool
from tests.toys import WIDTH, assert_close, assert_identical, make_trainer, mlp, vector_batch

DATA = TensorDataset(*vector_batch(0, 12))
BATCHES = [vector_batch(n) for n in range(3)]
on_both_layouts = on_pool(Ranks("torchrun", 4), Ranks("torchrun", 4, stages=2))


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")


class Shuffled(IterableDataset):
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        self.rng.shuffle(order := list(range(len(DATA))))
        return (DATA[index] for index in order)


class ShuffledInPlace:
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        np.random.shuffle(self.order)
        return (DATA[list(self.order[start : start + 4])] for start in (0, 4, 8))


class SeededByEpoch:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        yield from random.Random(self.epoch).sample(BATCHES, 3)
        self.epoch += 1


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + torch.rand(WIDTH), target


def nested_generator():
    sampler = RandomSampler(DATA, generator=torch.Generator().manual_seed(2))
    return DataLoader(DATA, batch_size=None, sampler=BatchSampler(sampler, 4, False))


def hidden_generator():
    rng = random.Random(1)
    return type("Hidden", (), {"__iter__": lambda _: iter(rng.sample(BATCHES, 3))})()


def stateful(dataset, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(dataset, 4, shuffle=True, **options)


EXACT = {
    "a nested torch.Generator": nested_generator,
    "NumPy's Generator": lambda: DataLoader(Shuffled(np.random.default_rng(0)), 4),
    "NumPy's RandomState": lambda: DataLoader(Shuffled(np.random.RandomState(0)), 4),
    "Python's Random": lambda: DataLoader(Shuffled(random.Random(0)), 4),
    "a list shuffled in place": lambda: ShuffledInPlace(list(range(12))),
    "an array shuffled in place": lambda: ShuffledInPlace(np.arange(12)),
    "a count of epochs": SeededByEpoch,
    "StatefulDataLoader": lambda: stateful(Noisy(*DATA.tensors)),
}


def losses_of(make_loader, folder, limits, **options):
    losses = []
    for limit in limits:
        np.random.seed(0)
        trainer = make_trainer(mlp(), output_dir=folder, save_every=folder and 100, **options)
        trainer.fit(make_loader(), on_step=lambda result: losses.append(result.loss), **limit)
    return losses


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("loader", EXACT)
def test_a_loader_goes_on_in_any_epoch(loader, accumulate, tmp_path, caplog):
    stops = [{"steps": 1}, {"steps": 4}, {"epochs": 3}, {"steps": 10}, {"steps": 14}]
    run = partial(losses_of, EXACT[loader], accumulate=accumulate)
    assert run(tmp_path, stops) == run(None, stops[-1:])
    assert not caplog.messages


def test_a_loader_whose_generator_is_out_of_reach_is_refused(tmp_path):
    with pytest.raises(hvtrain.InputError, match="does not give the batches that it gave"):
        losses_of(hidden_generator, tmp_path, [{"steps": 8}, {"steps": 11}])


def test_torchdatas_loader_goes_on_with_workers(tmp_path):
    run = partial(losses_of, lambda: stateful(DATA, num_workers=1))
    assert run(tmp_path, [{"steps": 2}, {"steps": 4}]) == run(None, [{"steps": 4}])


class Crash(Exception):
    pass


def eventful_run(folder, crash_at=None, stop=12, again=False, **options):
    """At step 3 it thaws one layer, freezes one, adds one to an optimizer and stops a dropout."""
    hvtrain.init(options.pop("stages", 1))
    model = nn.Sequential(*mlp(), nn.Dropout(0.3))
    model[0].requires_grad_(False)
    pipe = hvtrain.Pipeline(model, microbatches=2)
    late = [parameter for parameter in model[1].parameters() if not parameter.is_meta]
    first, *rest = (p for p in pipe.parameters() if not any(p is other for other in late))
    optimizers = [torch.optim.SGD([first], 0.01, 0.9), torch.optim.AdamW(rest, 0.01)]
    ema, plateau = AveragedModel(model), ReduceLROnPlateau(optimizers[0], patience=1)
    options |= {"state": {"ema": ema, "plateau": plateau}, "loss_scale": 8, "save_every": 2}
    schedulers = [ExponentialLR(optimizer, 0.9) for optimizer in optimizers]
    trainer = hvtrain.Trainer(
        pipe, optimizers, mse_loss, scheduler=schedulers, output_dir=folder, **options
    )
    ema.to(next(pipe.parameters()).dtype)
    add_group = partial(optimizers[1].add_param_group, {"params": late, "lr": 0.05})

    def on_step(result):
        if result.step == crash_at:
            raise Crash
        if result.step == 3:
            model[0].requires_grad_(True)
            model[2].requires_grad_(False)
            model[4].eval()
            add_group()
        ema.update_parameters(model)
        plateau.step(result.step)

    if again and trainer.resume():
        add_group()
    with suppress(Crash):
        trainer.fit(BATCHES, stop, on_step)
    averages = {f"ema.{k}": v for k, v in ema.state_dict().items() if not v.is_meta}
    return pipe.state_dict() | averages


@pytest.mark.parametrize("again", [False, True], ids=["", "the program adds the group too"])
@pytest.mark.parametrize("opt_level", ["O0", "O2"])
def test_what_a_run_has_changed_stays_changed(opt_level, again, tmp_path, caplog):
    run = partial(eventful_run, opt_level=opt_level)
    run(tmp_path / "broken", crash_at=7)
    run(tmp_path / "broken", crash_at=9)
    assert_identical(run(tmp_path / "broken", again=again), run(tmp_path / "unbroken"))
    assert [message for message in caplog.messages if "float16" not in message] == []


@on_both_layouts
@pytest.mark.parametrize("opt_level", ["O0", "O2"])
def test_checkpoints_move_between_sharded_and_whole_optimizers(job, opt_level, tmp_path):
    run = partial(eventful_run, opt_level=opt_level, stages=job.stages)
    unbroken = run(tmp_path / "unbroken", stop=8, shard_optimizer=True)
    run(tmp_path / "broken", crash_at=5, shard_optimizer=True)
    run(tmp_path / "broken", stop=6)
    assert_identical(run(tmp_path / "broken", stop=8, shard_optimizer=True), unbroken)


def averaged_run(folder, steps, stages, **options):
    """Its frozen layer is linked from each checkpoint to the next."""
    hvtrain.init(stages)
    (model := mlp())[1].requires_grad_(False)
    pipe = hvtrain.Pipeline(model, microbatches=2)
    ema, optimizer = AveragedModel(model), torch.optim.AdamW(pipe.parameters(), 0.01)
    options |= {"output_dir": folder, "save_every": folder and 1, "loss_scale": 8}
    trainer = hvtrain.Trainer(pipe, optimizer, mse_loss, state={"ema": ema}, **options)
    ema.to(next(pipe.parameters()).dtype)
    trainer.fit(BATCHES[:1], steps, lambda _: ema.update_parameters(model))
    return pipe.state_dict() | {f"ema.{k}": v for k, v in ema.state_dict().items() if not v.is_meta}


@on_both_layouts
@pytest.mark.parametrize("opt_level", ["O0", "O2"])
def test_checkpoints_move_between_layouts(job, opt_level, tmp_path):
    """Every replica has the same batches, so all layouts train alike."""
    other = 3 - job.stages
    options = {"opt_level": opt_level, "shard_optimizer": True}
    averaged_run(tmp_path, 3, job.stages, **options)
    moved = averaged_run(tmp_path, 6, other, **options)
    unbroken = averaged_run(None, 6, other, opt_level=opt_level)
    assert_close(moved, unbroken, tolerance=1e-5 if opt_level == "O0" else 2e-3)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.ones(2))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.detach().mean()[None]])
        return x * self.seen.mean()


def reshaped_buffers(folder):
    def run(folder, steps):
        (model := mlp(2)).qconfig = quantization.get_default_qat_qconfig("x86")
        with warnings.catch_warnings(action="ignore"):
            model = nn.Sequential(*quantization.prepare_qat(model), Remembers())
        trainer = make_trainer(model, output_dir=folder, save_every=folder and 2)
        trainer.fit(BATCHES, steps)
        return trainer.pipe.state_dict()

    run(folder, 2)
    assert_identical(resumed := run(folder, 5), run(None, 5))
    assert len(resumed["2.seen"]) > 5


def test_buffers_that_change_shape_resume(tmp_path):
    reshaped_buffers(tmp_path)


@on_pool(Ranks("torchrun", 4, stages=2))
def test_buffers_that_change_shape_resume_on_ranks(job, tmp_path):
    reshaped_buffers(tmp_path)


def test_a_program_that_now_freezes_otherwise_has_its_way_and_is_told(tmp_path, caplog):
    make_trainer(mlp(), output_dir=tmp_path, save_every=2).fit(BATCHES, 2)
    (model := mlp())[0].requires_grad_(False)
    make_trainer(model, output_dir=tmp_path).fit(BATCHES, 3)
    assert not model[0][0].weight.requires_grad
    assert "requires_grad is not as in" in caplog.text and "0.0.weight" in caplog.text


def test_changed_settings_are_refused_and_the_remedy_works(tmp_path, caplog):
    def trainer_with(gamma=0.5, **settings):
        pipe = hvtrain.Pipeline(mlp())
        scheduler = ExponentialLR(torch.optim.AdamW(pipe.parameters(), **settings), gamma)
        options = {"scheduler": scheduler, "output_dir": tmp_path, "save_every": 2}
        return hvtrain.Trainer(pipe, scheduler.optimizer, mse_loss, **options)

    for steps in (2, 4):
        trainer_with(eps=1e-12).fit(BATCHES, steps)
    assert not caplog.messages  # that the scheduler has moved the rate is no news
    trainer = trainer_with(0.9, eps=1e-6)
    changes = "eps is 1e-12, not 1e-06; the scheduler's gamma is 0.5, not 0.9"
    with pytest.raises(hvtrain.InputError, match=changes):
        trainer.fit(BATCHES, 6)
    assert trainer.steps_done == 4
    trainer.resume()
    trainer.optimizer.param_groups[0]["eps"], trainer.scheduler.gamma = 1e-6, 0.9
    trainer.fit(BATCHES, 6)
    caplog.clear()
    (trainer := trainer_with(0.9, eps=1e-6)).resume()
    assert (trainer.optimizer.param_groups[0]["eps"], caplog.messages) == (1e-6, [])
    trainer.fit(BATCHES, 7)


def test_a_restart_follows_the_new_branch_and_the_old_one_is_kept(tmp_path, caplog):
    make = lambda: make_trainer(mlp(), output_dir=tmp_path, save_every=2)  # noqa: E731
    make().fit(BATCHES, 8)
    (branch := make()).load(tmp_path / "checkpoints/step-00000004")
    branch.fit(BATCHES[:1], 5)
    (restarted := make()).resume()
    assert_identical(restarted.pipe.state_dict(), branch.pipe.state_dict())
    aside = lambda: sorted(p.name[12] for p in tmp_path.glob("checkpoints/*.superseded-*"))  # noqa: E731
    assert aside() == ["6", "8"] and "step-00000008, so they are now named" in caplog.text
    stranger = make()
    for batch in BATCHES[:2]:
        stranger.step(*batch)
    assert aside() == ["4", "5", "6", "8"]

"""With any other loader, each example still counts once, or the loader is refused."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    default_collate,
)

import hvtrain
from hvtrain import InputError
from tests.faults import assert_fault, fault_of
from tests.pool import Ranks, on_pool
from tests.toys import assert_identical, make_trainer

DATA = [(torch.tensor([number / 48]), torch.tensor([float(number)])) for number in range(48)]
EACH_ONCE = list(range(48))


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")


def trainer_of(folder=None, loss_fn=nn.functional.mse_loss):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(4)))
    pipeline = {"devices": ["cpu"], "prove": False}
    return make_trainer(model, loss_fn, pipeline, output_dir=folder, trace="off")


def trained_on(folder, make_loader, stages=1, is_resumed_by_hand=False, **limits):
    """The examples that one launch has trained on, over all ranks."""

    def loss_fn(output, target):
        seen.extend(target.flatten().int().tolist())
        return output.square().mean()

    seen = []
    job = hvtrain.init(stages)
    trainer = trainer_of(folder, loss_fn)
    if is_resumed_by_hand:
        trainer.resume()
    trainer.fit(make_loader(job), **limits)
    return [number for own in job.gather(seen) for number in own]


def stateful(*arguments, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(*arguments, **options)


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(48).tolist())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Noisy(Dataset):
    """`noise` draws what is added to the inputs, and what is added to the target."""

    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return [value + noise / 2 for value, noise in zip(DATA[index], self.noise(), strict=True)]


def unseeded_noise():
    return np.random.default_rng().random(2).tolist()


def global_noise():
    return random.random(), random.random()


def noisy_collate(examples):
    return [part + np.random.default_rng().random() / 2 for part in default_collate(examples)]


def shuffled_stream():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"n": EACH_ONCE}).to_iterable_dataset(2)
    return stream.shuffle(seed=0, buffer_size=9)


EXACT = {
    "noise in collate_fn": lambda _: DataLoader(DATA, 4, True, collate_fn=noisy_collate),
    "torchdata, a shuffle buffer": lambda _: stateful(
        shuffled_stream(), 4, collate_fn=lambda rows: default_collate([DATA[r["n"]] for r in rows])
    ),
    "smaller batches": lambda launch: DataLoader(DATA, [8, 4, 2][launch], shuffle=True),
    "larger batches": lambda launch: DataLoader(DATA, [4, 8, 4][launch], shuffle=True),
    "torchdata, other batches": lambda launch: stateful(DATA, [8, 3, 5][launch], shuffle=True),
    "torchdata, a stream": lambda _: stateful(Stream(), 4),
    "unseeded noise": lambda _: DataLoader(Noisy(unseeded_noise), 4, shuffle=True),
    "unseeded noise, an order of its own": lambda _: DataLoader(
        Noisy(lambda: [unseeded_noise()[0], 0]), 4, sampler=range(47, -1, -1)
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_two_resumes_in_an_epoch_leave_each_example_once(name, tmp_path):
    seen = []
    for launch, limits in enumerate([{"steps": 2}, {"steps": 4}, {"epochs": 1}]):
        seen += trained_on(tmp_path, lambda _, n=launch: EXACT[name](n), **limits)
    assert sorted(seen) == EACH_ONCE


def test_noise_in_persistent_workers_is_not_taken_for_another_order(tmp_path):
    def make(_):
        return DataLoader(Noisy(global_noise), 16, True, num_workers=1, persistent_workers=True)

    seen = trained_on(tmp_path, make, steps=4) + trained_on(tmp_path, make, epochs=2)
    assert sorted(seen) == sorted(EACH_ONCE * 2)


def test_an_evaluation_does_not_change_what_a_generator_draws(tmp_path):
    def weights(folder, steps):
        trainer = trainer_of(folder)
        batches = (torch.randn(2, 4, 1).unbind() for _ in range(99))
        trainer.fit(batches, steps, lambda _: trainer.evaluate(DataLoader(DATA, 48)))
        return trainer.pipe.state_dict()

    weights(tmp_path, 2)
    assert_identical(weights(tmp_path, 4), weights(None, 4))


def batches_of(data):
    return list(DataLoader(data, 8))


MISFITS = {
    "an unseeded order": lambda _, job: DataLoader(DATA, 8, sampler=Unseeded()),
    "torchdata, an unseeded order": lambda _, job: stateful(DATA, 8, sampler=Unseeded()),
    "torchdata, other data": lambda later, job: stateful(DATA[:: -1 if later else 1], 8),
    "a place within a batch": lambda later, job: DataLoader(DATA, 5 if later else 8),
    "another subset": lambda later, job: DataLoader(
        DATA, 8, sampler=SubsetRandomSampler(EACH_ONCE[:: -1 if later else 1])
    ),
    "now shuffled": lambda later, job: DataLoader(DATA, 8, shuffle=later),
    "other data": lambda later, job: DataLoader(DATA[:: -1 if later else 1], 8),
    "other inputs": lambda later, job: batches_of([(x + later, y) for x, y in DATA]),
    "other batches of a stream": lambda later, job: DataLoader(Stream(), 4 if later else 8),
    "now job.loader": lambda later, job: job.loader(DATA, 8) if later else batches_of(DATA),
    "no longer job.loader": lambda later, job: batches_of(DATA) if later else job.loader(DATA, 8),
    "job.loader, other data": lambda later, job: job.loader(DATA[:: -1 if later else 1], 8),
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_position_that_does_not_fit_is_refused_and_the_remedy_works(name, tmp_path):
    trained_on(tmp_path, lambda job: MISFITS[name](False, job), steps=3)
    later = lambda job: MISFITS[name](True, job)  # noqa: E731
    go_on = partial(trained_on, tmp_path, later, epochs=1)
    with pytest.raises(InputError, match=r"restart_epoch=True|is of another run"):
        go_on()
    with pytest.raises(InputError, match="restart_epoch=True"):
        go_on(is_resumed_by_hand=True)
    assert sorted(go_on(is_resumed_by_hand=True, restart_epoch=True)) == EACH_ONCE


def sampled(job, kind=DataLoader, batch_size=4):
    return kind(DATA, batch_size, sampler=DistributedSampler(DATA, job.replicas, job.replica))


DIVISIONS = {
    "DistributedSampler": (sampled, True),
    "the same global batch": (lambda job: sampled(job, batch_size=8 // job.replicas), True),
    "batches in turn": (lambda job: list(DataLoader(DATA, 4))[job.replica :: job.replicas], True),
    "examples in turn": (lambda job: DataLoader(DATA[job.replica :: job.replicas], 4, True), False),
    "torchdata": (lambda job: sampled(job, stateful), False),
}


@on_pool(Ranks("mpi", 2))
@pytest.mark.parametrize("name", DIVISIONS)
@pytest.mark.parametrize("stages", [1, 2])
def test_other_replicas_go_on_exactly_or_are_refused(job, name, stages, tmp_path):
    make, is_exact = DIVISIONS[name]
    seen = trained_on(tmp_path, make, stages, steps=2)
    if is_exact:
        assert sorted(seen + trained_on(tmp_path, make, 3 - stages, epochs=1)) == EACH_ONCE
        return
    with pytest.raises(InputError, match=f"divided among {2 // stages} replica"):
        trained_on(tmp_path, make, 3 - stages, epochs=1)
    seen += trained_on(tmp_path, make, stages, steps=6 * stages)  # the epoch's last batch
    seen += trained_on(tmp_path, make, 3 - stages, epochs=2)
    assert sorted(seen) == sorted(EACH_ONCE * 2)


def count(_, target):
    return {"examples": len(target)}


@on_pool(Ranks("mpi", 2))
@pytest.mark.parametrize("kind", [DataLoader, stateful])
def test_a_distributed_sampler_adds_no_example(job, kind, tmp_path):
    def make(job):
        return kind(DATA[:41], 4, sampler=DistributedSampler(DATA[:41], 2, job.replica))

    seen = trained_on(tmp_path, make, steps=2) + trained_on(tmp_path, make, epochs=1)
    assert sorted(seen) == list(range(41))
    loader = make(job)
    assert trainer_of().evaluate(loader, count) == {"examples": 41}
    assert len(list(loader.sampler)) == 21  # for the program's own use, it is as it was


@on_pool(Ranks("mpi", 2))
@pytest.mark.parametrize("shuffle", [False, True])
def test_data_that_every_replica_would_read_is_refused(job, shuffle):
    trainer = trainer_of()
    torch.manual_seed(job.rank)
    loader = DataLoader(DATA, 4, shuffle)
    with pytest.raises(InputError, match=r"Write job\.loader\(dataset, 8"):
        trainer.fit(loader, epochs=1)
    for whole in (loader, batches_of(DATA), DataLoader(DATA, sampler=SubsetRandomSampler([3, 1]))):
        with pytest.raises(InputError, match="would count 2 times"):
            trainer.evaluate(whole, count)
        with pytest.raises(InputError, match="would count 2 times"):
            trainer.predict(whole, count)
    halves = DataLoader(DATA[job.replica :: 2], 4, shuffle)
    assert trainer.evaluate(halves, count) == {"examples": 48}
    assert trainer.evaluate(loader) == pytest.approx(trainer.evaluate(halves))  # a mean is right


@on_pool(Ranks("mpi", 2, stages=2))
@pytest.mark.parametrize("as_target", [torch.as_tensor, np.asarray])
def test_stages_that_evaluate_other_batches_are_stopped(job, as_target):
    batches = [(inputs, as_target(target)) for inputs, target in batches_of(DATA)]
    if job.rank:
        batches[-2:] = batches[-1], batches[-2]
    trainer = trainer_of()
    for run in (trainer.evaluate, trainer.predict):
        assert_fault(fault_of(run, batches, count), "collective-mismatch", ranks=[0, 1])

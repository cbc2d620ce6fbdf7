"""`job.loader` gives each example once an epoch, however the job is laid out or interrupted."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)

import hvtrain
from hvtrain import InputError
from hvtrain.comm.grid import Place
from hvtrain.data import order
from hvtrain.data.loader import Loader
from tests.pool import Ranks, on_pool
from tests.toys import WIDTH, Oracle, assert_identical, make_trainer, mlp


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")


def example(number):
    """Its inputs draw on all three global generators, and its target says which it is."""
    noise = torch.rand(WIDTH) * random.random() + np.random.rand()
    return noise, torch.full([WIDTH], number / 64)


def numbers_in(target):
    return (target[:, 0] * 64).int().tolist()


class Indexed(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return example(index)


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return map(example, range(self.length))


def loaders_of(replicas, dataset, batch_size, shuffle, **options):
    """Each replica's, in one process. A loader speaks to other ranks only when it is made."""
    mesh = hvtrain.init().mesh
    meshes = (
        SimpleNamespace(
            world=mesh.world, progress=mesh.progress, here=Place(n, 0), replicas=replicas
        )
        for n in range(replicas)
    )
    return [Loader(own, dataset, batch_size, shuffle, options) for own in meshes]


def joined(loaders):
    for shares in zip(*loaders, strict=True):
        sizes = [len(target) for _, target in shares]
        assert max(sizes) - min(sizes) <= 1
        yield [torch.cat(parts) for parts in zip(*shares, strict=True)]


@pytest.mark.parametrize("seed", range(12))
def test_stops_and_changes_of_layout_change_no_example(seed, monkeypatch):
    monkeypatch.setattr(order, "SHUFFLE_BUFFER", 8)
    draw = random.Random(seed)
    length = draw.randint(1, 60)
    dataset = draw.choice([Indexed, Stream])(length)
    shuffle = draw.random() < 0.7
    torch.manual_seed(seed)
    [whole] = loaders_of(1, dataset, length, shuffle)
    state = whole.state_dict()
    expected = [batch for _ in range(2) for batch in whole]

    epochs = [[], []]
    while state["place"][1] < 2:
        torch.manual_seed(draw.getrandbits(60))  # a new process would have another seed
        replicas, workers = draw.choice([(1, 2), (2, 1), (2, 0), (3, 0), (4, 0), (7, 0)])
        loaders = loaders_of(replicas, dataset, draw.randint(1, 12), shuffle, num_workers=workers)
        for loader in loaders:
            loader.load_state_dict(state)
        epochs[loaders[0].epoch] += itertools.islice(joined(loaders), draw.randint(1, 8))
        state = loaders[0].state_dict()

    for batches, (inputs, target) in zip(epochs, expected, strict=True):
        assert sorted(numbers_in(target)) == list(range(length))
        assert torch.equal(torch.cat([batch[1] for batch in batches]), target)
        assert torch.equal(torch.cat([batch[0] for batch in batches]), inputs)


@on_pool(Ranks("torchrun", 4))
@pytest.mark.parametrize(("seed", "kind"), [(0, Indexed), (1, Stream)])
def test_fit_resumes_under_other_layouts_and_trains_like_one_device(job, seed, kind, tmp_path):
    draw, seen = random.Random(seed), []

    def loss_fn(output, target):
        seen.extend(numbers_in(target))
        return nn.functional.mse_loss(output, target)

    steps = 0
    while steps < 14:  # two epochs, whose last batches are too small to reach every replica
        steps = min(14, steps + draw.randint(2, 5))
        job = hvtrain.init(stages=draw.choice([1, 2, 4]))
        pipeline = {"devices": ["cpu"], "prove": False}
        trainer = make_trainer(mlp(), loss_fn, pipeline, output_dir=tmp_path, trace="off")
        trainer.fit(job.loader(kind(37), 6, shuffle=True, num_workers=draw.choice([0, 1])), steps)

    assert sorted(itertools.chain(*job.gather(seen))) == sorted([*range(37)] * 2)
    oracle = Oracle(mlp())
    alone = SimpleNamespace(**vars(job.mesh) | {"here": Place(0, 0), "replicas": 1})
    loader = Loader(alone, kind(37), 6, True, {})
    for batch in itertools.chain(loader, loader):
        oracle.step(batch)
    oracle.assert_same_weights(trainer.pipe)


@on_pool(Ranks("mpi", 2), Ranks("torchrun", 4, stages=2))
def test_evaluation_and_a_loop_of_ones_own_see_each_example_once(job):
    model = mlp()
    oracle = Oracle(model)
    trainer = make_trainer(model)
    torch.manual_seed(job.rank)
    loader = job.loader(Indexed(9), 4, shuffle=True)
    assert trainer.evaluate(loader, lambda _, target: {"n": len(target)}) == {"n": 9}
    predicted = trainer.predict(job.loader(Indexed(9), 4), lambda _, target: target)
    assert numbers_in(torch.cat(predicted)) == list(range(9))

    for inputs, target in loader:
        trainer.step(inputs, target)
        shares = job.gather([inputs.tolist(), target.tolist()])[:: job.stages]
        oracle.step(*(tuple(map(torch.tensor, share)) for share in shares if share[0]))
    oracle.assert_same_weights(trainer.pipe)


@on_pool(Ranks("mpi", 2))
def test_ranks_with_other_data_are_refused(job):
    examples = list(range(10))
    with pytest.raises(InputError, match="Pass the whole data set"):
        job.loader(examples[job.rank :: 2], 4)
    with pytest.raises(InputError, match="batch_size is 4 on rank 0 and 5 on rank 1"):
        job.loader(examples, 4 + job.rank)


def test_each_epoch_has_its_own_order_and_the_programs_generators_are_left_alone():
    torch.manual_seed(0)
    loader = hvtrain.init().loader(Indexed(30), 30, shuffle=True)
    before = random.getstate(), torch.get_rng_state()
    [(_, first)], [(_, second)] = loader, loader
    assert numbers_in(first) != numbers_in(second)
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])
    loader.set_epoch(0)
    assert torch.equal(next(iter(loader))[1], first)
    assert (list(loader), loader.epoch) == ([], 1)  # a pass that was broken off is continued


def test_an_evaluation_or_a_new_loader_does_not_move_the_position():
    def weights(is_disturbed):
        trainer = make_trainer(mlp())
        options = {"num_workers": 1, "persistent_workers": True} if is_disturbed else {}
        loader = hvtrain.init().loader(Indexed(12), 4, shuffle=True, **options)
        if is_disturbed:
            trainer.fit(loader, 4, lambda _: trainer.evaluate(loader))
            loader = hvtrain.init().loader(Indexed(12), 4, shuffle=True)
        trainer.fit(loader, 6)
        return trainer.pipe.state_dict()

    assert_identical(weights(True), weights(False))


class Told(Indexed):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize("workers", [0, 1])
def test_the_data_set_knows_the_epoch(workers):
    loader = hvtrain.init().loader(Told(1), 1, num_workers=workers, persistent_workers=workers > 0)
    assert [int(batch) for _ in range(3) for batch in loader] == [0, 1, 2]


def test_an_empty_share_holds_no_example_in_any_form():
    def collate(numbers):
        return {"a": torch.tensor(numbers), "b": np.array(numbers), "c": list(map(str, numbers))}

    [share] = loaders_of(2, [7], 1, False, collate_fn=collate)[1]
    assert [len(value) for value in share.values()] == [0, 0, 0]


def test_loaders_that_take_turns_each_go_on_even_after_a_restart(tmp_path):
    def launch(turns):
        pipeline = {"devices": ["cpu"], "prove": False}
        trainer = make_trainer(mlp(), loss_fn, pipeline, output_dir=tmp_path, trace="off")
        loaders = [hvtrain.init().loader(Subset(Indexed(32), range(n, 32, 2)), 4) for n in (0, 1)]
        for turn in range(turns):
            trainer.fit(loaders[turn % 2], steps=turn + 1)

    def loss_fn(output, target):
        seen.extend(numbers_in(target))
        return output.square().mean()

    seen = []
    for turns in (3, 4, 8):
        launch(turns)
    assert sorted(seen) == list(range(32))


def note_the_worker(_):
    get_worker_info().dataset.length = "prepared"


class Prepared(Indexed):
    def __getitem__(self, index):
        return self.length


def test_a_data_loaders_options_work():
    job = hvtrain.init()
    loader = job.loader(range(7), 3, drop_last=True, collate_fn=sum)
    assert (len(loader), list(loader)) == (2, [3, 12])
    sampler = WeightedRandomSampler([0, 1, 0], 5)
    assert list(job.loader(["a", "b", "c"], 3, sampler=sampler, collate_fn="".join)) == [
        "bbb",
        "bb",
    ]
    loader = job.loader(Prepared(1), 1, num_workers=1, worker_init_fn=note_the_worker)
    assert list(loader) == [["prepared"]]
    orders = [
        next(iter(job.loader(range(20), 20, True, generator=torch.Generator().manual_seed(seed))))
        for seed in (1, 1, 2)
    ]
    assert orders[0].tolist() == orders[1].tolist() != orders[2].tolist()


def test_a_subsets_examples_are_seeded_one_by_one():
    subset = Subset(Indexed(8), [5, 1, 2, 7])
    [[whole, _]], [[shared, _]] = (joined(loaders_of(n, subset, 4, False)) for n in (1, 3))
    assert torch.equal(whole, shared)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_data_sets_of_datasets_resume(is_streamed):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"n": list(range(23))})
    if is_streamed:
        dataset = dataset.to_iterable_dataset(num_shards=3).shuffle(seed=1, buffer_size=5)
    first = loaders_of(2, dataset, 4, shuffle=not is_streamed)
    orders = [[], []]
    for shares in itertools.islice(zip(*first, strict=True), 2):
        orders[0] += torch.cat([share["n"] for share in shares]).tolist()
    [resumed] = loaders_of(1, dataset, 5, shuffle=not is_streamed)
    resumed.load_state_dict(first[0].state_dict())
    for own in orders:
        own += torch.cat([batch["n"] for batch in resumed]).tolist()
        assert sorted(own) == list(range(23))
    assert orders[0] != orders[1]


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(99).tolist())


@pytest.mark.parametrize(
    ("dataset", "options", "remedy"),
    [
        (iter([1]), {}, "starts anew"),
        ("train.csv", {}, "not a str"),
        ({"train": [1]}, {}, "one split"),
        (DataLoader([1]), {}, "not a DataLoader"),
        (Unrepeatable(), {}, "set_epoch"),
        ([1], {"batch_size": 0}, "batch_size=0"),
        ([1], {"sampler": DistributedSampler([1], 1, 0)}, "Drop the DistributedSampler"),
        ([1], {"batch_sampler": [[0]]}, "use a DataLoader"),
        ([1], {"sampler": [0], "shuffle": True}, "unshuffled"),
        ([1], {"workers": 2}, "'workers'"),
    ],
)
def test_what_cannot_be_divided_or_resumed_is_refused(dataset, options, remedy):
    with pytest.raises(InputError, match=remedy):
        hvtrain.init().loader(dataset, **{"batch_size": 2} | options)


class CountsItsEpochs(Stream):
    epochs = 0

    def __iter__(self):
        yield from map(example, random.Random(self.epochs).sample(range(40), 40))
        self.epochs += 1


def test_a_stream_that_comes_in_another_order_after_a_restart_is_refused(tmp_path):
    def fit(steps):
        trainer = make_trainer(mlp(), output_dir=tmp_path)
        trainer.fit(hvtrain.init().loader(CountsItsEpochs(40), 20), steps)

    fit(3)
    with pytest.raises(InputError, match="not come in the order that they had"):
        fit(4)

import json
import re
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

from hvtrain import InputError
from hvtrain.tree import flatten
from hvtrain.uniter.commands.preflight import describe_update, open_data
from hvtrain.uniter.data.prefetch import Assembler, Order
from hvtrain.uniter.data.sampler import BUCKET_SIZE, Cut, TokenBuckets
from tests.uniter.small_data import VARIANTS, task_of


def loader_of(data, variant, **flags):
    return open_data(task_of(data, variant, **flags)).loader


def contents(loader, updates):
    return [[t.tolist() for t in flatten(update.pairs)[0]] for update in islice(loader, updates)]


def test_the_longest_example_of_a_bucket_sizes_its_batches():
    lengths = np.random.default_rng(0).integers(5, 21, BUCKET_SIZE + 100)
    batches = TokenBuckets(500, "budget")(lengths, np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert Counter(map(len, batches)) == {24: BUCKET_SIZE // 24 + 4, 8: 1, 4: 1}
    assert all((np.diff(lengths[batch]) <= 0).all() for batch in batches)
    training = TokenBuckets(500, "budget", drop_last=True)(lengths, np.random.default_rng(0))
    assert Counter(map(len, training)) == {24: BUCKET_SIZE // 24 + 4}


@pytest.mark.parametrize("variant", ["pretrain", "itm", "re-rank"])
def test_a_resumed_loader_continues_exactly_with_or_without_workers(variant, data):
    unbroken = contents(loader_of(data, variant), 20)
    first = loader_of(data, variant, n_workers=2)
    assert contents(first, 9) == unbroken[:9]
    resumed = loader_of(data, variant, n_workers=1)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert contents(resumed, 11) == unbroken[9:]
    assert contents(loader_of(data, variant, seed=1), 1) != unbroken[:1]


def test_replicas_draw_the_same_pretraining_task_in_proportion_to_its_share(data):
    datasets = json.loads((data / "pretrain.json").read_text())["train_datasets"]
    datasets[0]["mix_ratio"] = [3, 1, 0, 0, 0]
    loaders = [
        loader_of(data, "pretrain", replica=n, replicas=2, train_datasets=datasets) for n in (0, 1)
    ]
    drawn = [[update.loss_id for update in islice(loader, 12)] for loader in loaders]
    assert drawn[0] == drawn[1] == [loaders[0].source_of(n) for n in range(12)]
    shares = Counter(map(loaders[0].source_of, range(4000)))
    assert shares == pytest.approx({0: 3000, 1: 1000}, abs=100)


@pytest.mark.parametrize("variant", VARIANTS)
def test_joining_or_cutting_an_updates_batches_keeps_its_loss_and_gradients(variant, data):
    task = task_of(data, variant)
    model = task.build_model().eval()

    def score(microbatches):
        return torch.cat([model(**microbatch.inputs) for microbatch in microbatches])

    def results(microbatches, **flags):
        loader = loader_of(data, variant, **flags)
        loader.select = partial(task.select, score=score) if task.selects else None
        for update in islice(loader, 12 if variant == "pretrain" else 2):
            assert len(update) == microbatches
            loss = loader.sources[update.loss_id].objective.loss
            parts = torch.stack([loss(model(**inputs), target) for inputs, target in update.pairs])
            total = parts @ torch.tensor(update.weights)
            yield total, torch.autograd.grad(total, [*model.parameters()], materialize_grads=True)

    apart = list(results(4 if task.selects else 2, join_batches=False))
    for joined in (results(1), results(3, pipeline_microbatches=3)):
        torch.testing.assert_close(list(joined), apart, rtol=1e-4, atol=5e-5)


def test_a_cut_loses_no_example_leaves_no_piece_empty_and_is_about_even():
    rng = np.random.default_rng(0)
    for _ in range(300):
        sizes = rng.integers(1, rng.choice([5, 500]), rng.integers(1, 40))
        cut = Cut(int(rng.integers(1, 10)), shrink=int(rng.choice([1, 2, 8])))
        pieces = [sizes[piece] for piece in cut.slices(sizes, batches=5)]
        assert np.array_equal(np.concatenate(pieces), sizes)
        assert len(pieces) == min(cut.pieces * cut.shrink, len(sizes))
        assert all(
            0 < piece.sum() <= sizes.sum() / len(pieces) + 2 * max(sizes) for piece in pieces
        )


def test_little_memory_parts_an_update_but_no_finer_than_its_batches(data):
    def microbatches(memory):
        task = task_of(data, "vqa", gradient_accumulation_steps=4)
        return len(next(iter(open_data(task, memory).loader)))

    assert [microbatches(memory) for memory in (1e9, 1e6, 1)] == [1, 3, 4]


def test_the_effective_batch_can_be_kept_when_stages_replace_replicas(data):
    offered = describe_update(task_of(data, "vqa", pipeline_stages=2), replicas=2)
    assert "effective batch: 704 " in offered[0]
    assert "1,408; add --keep_effective_batch" in offered[1]
    kept = task_of(data, "vqa", pipeline_stages=2, keep_effective_batch=True)
    assert "effective batch: 1,408 " in describe_update(kept, replicas=2)[0]
    loader = open_data(kept).loader
    assert loader.shape.batches == 4
    update = next(iter(loader))
    weights = [
        w * t["weights"].sum() for w, (_, t) in zip(update.weights, update.pairs, strict=True)
    ]
    assert sum(weights) == pytest.approx(2)  # two accumulation steps, as before


def test_bad_input_found_by_a_worker_arrives_as_a_plain_message(data):
    task = task_of(data, "vqa", n_workers=1)
    [source], sizes = task.training_sources(), task.sizes.model_copy(update={"vocab_size": 5})
    assembler = Assembler([source], sizes, workers=1)
    with closing(assembler), pytest.raises(InputError) as raised:
        next(assembler.stream([Order(0, source.epoch([0])[:1])], ahead=1))
    assert re.fullmatch(r".*Set vocab_size.*", str(raised.value))

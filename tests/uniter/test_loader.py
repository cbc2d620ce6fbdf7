import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from hvtrain import InputError
from hvtrain.tree import flatten
from hvtrain.uniter.commands.preflight import describe_update, open_data
from hvtrain.uniter.data.sampler import BUCKET_SIZE, TokenBuckets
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


@pytest.mark.parametrize("variant", [v for v in VARIANTS if v != "itm-hard"])
def test_cutting_an_update_into_more_microbatches_keeps_its_loss(variant, data):
    model = task_of(data, variant).build_model().eval()

    def losses(microbatches):
        loader = loader_of(data, variant, pipeline_microbatches=microbatches)
        for update in islice(loader, 12 if variant == "pretrain" else 2):
            assert len(update) == microbatches
            loss = loader.assembler.sources[update.loss_id].objective.loss
            parts = torch.stack([loss(model(**inputs), target) for inputs, target in update.pairs])
            yield parts.detach() @ torch.tensor(update.weights)

    torch.testing.assert_close(list(losses(6)), list(losses(2)))


def test_the_effective_batch_can_be_kept_when_stages_replace_replicas(data):
    offered = describe_update(task_of(data, "vqa", pipeline_stages=2), replicas=2)
    assert "effective batch: 704 " in offered[0]
    assert "1,408; add --keep_effective_batch" in offered[1]
    kept = task_of(data, "vqa", pipeline_stages=2, keep_effective_batch=True)
    assert "effective batch: 1,408 " in describe_update(kept, replicas=2)[0]
    loader = open_data(kept).loader
    assert loader.batches == 4
    assert sum(next(iter(loader)).weights) == pytest.approx(2)  # two accumulation steps, as before


def test_bad_input_found_by_a_worker_arrives_as_a_plain_message(data):
    task = task_of(data, "vqa", n_workers=1)
    loader = open_data(task).loader
    loader.assembler.sizes = task.sizes.model_copy(update={"vocab_size": 5})
    with pytest.raises(InputError, match=r"^[^\n]*Set vocab_size[^\n]*$"):
        next(iter(loader))

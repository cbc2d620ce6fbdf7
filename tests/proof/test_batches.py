"""Whatever a batch holds, training, evaluation and inference give the whole batch's result."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import hvtrain
from hvtrain.job import current_job
from tests.pool import Ranks, on_pool
from tests.proof.models import (
    TwoLayers,
    assert_trains_as_plain,
    random,
    split,
    trainer_of,
    warnings_said,
)
from tests.toys import assert_close, assert_identical, mlp

ONE_PIECE = "runs as one micro-batch"


def attend(model, x, bank):
    return model.last((model.first(x) @ bank.T).softmax(1) @ bank)


def two_shared(model, x, bank, scales):
    return attend(model, x, bank) * scales


def pool(model, x, lengths):
    rows = model.first(x)
    return model.last(torch.stack([row[:n].mean(0) for row, n in zip(rows, lengths, strict=False)]))


def ragged(model, x, points, counts):
    sums = [part.sum(0) for part in model.first(points).split(counts.tolist())]
    return model.last(x + torch.stack(sums))


def listed(model, x, others):
    return model.last(x + torch.stack([model.first(other).sum(0) for other in others]))


def time_first(model, x):
    return model.last(model.first(x).cumsum(0))


def centred(model, x):
    hidden = model.first(x)
    return model.last(hidden - hidden.mean(0))


X, SEQUENCES, LENGTHS = random(8, 8), random(8, 8, 8), [8, 7, 6, 5, 4, 3, 2, 1]
CAN_BE_CUT = {
    "a shared bank": (attend, {"x": X, "bank": random(8, 8, seed=1)}),
    "two shared": (two_shared, {"x": X, "bank": random(8, 8, seed=1), "scales": random(8)}),
    "a list": (pool, {"x": SEQUENCES, "lengths": LENGTHS}),
    "an array": (pool, {"x": SEQUENCES, "lengths": np.array(LENGTHS)}),
    "counts": (ragged, {"x": X, "points": random(36, 8), "counts": torch.tensor(LENGTHS)}),
    "a list of tensors": (listed, {"x": X, "others": [random(n, 8) for n in LENGTHS]}),
}
CANNOT_BE_CUT = {"time first": (time_first, {"x": SEQUENCES}), "a mean": (centred, {"x": X})}


def assert_right_everywhere(forward, inputs):
    expected = TwoLayers(forward)(**inputs).detach()
    with warnings_said() as said:
        output = split(TwoLayers(forward))(inputs)
    if output is not None:
        assert_close(output, expected)
    batches = [(inputs, random(*expected.shape, seed=seed)) for seed in (3, 4, 5)]
    return said + assert_trains_as_plain(TwoLayers(forward), mse_loss, batches)


@pytest.mark.parametrize("name", CAN_BE_CUT)
def test_each_entry_goes_with_its_examples_or_to_all(name):
    assert assert_right_everywhere(*CAN_BE_CUT[name]) == []


@pytest.mark.parametrize("name", CANNOT_BE_CUT)
def test_examples_that_interact_run_as_one_microbatch(name):
    said = assert_right_everywhere(*CANNOT_BE_CUT[name])
    assert [ONE_PIECE in message for message in said] == [True, True]


@on_pool(Ranks("mpi", 2, stages=2), Ranks("torchrun", 2, stages=2))
def test_ranks_come_to_the_same_cut(job):
    assert_right_everywhere(*CAN_BE_CUT["two shared"])
    assert_right_everywhere(*CANNOT_BE_CUT["time first"])


@on_pool(Ranks("mpi", 2, stages=2), Ranks("mpi", 2))
def test_a_chosen_cut_that_is_wrong_is_refused_on_every_rank(job):
    model = TwoLayers(time_first)
    trainer = trainer_of(model, mse_loss, {"microbatches": 2})
    message = r"dimension 0 were inputs.*differs is 'last'.*microbatches=1"
    with pytest.raises(hvtrain.InputError, match=message):
        trainer.step(SEQUENCES, SEQUENCES)
    with pytest.raises(hvtrain.InputError, match=message):
        trainer.evaluate([(SEQUENCES, SEQUENCES)] * 2)
    assert_identical(trainer.pipe.state_dict(), TwoLayers(time_first).state_dict())
    trainer.pipe.microbatches = 1
    loss = mse_loss(TwoLayers(time_first)(SEQUENCES), SEQUENCES).item()
    assert_close(trainer.step(SEQUENCES, SEQUENCES).loss, loss)


@on_pool(Ranks("mpi", 2))
def test_one_replicas_new_kind_of_batch_is_proved_with_all(job):
    def forward(model, x, centre=False):
        return centred(model, x) if centre else model.last(model.first(x))

    trainer, plain = trainer_of(TwoLayers(forward), mse_loss), TwoLayers(forward)
    for _ in range(2):
        trainer.step({"x": X}, X)
    plain.load_state_dict(trainer.pipe.state_dict())
    result = trainer.step({"x": X, "centre": job.rank == 1}, X)
    assert_close(result.loss, sum(mse_loss(plain(X, own), X).item() for own in (False, True)) / 2)


def test_a_bank_is_never_cut_for_being_as_long_as_a_later_batch():
    batches = [({"x": random(n, 8), "bank": random(6, 8)}, random(n, 8)) for n in (8, 8, 6, 8, 6)]
    assert assert_trains_as_plain(TwoLayers(attend), mse_loss, batches) == []


def normed():
    return nn.Sequential(*mlp(1), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))


def test_batch_norm_sees_the_batch_unless_microbatches_are_chosen():
    [said] = assert_trains_as_plain(normed(), mse_loss, [random(2, 8, 8, seed=n) for n in range(3)])
    assert "differs is '1'" in said
    model = normed()
    with warnings_said() as said:
        trainer_of(model, mse_loss, {"microbatches": 2}).step(X, X)
    assert (said, model[1].num_batches_tracked) == ([], 2)


def test_a_large_batch_is_judged_by_a_sample(monkeypatch):
    monkeypatch.setattr("hvtrain.pipeline.proof.verdicts._SMALL_BYTES", 0)
    for forward, inputs in (*CAN_BE_CUT.values(), *CANNOT_BE_CUT.values()):
        assert_right_everywhere(forward, inputs)

    def neighbours(model, x):
        return model.last(model.first(x).view(-1, 2, 8).flip(1).flatten(0, 1))

    assert assert_right_everywhere(neighbours, {"x": X}) == []


def test_an_object_that_the_model_changes_is_not_shared_by_microbatches():
    def forward(model, x, cache):
        cache.rows.append(model.first(x))
        return model.last(sum(cache.rows))

    plain, pipe = TwoLayers(forward), split(TwoLayers(forward))
    theirs, ours = SimpleNamespace(rows=[]), SimpleNamespace(rows=[])
    for seed in range(3):
        x = random(8, 8, seed=seed)
        assert_close(pipe({"x": x, "cache": ours}), plain(x, theirs).detach())
    assert len(ours.rows) == 3


def vision_language_model(name):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 32, "num_hidden_layers": 2, "num_key_value_heads": 2}
    text |= {"bos_token_id": 1, "eos_token_id": 2}
    if name == "images":
        vision = hf.CLIPVisionConfig(image_size=4, patch_size=2, num_hidden_layers=2, **sizes)
        config = hf.LlavaConfig(
            vision_config=vision, text_config=hf.LlamaConfig(**text), image_token_id=30
        )
        return hf.LlavaForConditionalGeneration(config)
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = hf.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": 16, "patch_size": 2, "window_size": 8},
        image_token_id=30,
        vision_start_token_id=31,
    )
    return hf.Qwen2_5_VLForConditionalGeneration(config)


@pytest.mark.parametrize("name", ["images", "patches"])
def test_images_go_with_the_text_that_stands_for_them(name):
    """The examples have two images, none, one and one, and the grids differ."""
    sizes = [[4, 4], [], [4], [4]] if name == "images" else [[4, 2], [], [6], [2]]
    tokens = 3 + random(4, 14, 20).argmax(-1)
    for row, own in zip(tokens, sizes, strict=True):
        marks = [token for size in own for token in [31] + [30] * size]
        row[1 : 1 + len(marks)] = torch.tensor(marks, dtype=torch.long)
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(tokens >= 30, -100)}
    if name == "images":
        batch["pixel_values"] = random(4, 3, 4, 4)
    else:
        batch["pixel_values"] = random(56, 24)
        batch["image_grid_thw"] = torch.tensor([[1, 4, 4], [1, 2, 4], [1, 4, 6], [1, 4, 2]])
        batch["mm_token_type_ids"] = (tokens == 30).long()
    assert assert_trains_as_plain(vision_language_model(name), None, [(batch, None)]) == []


def next_token(model, x, labels):
    logits = model.last(model.first(x))
    return {"loss": cross_entropy(logits[:, :-1].mT, labels[:, 1:]), "logits": logits}


def padded_batches():
    labels = random(8, 8, 8, seed=9).argmax(-1)
    padded = labels.masked_fill(torch.arange(8) >= torch.tensor(LENGTHS)[:, None], -100)
    return [{"x": random(8, 8, 8, seed=n), "labels": y} for n, y in enumerate([labels, padded])]


def assert_evaluates_as_plain(**pipeline):
    plain, batches = TwoLayers(next_token), padded_batches()
    trainer = hvtrain.Trainer(split(copy.deepcopy(plain), **pipeline), None)
    job = current_job()
    own = batches[job.replica :: job.replicas]
    with warnings_said() as said:
        mean = trainer.evaluate(own)
        sums = trainer.evaluate(own, lambda out, y: {"loss": out["loss"], "calls": 1, "n": len(y)})
    together = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    assert_close(mean, {"loss": plain(**together)["loss"].item()})
    total = sum(plain(**batch)["loss"].item() for batch in batches)
    assert_close(sums, {"loss": total, "calls": 2.0, "n": 16.0})
    assert said == [], said


@pytest.mark.parametrize("microbatches", [1, 3, None])
def test_evaluation_has_one_call_for_each_batch_and_the_mean_over_all_tokens(microbatches):
    assert_evaluates_as_plain(microbatches=microbatches)


@on_pool(Ranks("mpi", 2, stages=2), Ranks("mpi", 2))
def test_evaluation_on_ranks(job):
    assert_evaluates_as_plain()


def test_evaluation_without_a_function_takes_the_trainers_loss_fn():
    def loss_fn(logits, labels):
        return cross_entropy(logits.mT, labels)

    batches = [(batch["x"], batch["labels"]) for batch in padded_batches()]
    x, labels = map(torch.cat, zip(*batches, strict=True))
    found = trainer_of(mlp(), loss_fn).evaluate(batches)
    assert_close(found, {"loss": loss_fn(mlp()(x), labels).item()})
    model = TwoLayers(next_token)
    found = trainer_of(model, lambda output, _: output["loss"]).evaluate(padded_batches())
    assert_close(found, {"loss": TwoLayers(next_token)(x, labels)["loss"].item()})
    with pytest.raises(hvtrain.InputError, match="returned no loss"):
        trainer_of(mlp()).evaluate(batches)


def test_strings_stay_with_their_examples():
    def loss_fn(output, names):
        return cross_entropy(output, torch.tensor(["abcdefgh".index(name) for name in names]))

    assert assert_trains_as_plain(mlp(), loss_fn, [(X, tuple("hgfedcba"))]) == []

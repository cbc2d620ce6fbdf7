"""Padding is left out wherever that changes nothing, and kept in silence wherever it would."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import hvtrain
from hvtrain.pipeline.padding.groups import by_length, by_total
from tests.pool import Ranks, on_pool
from tests.proof.models import assert_trains_as_plain, trainer_of
from tests.toys import assert_identical

zoo = pytest.importorskip("tests.zoo")
transformers = pytest.importorskip("transformers")

LENGTHS = (14, 3, 5, 2, 9, 4, 3, 6)
WIDTH = max(LENGTHS)
TOKENS = sum(LENGTHS)
ALL = len(LENGTHS) * WIDTH


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")  # the race checker triples these tests' time


def padded(seed, side="right", lengths=LENGTHS):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.tensor(lengths)[torch.randperm(len(lengths), generator=generator)]
    mask = torch.arange(max(lengths)) < lengths[:, None]
    if side == "left":
        mask = mask.flip(1)
    ids = torch.randint(3, zoo.WORDS, mask.shape, generator=generator).masked_fill(~mask, 0)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def answers_only(seed, side):
    batch = padded(seed, side)
    batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
    return batch


def watched(model):
    """A list of the shapes of the tokens that the model is given. A proof leaves no mark on it."""

    def note(_module, inputs):
        if not inputs[0].is_meta:
            shapes.append(tuple(inputs[0].shape))

    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(note)
    return shapes


def shapes_in_last_step(model, batches, loss_fn=None, pipeline=None, **options):
    """Once every step has been compared with plain PyTorch's, and none has warned."""
    shapes = watched(model)

    def steps():
        for batch in batches:
            shapes.clear()
            yield batch, batch["labels"]

    assert assert_trains_as_plain(model, loss_fn, steps(), pipeline, **options) == []
    return shapes[:-1]  # the last is the plain model's


def positions(shapes):
    return sum(rows * length for rows, length in shapes)


def bloom():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    return transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=zoo.WORDS, **sizes))


@pytest.mark.parametrize("build", [zoo.llama, zoo.gpt2, zoo.gemma3])
def test_a_model_that_keeps_documents_apart_computes_only_tokens(build):
    shapes = shapes_in_last_step(build(), map(padded, range(3)))
    assert [rows for rows, _ in shapes] == [1] * 4
    assert positions(shapes) == TOKENS
    assert max(length for _, length in shapes) == WIDTH


@pytest.mark.parametrize("build", [bloom, zoo.bert])
def test_a_model_that_would_mix_them_gets_trimmed_rows(build):
    shapes = shapes_in_last_step(build(), map(padded, range(3)))
    assert sum(rows for rows, _ in shapes) == len(LENGTHS)
    assert TOKENS < positions(shapes) < 0.55 * ALL


def test_an_encoder_and_its_decoder_are_each_trimmed():
    model = zoo.t5()
    answers = (2, 7, 3, 2, 4, 2, 3, 2)
    batches = [padded(n) | {"labels": padded(n, lengths=answers)["labels"]} for n in range(3)]
    seen = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    shapes_in_last_step(model, batches)
    assert positions(seen[-5:-1]) < 0.7 * len(answers) * max(answers)


def test_left_padding_is_left_out_under_relative_positions_and_kept_under_absolute_ones():
    batches = [answers_only(seed, "left") for seed in range(3)]
    assert positions(shapes_in_last_step(zoo.llama(), batches)) == TOKENS
    assert positions(shapes_in_last_step(zoo.gpt2(), batches)) == ALL


def test_labels_on_the_padding_count_even_if_they_come_after_the_proof():
    batches = [padded(seed) for seed in range(3)]
    batches[2]["labels"] = batches[2]["input_ids"]
    assert positions(shapes_in_last_step(zoo.llama(), batches)) == ALL


class Pooling(nn.Module):
    """Its mean is over the padding too."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.inner, self.head = nn.Embedding(40, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def get_input_embeddings(self):
        return self.table

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.inner(self.table(input_ids)).tanh().mean(1))
        return {"loss": functional.cross_entropy(logits, labels)}


def test_a_model_that_reads_its_padding_keeps_it():
    batches = [padded(seed) | {"labels": torch.arange(8) % 3} for seed in range(3)]
    assert positions(shapes_in_last_step(Pooling(), batches)) == ALL


def test_a_model_that_begins_to_read_its_padding_gets_it_back_before_the_update():
    class Changing(Pooling):
        reads_padding = False

        def forward(self, input_ids, attention_mask, labels):
            weights = (attention_mask + self.reads_padding)[..., None]
            hidden = self.inner(self.table(input_ids)).tanh()
            logits = self.head((hidden * weights).sum(1) / weights.sum(1))
            return {"loss": functional.cross_entropy(logits, labels)}

    model, batch = Changing(), padded(0) | {"labels": torch.arange(8) % 3}
    shapes, trainer = watched(model), trainer_of(model)
    for _ in range(3):
        shapes.clear()
        trainer.step(batch)
    assert positions(shapes) < ALL
    model.reads_padding = True
    expected = model(**batch)["loss"].item()
    assert trainer.step(batch).loss == pytest.approx(expected)


@pytest.mark.parametrize("build", [zoo.llama, bloom])
def test_a_loss_function_gets_outputs_in_the_shape_of_its_target(build):
    def loss_fn(output, labels):
        assert output.logits.shape[:2] == (len(labels), WIDTH)
        return functional.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:])

    assert positions(shapes_in_last_step(build(), map(padded, range(3)), loss_fn)) < 0.55 * ALL


def test_a_loss_function_that_reads_the_padding_keeps_it():
    def loss_fn(output, _):
        return output.logits.square().mean()

    assert positions(shapes_in_last_step(zoo.llama(), map(padded, range(3)), loss_fn)) == ALL


def test_outputs_for_the_user_are_those_of_the_padded_batch():
    model, batch = zoo.llama(), padded(0)
    trainer = trainer_of(model)
    trainer.fit([batch], 2)
    torch.testing.assert_close(trainer.pipe(batch).logits, copy.deepcopy(model)(**batch).logits)


def test_one_stage_with_one_micro_batch_packs_too():
    model = zoo.llama()
    shapes = watched(model)
    zoo.assert_follows_a_plain_loop(zoo.llama(), hvtrain.Pipeline(model, ["cpu"]), padded)
    assert shapes == [(len(LENGTHS), WIDTH), (1, TOKENS)]


def test_a_packed_row_is_never_longer_than_the_model_allows():
    model = zoo.llama(max_position_embeddings=16)
    shapes = shapes_in_last_step(model, map(padded, range(3)), pipeline={"microbatches": 2})
    assert max(length for _, length in shapes) == WIDTH


@pytest.mark.parametrize("with_bounds", [False, True])
def test_a_flattened_batch_is_cut_where_documents_begin(with_bounds):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_bounds)
    documents = [{"input_ids": list(range(3, 3 + length))} for length in LENGTHS]
    batch = collate(documents) | {"use_cache": False}
    assert shapes_in_last_step(zoo.llama(), [batch] * 2) == [(1, 14), (1, 8), (1, 11), (1, 13)]
    assert shapes_in_last_step(bloom(), [collate(documents)] * 2) == [(1, TOKENS)]


def test_a_resume_is_exact_with_dropout(tmp_path):
    def run(steps, folder):
        model = zoo.llama(attention_dropout=0.3)
        trainer = trainer_of(model, seed=0, output_dir=tmp_path / folder)
        trainer.fit([padded(seed) for seed in range(4)], steps)
        return trainer.pipe.state_dict()

    run(2, "broken")
    assert_identical(run(4, "broken"), run(4, "unbroken"))


@on_pool(Ranks("torchrun", 4, stages=2))
def test_replicas_and_stages_leave_out_their_own_padding(job):
    pipe = hvtrain.Pipeline(zoo.llama())
    shapes = watched(pipe.model)
    zoo.assert_follows_a_plain_loop(zoo.llama(), pipe, padded, steps=3)
    assert positions(shapes) == (ALL + 2 * TOKENS) * (job.stage == 0)


@on_pool(Ranks("torchrun", 2, stages=2))
def test_ranks_that_mask_a_batch_each_in_their_own_way_keep_its_padding(job):
    def own_batch(seed):
        batch = padded(seed)
        if job.stage == 1:  # whose mask is never used
            batch["attention_mask"] = torch.ones_like(batch["attention_mask"])
        return batch

    plain, trainer = zoo.llama(), trainer_of(zoo.llama())
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for seed in range(3):
        optimizer.zero_grad()
        (loss := plain(**padded(seed)).loss).backward()
        optimizer.step()
        assert trainer.step(own_batch(seed)).loss == pytest.approx(loss.item(), rel=1e-5)


def test_groups_hold_each_example_once_and_are_even():
    draw = random.Random(0)
    for _ in range(200):
        lengths = [draw.randint(1, 30) for _ in range(draw.randint(1, 8))]
        count = draw.randint(1, len(lengths))
        trimmed, packed = by_length(lengths, count), by_total(lengths, count)
        for groups in (trimmed, packed):
            assert sorted(itertools.chain(*groups)) == list(range(len(lengths)))
            assert len(groups) == count
            assert all(groups)
        totals = [sum(lengths[example] for example in group) for group in packed]
        assert max(totals) - min(totals) <= max(lengths)
        order = sorted(lengths, reverse=True)
        best = min(
            max((end - start) * order[start] for start, end in itertools.pairwise([0, *cuts]))
            for inner in itertools.combinations(range(1, len(order)), count - 1)
            for cuts in [(*inner, len(order))]
        )
        assert max(len(group) * max(lengths[n] for n in group) for group in trimmed) == best

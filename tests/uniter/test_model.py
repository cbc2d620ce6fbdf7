"""The optimizer, checkpoints of weights, and what the original's reference cases do not reach."""

import argparse
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hvtrain import InputError
from hvtrain.uniter.commands.preflight import open_data
from hvtrain.uniter.data.batch import row_layout
from hvtrain.uniter.data.prefetch import as_tensors
from hvtrain.uniter.data.source import Draw
from hvtrain.uniter.model.weights import write_weights
from hvtrain.uniter.optim import AdamW, build_optimizer
from hvtrain.uniter.tasks.pretrain_data import mask_words
from hvtrain.uniter.tasks.recall import retrieval_metrics
from tests.uniter.small_data import ARCHITECTURE, IMAGES, VOCABULARY, options_of, task_of

WORDS = "uniter.embeddings.word_embeddings.weight"
TYPES = "uniter.embeddings.token_type_embeddings.weight"


@pytest.fixture(scope="module")
def pretrained(data):
    return dict(task_of(data, "pretrain", seed=7).build_model().state_dict())


@pytest.fixture
def build_from(data, tmp_path):
    def build_from(stored, variant="vqa", for_training=True):
        torch.save(stored, tmp_path / "weights.pt")
        task = task_of(data, variant, checkpoint=str(tmp_path / "weights.pt"))
        return task.build_model(for_training).state_dict()

    return build_from


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_adamw_follows_the_originals_rule_and_treats_absent_gradients_as_zero(device):
    weight = torch.nn.Parameter(torch.randn(50, dtype=torch.float64, device=device))
    optimizer = AdamW([{"params": [weight], "weight_decay": 0.3}], lr=0.1, betas=(0.9, 0.98))
    expected, mean, square = weight.detach().clone(), 0, 0
    optimizer.step()
    assert torch.equal(weight, expected)  # skipped until its first gradient
    for step, scale in enumerate([1e-6, 1e-5, 0, 1, 0], start=1):
        gradient = scale * torch.randn_like(expected)
        weight.grad = gradient if scale else None
        optimizer.step()
        mean, square = 0.9 * mean + 0.1 * gradient, 0.98 * square + 0.02 * gradient**2
        expected -= 0.1 * (1 - 0.98**step) ** 0.5 / (1 - 0.9**step) * mean / (square.sqrt() + 1e-6)
        expected *= 1 - 0.1 * 0.3
        torch.testing.assert_close(weight.detach(), expected)


@pytest.mark.parametrize("optim", ["adam", "adamax"])
def test_pytorchs_optimizers_also_keep_moving_a_head_that_was_used_once(optim, data):
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = build_optimizer([("head", weight)], options_of(data, "vqa", optim=optim), 1)
    weight.grad = torch.ones(1)
    optimizer.step()
    after_one, weight.grad = weight.item(), None
    optimizer.step()
    assert weight.item() < after_one < 0
    assert weight.grad is None


@pytest.mark.parametrize("prefix", ["", "module.", "bert."])
def test_old_spellings_of_a_checkpoint_load(prefix, pretrained, build_from):
    old = {prefix + k.replace("Norm.weight", "Norm.gamma"): v + 1 for k, v in pretrained.items()}
    loaded = build_from({"model_state": old}, "pretrain")
    torch.testing.assert_close(dict(loaded), {name: v + 1 for name, v in pretrained.items()})


def test_bert_initialises_the_text_side(data, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {key: value for key, value in ARCHITECTURE.items() if not key.startswith("img_")}
    bert = transformers.BertForPreTraining(transformers.BertConfig(**sizes)).eval()
    save_file({k: v.clone() for k, v in bert.state_dict().items()}, tmp_path / "model.safetensors")
    model = task_of(data, "pretrain", checkpoint=str(tmp_path)).build_model().eval()
    tokens = torch.tensor([1, 7, 9, 2])
    states = model.uniter.embeddings(tokens, torch.arange(4), torch.zeros_like(tokens))
    layout = {name: torch.as_tensor(a) for name, a in row_layout([4]).items()} | {"picks": None}
    for layer in model.uniter.layers:
        states, _ = layer((states, layout))
    torch.testing.assert_close(model.cls["predictions"](states), bert(tokens[None])[0][0])


def test_tasks_grow_the_tables_of_a_pretrained_checkpoint(pretrained, build_from):
    assert torch.equal(build_from(pretrained, "nlvr2-paired")[TYPES], pretrained[TYPES][[0, 1, 1]])
    for variant in ("vcr", "pretrain-vcr"):
        grown = build_from(pretrained, variant)
        assert torch.equal(grown[TYPES], pretrained[TYPES][[0, 1, 0, 0]])
        assert torch.equal(grown[WORDS][:-81], pretrained[WORDS])
    transform = "cls.predictions.transform.dense.weight"
    assert not torch.equal(grown[transform], pretrained[transform])
    second_stage = {name: value + torch.rand_like(value) for name, value in grown.items()}
    assert torch.equal(build_from(second_stage, "vcr")[TYPES], second_stage[TYPES])


def test_the_heads_copy_of_a_tied_weight_wins(pretrained, build_from):
    heads = pretrained[WORDS] + 1
    loaded = build_from(pretrained | {"cls.predictions.decoder.weight": heads}, "pretrain")
    assert torch.equal(loaded[WORDS], heads)


def test_inference_keeps_a_fine_tuned_ranker_and_makes_one_for_zero_shot(pretrained, build_from):
    zero_shot = dict(build_from(pretrained, "itm", for_training=False))
    assert torch.equal(zero_shot["rank_output.weight"], pretrained["itm_output.weight"][1:])
    tuned = zero_shot | {"rank_output.weight": torch.ones(1, 16)}
    assert build_from(tuned, "itm", for_training=False)["rank_output.weight"].eq(1).all()


def test_unusable_checkpoints_are_refused(pretrained, build_from, data, tmp_path):
    for stored, message in [
        ({"conv1.weight": torch.zeros(1)}, r"only 0 of the \d+ tensors"),
        (pretrained | {WORDS: torch.zeros(9, 16)}, r"word_embeddings.weight is \[9, 16\]"),
        ({"options": argparse.Namespace()}, "holds more than tensors"),
        (torch.zeros(1), "not a state dict"),
    ]:
        with pytest.raises(InputError, match=message):
            build_from(stored)
    with pytest.raises(InputError, match="not trained for the vqa task"):
        build_from(pretrained, for_training=False)
    path = tmp_path / "ours.pt"
    write_weights(path, pretrained)
    assert not zipfile.is_zipfile(path)  # which the original's PyTorch could not read
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"ours\.pt is truncated"):
        task_of(data, "vqa", checkpoint=str(path)).build_model()


def test_words_are_masked_in_berts_proportions():
    rng = np.random.default_rng(0)
    corrupted, labels = map(np.array, mask_words([50] * 100_000, VOCABULARY, rng))
    picked = corrupted[labels == 50]
    assert (corrupted[labels == -1] == 50).all()
    assert len(picked) == pytest.approx(15_000, rel=0.03)
    assert [(picked == 3).mean(), (picked == 50).mean()] == pytest.approx([0.8, 0.1], abs=0.01)
    assert all(mask_words([50], VOCABULARY, rng)[1] == [50] for _ in range(50))


def test_retrieval_never_draws_a_true_pair_as_a_negative(data):
    [part] = task_of(data, "itm", negative_size=IMAGES - 1).training_sources()[0].examples.parts
    rng = np.random.default_rng(0)
    for key in range(len(part.corpus.ids)):
        pairs = part.wrong_images(key, rng) + part.wrong_texts(key, rng)
        assert len(set(pairs)) == 2 * (IMAGES - 1)
        assert all(part.image_of(text) != image for text, image in pairs)


def test_hard_negatives_are_the_candidates_that_score_highest(data):
    task = task_of(data, "itm-hard")
    model, loader, seen = task.build_model().eval(), open_data(task).loader, []

    def score(microbatches):
        seen.extend(model(**microbatch.inputs) for microbatch in microbatches)
        return torch.cat(seen)

    loader.select = partial(task.select, score=score)
    update = next(iter(loader))
    [(inputs, target)], [weight] = update.pairs, update.weights
    # Two kinds of anchor, each over train_batch_size, and each the mean over its two negatives.
    assert (weight * target["weights"]).sum() == pytest.approx(2)
    expected = [torch.cat([scores[:1], scores[1:].topk(2, dim=0).values]) for scores in seen]
    assert len(expected) == 4
    torch.testing.assert_close(model(**inputs), torch.cat(expected))


def test_recall_counts_each_query_once_and_ties_as_chance():
    true_images = np.repeat(np.arange(20), 2)
    scores = np.zeros((40, 20))
    assert retrieval_metrics(scores, true_images)["img_r5"] == pytest.approx(5 / 20)
    scores[np.arange(40), true_images] = 1
    scores[:10, 19] = 2  # ten texts prefer a wrong image, which then prefers those texts
    found = retrieval_metrics(scores, true_images)
    assert [found[k] for k in ("img_r1", "img_r5", "txt_r1", "txt_r10")] == [0.75, 1, 0.95, 0.95]


def test_referring_expressions_rank_against_the_best_wrong_region_and_score_by_overlap(data):
    [source] = task_of(data, "re-rank", hard_ratio=1).training_sources()
    example = source.examples.load(2, np.random.default_rng(0))  # means the first of 4 regions
    _, target = as_tensors(*source.objective.pack([[example]]))
    scores = torch.tensor([1.0, -2.0, 0.9, 0.0])
    expected = 0.2 + scores[2].sigmoid() - scores[0].sigmoid()
    torch.testing.assert_close(source.objective.loss(scores, target), expected)
    assert source.objective.measure(scores, target)["acc"] == 1
    assert source.objective.measure(-scores, target)["acc"] == 0


def test_vcr_scores_the_rationales_of_the_true_answer_in_both_layouts(data):
    task = task_of(data, "vcr")
    model, measured = task.build_model().eval(), []
    for source, rows in ((*task.validation_sources(), 8), (*task.final_sources(), 20)):
        inputs, target = as_tensors(*source.assemble([Draw(np.arange(12), [0])], task.sizes))
        output = model(**inputs)
        assert len(output) == 12 * rows
        measured.append(source.objective.measure(output, target))
    torch.testing.assert_close(*measured)


def test_pretraining_on_vcr_gives_each_separator_its_segments_type(data):
    source = task_of(data, "pretrain-vcr").training_sources()[0]
    example = source.examples.load(0, np.random.default_rng(0))
    tokens, types = np.array(example.rows[0].tokens), np.array(example.rows[0].token_types)
    assert types[tokens == VOCABULARY.SEP].tolist() == [0, 2, 3]
    assert set(types[np.array(example.label) != -1]) == {0, 2, 3}

"""Generation, laps and merged exports on cards."""

import copy

import pytest
import torch

import hvtrain
from tests.gpu.cards import needs_kernels, needs_two_cards, own_card
from tests.pool import Ranks, on_pool

pytestmark = pytest.mark.gpu
zoo = pytest.importorskip("tests.zoo")
generate = pytest.importorskip("tests.pipeline.test_generate")
laps = pytest.importorskip("tests.pipeline.test_laps")
recipes = pytest.importorskip("tests.pipeline.test_recipes")

TWO_BY_TWO = Ranks("mpi", 4, stages=2)


def generates_as_on_the_cpu(name, **options):
    """Without sampling, since a card draws other numbers."""
    plain = getattr(zoo, name)()
    pipe = hvtrain.Pipeline(copy.deepcopy(plain), **options)
    prompts = generate.prompts()
    for way in ({}, {"num_beams": 2}):
        generate.assert_generates(
            pipe, prompts, generate.plainly(plain, prompts, 3, **way), 3, **way
        )
    before = torch.cuda.get_rng_state(pipe.devices[0])
    tokens = pipe.generate(prompts, do_sample=True, max_new_tokens=2, pad_token_id=0)
    assert tokens.is_cpu
    assert torch.equal(before, torch.cuda.get_rng_state(pipe.devices[0]))


@needs_two_cards
@pytest.mark.parametrize("name", ["gemma3", "t5"])
def test_generation_over_one_ranks_cards(name):
    generates_as_on_the_cpu(name, devices=["cuda:0", "cuda:1"])


@on_pool(TWO_BY_TWO)
@pytest.mark.parametrize("name", ["gemma3", "t5"])
def test_generation_across_ranks(job, name):
    generates_as_on_the_cpu(name, **own_card(job))


@on_pool(TWO_BY_TWO)
@pytest.mark.parametrize("name", ["Twice", "Distilling"])
def test_laps(job, name):
    plain = laps.KINDS[name]()
    pipe = hvtrain.Pipeline(copy.deepcopy(plain), **own_card(job))
    laps.assert_trains_as_in_one_process(job, plain, pipe)


@on_pool(TWO_BY_TWO)
@pytest.mark.parametrize("bits", [32, pytest.param(4, marks=needs_kernels)])
def test_adapters_are_trained_and_merged(job, bits, tmp_path):
    base = recipes.saved(job, tmp_path)
    options = recipes.in_4bit() if bits == 4 else {}
    pipe = hvtrain.Pipeline.from_pretrained(
        recipes.Auto, base, model_options=options, prepare=recipes.with_adapters, **own_card(job)
    )
    trainer = recipes.trainer_of(pipe)
    trainer.step(zoo.tokens(job.replica))
    batch = zoo.tokens(5 + job.replica)
    output = pipe(batch)
    loss = job.share(output and output.loss.item())
    pipe.save_pretrained(tmp_path / "merged", merge=True)
    merged = recipes.Auto.from_pretrained(tmp_path / "merged")
    assert merged(**batch).loss.item() == pytest.approx(loss, rel=2e-3)

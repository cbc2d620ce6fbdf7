"""Loading and saving through transformers, and the meta device."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import hvtrain
from tests.launch import launch, on_ranks
from tests.pool import Ranks, on_pool
from tests.prose import prose
from tests.toys import assert_close, assert_identical

zoo = pytest.importorskip("tests.zoo")
transformers = pytest.importorskip("transformers")


def lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    adapted = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}
    config = LoraConfig(r=2, init_lora_weights=False, **adapted)
    return get_peft_model(model, config)


def tied_llama():
    return zoo.llama(tie_word_embeddings=True)


ROUND_TRIPS = {
    "tied": (zoo.gpt2, zoo.tokens, None),
    "merged experts": (zoo.mixtral, zoo.tokens, None),
    "renamed keys": (zoo.vit, zoo.pictures, None),
    "integer buffers": (zoo.bert, zoo.masked_tokens, None),
    "tied thrice": (zoo.t5, zoo.pairs, None),
    "dummy inputs on the meta device": (zoo.bart, zoo.pairs, None),
    "a selected vision layer": (zoo.llava, zoo.illustrated, None),
    "masks made under vmap": (zoo.gemma3_with_vision, zoo.illustrated_and_marked, None),
    "adapters": (tied_llama, zoo.tokens, lora),
}
LAYOUTS = (
    Ranks("torchrun", 2, stages=2),
    Ranks("alone", 1, exhaustive=True),
    Ranks("mpi", 4, stages=2, exhaustive=True),
)


@on_pool(*LAYOUTS)
@pytest.mark.parametrize("case", ROUND_TRIPS)
def test_what_is_loaded_and_saved_is_what_transformers_gives(job, case, tmp_path):
    build, batch_of, prepare = ROUND_TRIPS[case]
    kind, given, saved = type(build()), tmp_path / "given", tmp_path / "saved"
    if job.rank == 0:
        build().save_pretrained(given, max_shard_size=6000)
    job.barrier()
    pipe = hvtrain.Pipeline.from_pretrained(kind, given, prepare=prepare, microbatches=3)
    assert pipe.training
    assert any(parameter.is_meta for parameter in pipe.model.parameters()) == (job.stages > 1)
    plain = kind.from_pretrained(given).train()
    plain = prepare(plain) if prepare else plain
    assert_identical(pipe.state_dict(), plain.state_dict())
    zoo.assert_follows_a_plain_loop(plain, pipe, batch_of)
    pipe.save_pretrained(saved)
    if prepare:
        from peft import PeftModel

        loaded = PeftModel.from_pretrained(kind.from_pretrained(given), saved)
    else:
        loaded, notes = kind.from_pretrained(saved, output_loading_info=True)
        assert not any(notes.values()), notes
    assert_identical(loaded.state_dict(), pipe.state_dict())


@on_pool(*LAYOUTS)
def test_the_master_weights_are_saved(job, tmp_path):
    folder = tmp_path / "masters"
    pipe = hvtrain.Pipeline(zoo.llama())
    optimizer = torch.optim.AdamW(pipe.parameters())
    options = {"opt_level": "O2", "loss_scale": 8, "shard_optimizer": True}
    assert not hvtrain.Trainer(pipe, optimizer, **options).step(zoo.tokens(job.replica)).skipped
    pipe.save_pretrained(folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_identical(loaded.state_dict(), pipe.state_dict())
    assert not loaded.lm_head.weight.equal(loaded.lm_head.weight.half().float())


@pytest.mark.parametrize(("build", "name"), [(zoo.bert, "position_ids"), (zoo.llama, "inv_freq")])
def test_a_buffer_that_no_file_holds_is_named(build, name):
    weights = build().state_dict()
    with torch.device("meta"):
        model = build()
    pipe = hvtrain.Pipeline(model, stages=2)
    pipe.load_state_dict(weights)
    with pytest.raises(hvtrain.InputError, match=f"{name}' was built on the meta device"):
        pipe(zoo.tokens(0))


def test_weights_that_alone_are_on_the_meta_device_load(tmp_path):
    from accelerate import init_empty_weights

    (plain := zoo.llama()).save_pretrained(tmp_path)
    with init_empty_weights():
        model = zoo.llama()
    pipe = hvtrain.Pipeline(model, stages=2)
    pipe.load_state_dict(tmp_path)
    assert_close(pipe(zoo.tokens(0)).logits, plain(**zoo.tokens(0)).logits)


PRETRAINED = {
    "openai-community/gpt2": ("AutoModelForCausalLM", ["resid_pdrop", "embd_pdrop", "attn_pdrop"]),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", ["dropout_rate"]),
}


def real_batch(name, tokenizer, number):
    """Lines of prose, of which T5 gets the first half and must give the second."""
    lines = [line.split() for line in textwrap.wrap(prose(), 90)]
    lines = lines[4 * number : 4 * number + 4]

    def encode(part):
        text = [" ".join(words[part]) for words in lines]
        batch = dict(tokenizer(text, padding=True, return_tensors="pt"))
        return batch | {
            "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        }

    if "t5" not in name:
        return encode(slice(None))
    return encode(slice(5)) | {"labels": encode(slice(5, None))["labels"]}


def load(name):
    kind, rates = PRETRAINED[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return getattr(transformers, kind), dict.fromkeys(rates, 0.0), tokenizer


def fine_tune(name, folder):
    job, (kind, options, tokenizer), losses = hvtrain.init(stages=2), load(name), []
    pipe = hvtrain.Pipeline.from_pretrained(kind, name, model_options=options, microbatches=2)
    trainer = hvtrain.Trainer(
        pipe, torch.optim.AdamW(pipe.parameters(), 1e-4), shard_optimizer=True
    )
    loader = [real_batch(name, tokenizer, 2 * step + job.replica) for step in range(3)]
    trainer.fit(loader, on_step=lambda result: losses.append(result.loss), epochs=2)
    pipe.save_pretrained(folder)
    if job.rank == 0:
        Path(folder, "losses.json").write_text(json.dumps(losses))


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_pretrained_model_on_two_stages_by_two_replicas(name, tmp_path):
    try:
        kind, options, tokenizer = load(name)
        plain = kind.from_pretrained(name, **options).train()
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    unchecked = {"HVTRAIN_CHECK_STREAMS": "0"}
    launch("mpi", 4, *on_ranks(fine_tune, name, tmp_path), env=unchecked, timeout=600)
    optimizer, expected = torch.optim.AdamW(plain.parameters(), 1e-4), []
    for step in [0, 1, 2] * 2:
        optimizer.zero_grad()
        batch = zoo.joined([real_batch(name, tokenizer, 2 * step + n) for n in (0, 1)])
        (loss := plain(**batch).loss).backward()
        optimizer.step()
        expected.append(loss.item())
    found = json.loads((tmp_path / "losses.json").read_text())
    assert_close(found, expected, tolerance=1e-3)
    assert found[3] < found[0]
    prompt = tokenizer("translate English to German: The house is", return_tensors="pt")
    models = (kind.from_pretrained(tmp_path), plain.eval())
    ours, theirs = (model.generate(**prompt, max_new_tokens=8, do_sample=False) for model in models)
    assert ours.equal(theirs)


# ModernBERT loops over a set, and BART's modules do not run in the order of their definition.
HARD_TO_CUT = {
    "answerdotai/ModernBERT-base": ("AutoModelForMaskedLM", {}),
    "facebook/bart-large-cnn": ("AutoModelForSeq2SeqLM", {"dropout": 0.0}),
}
SENTENCES = [
    "Paris is the capital of France, and lies on the river Seine.",
    "A pipeline splits a model into stages.",
    "The cat sat on the mat.",
    "Water boils at a lower temperature on a high mountain.",
]
RATE = 1e-3


def sentences_for(name, step):
    """Every third token is hidden, and is to be predicted."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    ids = batch["input_ids"]
    hidden = (torch.arange(ids.size(1)) % 3 == 1 + step) & batch["attention_mask"].bool()
    has_mask = tokenizer.mask_token_id < transformers.AutoConfig.from_pretrained(name).vocab_size
    stand_in = tokenizer.mask_token_id if has_mask else tokenizer.unk_token_id
    batch["input_ids"] = ids.masked_fill(hidden, stand_in)
    return batch | {"labels": ids.masked_fill(~hidden, -100)}


def two_steps_under_other_hash_seeds(name, folder):
    seed = ("1", "3")[int(os.environ["RANK"])]
    if os.environ.get("PYTHONHASHSEED") != seed:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": seed})
    job, (kind, options) = hvtrain.init(stages=2), HARD_TO_CUT[name]
    first, second = job.gather(list({"sliding_attention", "full_attention"}))
    assert first != second, "these seeds no longer give two orders"
    pipe = hvtrain.Pipeline.from_pretrained(
        getattr(transformers, kind), name, model_options=options
    )
    trainer = hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters(), RATE))
    losses = [trainer.step(sentences_for(name, step)).loss for step in range(2)]
    gradients = {name: weight.grad.clone() for name, weight in pipe.named_parameters()}
    save_file(gradients | {"losses": torch.tensor(losses)}, Path(folder, f"{job.rank}.safetensors"))


@pytest.mark.exhaustive
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", HARD_TO_CUT)
def test_a_real_model_on_two_ranks_whose_hash_seeds_differ(name, tmp_path):
    kind, options = HARD_TO_CUT[name]
    try:
        plain = getattr(transformers, kind).from_pretrained(name, **options).train()
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    job = on_ranks(two_steps_under_other_hash_seeds, name, tmp_path)
    ended = launch("torchrun", 2, *job, env={"HVTRAIN_CHECK_STREAMS": "0"}, timeout=1200)
    assert "could not prove" not in ended.output
    optimizer, losses = torch.optim.SGD(plain.parameters(), RATE), []
    for step in range(2):
        optimizer.zero_grad()
        (loss := plain(**sentences_for(name, step)).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    found = load_file(tmp_path / "0.safetensors") | load_file(tmp_path / "1.safetensors")
    assert_close(found.pop("losses").tolist(), losses, "losses", 1e-4)
    expected = {name: weight.grad for name, weight in plain.named_parameters()}
    assert found.keys() == expected.keys()
    norm = torch.nn.utils.get_total_norm(expected.values())
    errors = {name: (found[name] - gradient).norm() for name, gradient in expected.items()}
    print(f"losses {losses}; gradient off by {torch.stack([*errors.values()]).norm() / norm:.1e}")
    for name, gradient in expected.items():
        assert errors[name] <= 1e-3 * gradient.norm() + 1e-6 * norm, name

"""QLoRA, new tokens, copies in `prepare`, stages with nothing to train, and merged exports."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import hvtrain
from tests.pool import Ranks, on_pool

zoo = pytest.importorskip("tests.zoo")
peft = pytest.importorskip("peft")
transformers = zoo.transformers
Auto = transformers.AutoModelForCausalLM

TWO = Ranks("torchrun", 2, stages=2)
WIDE = zoo.DECODER | {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}


def saved(job, folder, kind="Llama", **options):
    if job.rank == 0:
        torch.manual_seed(0)
        if kind == "GPT2":
            sizes = {"n_embd": 64, "n_layer": 4, "n_head": 2}
            rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
            config = transformers.GPT2Config(vocab_size=zoo.WORDS, **sizes, **rates)
        else:
            config = transformers.LlamaConfig(**WIDE, **options)
        Auto.from_config(config).save_pretrained(folder / "base")
    job.barrier()
    return folder / "base"


def in_4bit(nested=False):
    pytest.importorskip("bitsandbytes")
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": nested}
    return {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)}


def with_adapters(model, **options):
    """The same on every rank, and none of them zero."""
    options = {"target_modules": "all-linear"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options))
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            weight.data.copy_(0.1 * torch.randn(weight.shape, generator=generator))
    return model


def plainly(folder, prepare, **options):
    model = prepare(Auto.from_pretrained(folder, **options)).train()
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # bitsandbytes' rougher way, in evaluation
    return model


def trainer_of(pipe, **options):
    trained = [weight for weight in pipe.parameters() if weight.requires_grad]
    return hvtrain.Trainer(pipe, torch.optim.SGD(trained, 0.05), **options)


def assert_trains_alike(plain, pipe, trainer, steps=2):
    optimizer = torch.optim.SGD(plain.parameters(), 0.05)
    for step in range(steps):
        optimizer.zero_grad()
        loss = plain(**zoo.tokens(step)).loss
        loss.backward()
        optimizer.step()
        assert trainer.step(zoo.tokens(step)).loss == pytest.approx(loss.item(), rel=1e-4)
        for name, weight in pipe.named_parameters():
            if weight.requires_grad:
                expected = plain.get_parameter(name).grad
                torch.testing.assert_close(weight.grad, expected, rtol=1e-3, atol=1e-5, msg=name)


def assert_same_logits(model, plain):
    ids = zoo.tokens(7)["input_ids"]
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, plain.eval()(ids).logits, rtol=0, atol=1e-4)


def warnings_of(monkeypatch):
    said = []
    monkeypatch.setattr("hvtrain.pipeline.proof.prover.log.warning", lambda *a: said.append(a))
    return said


@on_pool(TWO)
@pytest.mark.parametrize(("kind", "nested"), [("Llama", True), ("GPT2", False)])
def test_qlora_trains_generates_and_exports(job, kind, nested, tmp_path, monkeypatch):
    base = saved(job, tmp_path, kind)
    plain = plainly(base, with_adapters, **in_4bit(nested))
    said = warnings_of(monkeypatch)
    quantised = []
    functional = pytest.importorskip("bitsandbytes.functional")
    quantise = functional.quantize_4bit

    def noted(weight, **options):
        quantised.append(not weight.is_meta and weight.size(1) > 1)  # a layer, with its values
        return quantise(weight, **options)

    monkeypatch.setattr(functional, "quantize_4bit", noted)
    pipe = hvtrain.Pipeline.from_pretrained(
        Auto, base, model_options=in_4bit(nested), prepare=with_adapters
    )
    own = [weight for weight in pipe.parameters() if weight.dtype == torch.uint8]
    assert sum(quantised) == len(own) > 0
    assert_trains_alike(plain, pipe, trainer_of(pipe))
    assert not said, "the split was not proved"

    ids = zoo.tokens(3)["input_ids"]
    expected = plain.eval().generate(ids, max_new_tokens=3, pad_token_id=0)
    assert pipe.generate(ids, max_new_tokens=3, pad_token_id=0).tolist() == expected.tolist()
    pipe.save_pretrained(tmp_path / "adapters")
    pipe.save_pretrained(tmp_path / "merged", merge=True)
    again = plainly(
        base,
        partial(peft.PeftModel.from_pretrained, model_id=tmp_path / "adapters"),
        **in_4bit(nested),
    )
    assert_same_logits(again.eval(), plain)
    merged = Auto.from_pretrained(tmp_path / "merged")
    assert all(weight.dtype == torch.float32 for weight in merged.parameters())
    assert_same_logits(merged, plain)


@on_pool(TWO)
def test_a_qlora_checkpoint_resumes_under_another_layout(job, tmp_path):
    base = saved(job, tmp_path)

    def started(**options):
        pipe = hvtrain.Pipeline.from_pretrained(
            Auto, base, model_options=in_4bit(nested=True), prepare=with_adapters, **options
        )
        return pipe, trainer_of(pipe)

    pipe, trainer = started()
    trainer.step(zoo.tokens(0))
    trainer.save(tmp_path / "checkpoint")
    state = pipe.state_dict()
    expected = trainer.step(zoo.tokens(1)).loss
    other, resumed = started(split=["base_model.model.model.layers.1"])
    resumed.load(tmp_path / "checkpoint")
    torch.testing.assert_close(other.state_dict(), state, rtol=0, atol=0)
    assert resumed.step(zoo.tokens(1)).loss == pytest.approx(expected, rel=1e-6)
    plain = plainly(base, with_adapters, **in_4bit(nested=True)).state_dict()
    frozen = [name for name in plain if "lora_" not in name]
    assert [name for name in frozen if not torch.equal(plain[name], state[name])] == []


@on_pool(TWO)
def test_a_model_that_is_stored_in_4_bits(job, tmp_path):
    plain = plainly(saved(job, tmp_path), nn.Identity(), **in_4bit(nested=True))
    plain.save_pretrained(tmp_path / "small")  # only rank 0 writes
    job.barrier()
    pipe = hvtrain.Pipeline.from_pretrained(Auto, tmp_path / "small", prepare=with_adapters)
    assert_trains_alike(with_adapters(plain), pipe, trainer_of(pipe), steps=1)


@on_pool(TWO)
@pytest.mark.parametrize("tied", [True, False])
def test_new_tokens_start_from_the_mean_of_the_old(job, tied, tmp_path):
    base = saved(job, tmp_path, tie_word_embeddings=tied)

    def grown(model):
        model.resize_token_embeddings(zoo.WORDS + 4)
        return model

    pipe = hvtrain.Pipeline.from_pretrained(Auto, base, prepare=grown)
    trainer = trainer_of(pipe)
    plain = plainly(base, grown)
    torch.testing.assert_close(pipe.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)
    plain.load_state_dict(pipe.state_dict())
    assert_trains_alike(plain, pipe, trainer)


class WithReference(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy
        self.reference = copy.deepcopy(policy).requires_grad_(False)
        spread = policy.model.layers[0].mlp.up_proj.weight.std().item()
        self.scale = nn.Parameter(torch.full((), spread))

    def forward(self, input_ids, attention_mask, labels):
        taught = self.reference(input_ids, attention_mask).logits
        learnt = self.policy(input_ids, attention_mask).logits
        return transformers.modeling_outputs.CausalLMOutput(
            (learnt - self.scale * taught).square().mean()
        )


@on_pool(TWO)
def test_what_prepare_copies_or_reads_is_loaded_where_it_is_needed(job, tmp_path):
    base = saved(job, tmp_path)
    split = ["reference.model.layers.3", "policy", "policy.model.layers.1"]
    pipe = hvtrain.Pipeline.from_pretrained(
        Auto, base, prepare=WithReference, split=split, sample=zoo.tokens(0), microbatches=1
    )
    plain = plainly(base, WithReference)
    assert_trains_alike(plain, pipe, trainer_of(pipe))
    pipe.save_pretrained(tmp_path / "policy", part="policy")
    assert_same_logits(Auto.from_pretrained(tmp_path / "policy"), plain.policy)
    with pytest.raises(hvtrain.InputError, match="part='polcy'"):
        pipe.save_pretrained(tmp_path / "policy", part="polcy")


@on_pool(TWO)
@pytest.mark.parametrize("layer", [0, 3])
def test_a_stage_may_have_nothing_to_train(job, layer, tmp_path):
    base = saved(job, tmp_path)
    prepare = partial(with_adapters, target_modules=["q_proj"], layers_to_transform=[layer])
    pipe = hvtrain.Pipeline.from_pretrained(Auto, base, prepare=prepare)
    trainer = trainer_of(pipe, output_dir=tmp_path / "run")
    assert_trains_alike(plainly(base, prepare), pipe, trainer)
    trainer.save(tmp_path / "checkpoint")
    trainer.load(tmp_path / "checkpoint")


MERGES = {
    "plain": {},
    "DoRA": {"use_dora": True},
    "saved modules": {"modules_to_save": ["embed_tokens", "lm_head"]},
}


@on_pool(TWO)
@pytest.mark.parametrize("name", MERGES)
def test_a_merged_export_leaves_the_training_as_it_was(job, name, tmp_path):
    base = saved(job, tmp_path, tie_word_embeddings=True)
    prepare = partial(with_adapters, **MERGES[name])
    pipe = hvtrain.Pipeline.from_pretrained(Auto, base, prepare=prepare)
    plain = plainly(base, prepare)
    trainer = trainer_of(pipe)
    assert_trains_alike(plain, pipe, trainer, steps=1)
    pipe.save_pretrained(tmp_path / "merged", merge=True)
    assert_same_logits(Auto.from_pretrained(tmp_path / "merged"), plain)
    assert_trains_alike(plain.train(), pipe, trainer, steps=1)


@on_pool(TWO)
def test_what_cannot_be_merged_or_spread_is_refused(job, tmp_path):
    base = saved(job, tmp_path, tie_word_embeddings=True)
    prepare = partial(with_adapters, target_modules=["lm_head"])
    pipe = hvtrain.Pipeline.from_pretrained(Auto, base, prepare=prepare)
    with pytest.raises(hvtrain.InputError, match="merge them with peft"):
        pipe.save_pretrained(tmp_path / "merged", merge=True)
    in_8bit = {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)}
    with pytest.raises(hvtrain.InputError, match="load_in_4bit"):
        hvtrain.Pipeline.from_pretrained(Auto, base, model_options=in_8bit)

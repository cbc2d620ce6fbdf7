"""Tensor ranks, alone and beside stages and replicas, train as one process does."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.comm.tensor_group import TensorGroup
from hvtrain.pipeline.logits import tables
from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.tensor_parallel.hooks import RegionHooks
from tests.pool import Ranks, on_pool
from tests.tensor_parallel.models import (
    assert_close,
    assert_same_weights,
    assert_trains_like_one_process,
    blocks,
    divide_small_vocabularies,
    language_model,
    plain_step,
    sgd,
    share_held,
    text,
    trainer_of_blocks,
    transformers,
    usually,
    vectors,
    with_lora,
)

TWO = Ranks("torchrun", 2, tensor_parallel=2)
TWO_BY_TWO = Ranks("torchrun", 4, stages=2, tensor_parallel=2)
TWO_REPLICAS = Ranks("mpi", 4, tensor_parallel=2)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "a norm of each head": lambda: language_model("qwen3", head_dim=8),
    "tied, with capped logits": lambda: language_model("gemma2", head_dim=8),
    "fused, with biases": lambda: language_model("gpt2", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0),
    "fused, with grouped keys": lambda: language_model("phi3"),
    "one key-value head": lambda: language_model(num_key_value_heads=1),
    "experts": lambda: language_model("mixtral", **EXPERTS),
    "experts with biases": lambda: language_model("gpt_oss", head_dim=8, **EXPERTS),
    "LoRA": lambda: with_lora(language_model(attention_bias=True)),
}


@pytest.mark.parametrize("kind", usually(MODELS, "fused, with biases", "experts", "LoRA"))
@on_pool(TWO)
def test_a_model_trains_as_in_one_process(job, kind, monkeypatch):
    divide_small_vocabularies(monkeypatch)
    trainer, _ = assert_trains_like_one_process(job, MODELS[kind](), {"microbatches": 2})
    assert share_held(trainer.pipe, part=".0.") < 0.6


@pytest.mark.parametrize("schedule", usually(SCHEDULES, "zbv"))
@on_pool(TWO_BY_TWO)
def test_every_schedule_trains_as_in_one_process(job, schedule, monkeypatch):
    divide_small_vocabularies(monkeypatch)
    monkeypatch.setattr(tables, "LARGE_TABLE", 8)
    model = language_model("qwen3", head_dim=8, tie_word_embeddings=True)
    pipeline = {"schedule": schedule, "recompute": schedule in ("gpipe", "zbv")}
    assert_trains_like_one_process(job, model, pipeline, grad_norm=0.5)


@on_pool(
    *(
        Ranks(launcher, 8, stages=2, tensor_parallel=2, exhaustive=True)
        for launcher in ("mpi", "gloo", "torchrun")
    ),
    Ranks("mpi", 4, stages=2, tensor_parallel=2),
    Ranks("torchrun", 4, tensor_parallel=4, exhaustive=True),
)
def test_all_three_axes_train_as_one_process(job, monkeypatch):
    divide_small_vocabularies(monkeypatch)
    model = language_model("qwen3", head_dim=8, num_key_value_heads=4, tie_word_embeddings=True)
    trainer, plain = assert_trains_like_one_process(job, model, steps=3)
    assert share_held(trainer.pipe) < 1 / job.tensor_parallel + 0.02

    share = [text(9, job.replica, job.replicas)]
    loss = plain(**text(9)).loss.item()
    assert trainer.evaluate(share)["loss"] == pytest.approx(loss, rel=1e-4)
    assert trainer.evaluate(share, lambda output, _: {"rows": len(output.logits)}) == {"rows": 8}
    assert len(trainer.predict(share, lambda output, _: 0)) == job.replicas


@pytest.mark.parametrize("option", ["shard_optimizer", "offload_optimizer"])
@on_pool(TWO_REPLICAS)
def test_the_optimizer_is_sharded_and_offloaded(job, option):
    assert_trains_like_one_process(job, language_model(num_hidden_layers=1), **{option: True})


@on_pool(TWO)
def test_a_layer_needs_four_sums(job, monkeypatch):
    counts = []
    add_up = TensorGroup.add_up
    for layers in (1, 2):
        pipe = hvtrain.Pipeline(language_model(num_hidden_layers=layers), prove=False)
        trainer = hvtrain.Trainer(pipe, sgd(pipe.parameters()))
        sums = []
        monkeypatch.setattr(TensorGroup, "add_up", lambda *a, sums=sums: sums.append(add_up(*a)))
        trainer.step(text(0))
        counts.append(len(sums))
    assert counts == [4, 8]


@pytest.mark.parametrize("opt_level", usually(["bf16", "O2"], "bf16"))
@on_pool(TWO)
def test_mixed_precision_follows_float32(job, opt_level, monkeypatch):
    divide_small_vocabularies(monkeypatch)
    model = language_model(num_hidden_layers=1)
    plain = copy.deepcopy(model)
    optimizer = sgd(plain.parameters())
    pipe = hvtrain.Pipeline(model)
    trainer = hvtrain.Trainer(pipe, sgd(pipe.parameters()), opt_level=opt_level, loss_scale=8.0)
    for step in range(2):
        result = trainer.step(text(step))
        expected = plain_step(plain, optimizer, step)
        assert (result.loss, result.grad_norm) == pytest.approx(expected, rel=0.02)
    assert_same_weights(pipe.state_dict(), plain, tolerance=0.01)


@on_pool(TWO_BY_TWO)
def test_dropout_differs_within_a_region_and_not_outside_it(job):
    gradients = []
    for recompute in (False, True):
        model = blocks(dropout=0.5)
        trainer = trainer_of_blocks(model, {"recompute": recompute, "prove": False}, seed=3)
        masks = {8: [], 16: []}

        def note(_, __, output, masks=masks):
            masks[8 if len(masks[16]) > len(masks[8]) else 16].append((output == 0).tolist())

        model[3 * job.stage].dropout.register_forward_hook(note)
        trainer.step(*vectors(0))
        first, second = job.gather([masks[16], masks[8]])[2 * job.stage :][:2]
        assert first[0] != second[0]
        assert first[1] == second[1]
        assert masks[16][0] != masks[16][-1]
        gradients.append([weight.grad.clone() for weight in trainer.pipe.parameters()])
    assert all(map(torch.equal, *gradients))


@on_pool(TWO)
def test_gradient_checkpointing_and_a_loss_of_the_logits(job, monkeypatch):
    def loss_fn(output, _):
        return output.logits.square().mean()

    divide_small_vocabularies(monkeypatch)
    model = language_model(num_hidden_layers=2)
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    pipe = hvtrain.Pipeline(model)
    inputs = {"input_ids": text(0)["input_ids"]}
    assert_close(pipe(inputs).logits, plain(**inputs).logits, "the logits")
    hvtrain.Trainer(pipe, sgd(pipe.parameters()), loss_fn).step(inputs)
    loss_fn(plain(**inputs), None).backward()
    sgd(plain.parameters()).step()
    assert_same_weights(pipe.state_dict(), plain)


@on_pool(replace(TWO, exhaustive=True), TWO_BY_TWO)
def test_generate_gives_the_tokens_of_one_process(job, monkeypatch):
    divide_small_vocabularies(monkeypatch)
    model = language_model(num_hidden_layers=2, attention_bias=True)
    plain = copy.deepcopy(model).eval()
    pipe = hvtrain.Pipeline(model)
    prompts = {key: text(0)[key].flip(1) for key in ("input_ids", "attention_mask")}
    for options in ({}, {"do_sample": True}, {"num_beams": 2}):
        torch.manual_seed(1)
        expected = plain.generate(**prompts, max_new_tokens=3, **options)
        torch.manual_seed(1)
        assert torch.equal(pipe.generate(prompts, max_new_tokens=3, **options), expected), options


@on_pool(TWO_BY_TWO)
def test_a_pretrained_model_is_loaded_in_slices_and_saved_whole(job, tmp_path, monkeypatch):
    divide_small_vocabularies(monkeypatch)
    plain = language_model("phi3")
    if job.rank == 0:
        plain.save_pretrained(tmp_path / "given")
    job.barrier()
    auto = transformers.AutoModelForCausalLM
    pipe = hvtrain.Pipeline.from_pretrained(auto, tmp_path / "given")
    assert share_held(pipe, part="") < 0.52
    hvtrain.Trainer(pipe, sgd(pipe.parameters())).step(text(0))
    plain_step(plain, sgd(plain.parameters()), 0)
    pipe.save_pretrained(tmp_path / "trained")
    assert_same_weights(auto.from_pretrained(tmp_path / "trained").state_dict(), plain)


@on_pool(TWO_BY_TWO)
def test_adapters_are_saved_merged(job, tmp_path):
    model = with_lora(language_model(num_hidden_layers=2, attention_bias=True))
    plain = copy.deepcopy(model).merge_and_unload()
    pipe = hvtrain.Pipeline(model)
    pipe.save_pretrained(tmp_path, merge=True)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_weights(saved.state_dict(), plain)


@on_pool(TWO)
def test_a_call_drops_the_same_units_out_on_ranks_with_different_seeds(job):
    pipe = hvtrain.Pipeline(blocks(dropout=0.5), sample=vectors(0)[0])
    torch.manual_seed(job.rank)
    first, second = job.gather(pipe(vectors(0)[0]).tolist())
    assert first == second


@on_pool(TWO)
def test_ranks_that_built_different_weights_start_from_the_first(job):
    model = blocks()
    plain = copy.deepcopy(model)
    if job.rank:
        for weight in model.parameters():
            nn.init.normal_(weight)
    assert_same_weights(trainer_of_blocks(model).pipe.state_dict(), plain, tolerance=0)


@on_pool(TWO, TWO_BY_TWO)
def test_the_proof_refuses_a_wrong_division(job, monkeypatch):
    leave = RegionHooks._leave
    monkeypatch.setattr(RegionHooks, "_leave", lambda *args: 1.01 * leave(*args))
    with pytest.raises(hvtrain.InputError, match=r"divided among tensor ranks.*'0\.down'"):
        trainer_of_blocks(blocks()).step(*vectors(0))


@on_pool(TWO)
def test_what_would_be_wrong_is_refused(job):
    model = blocks()
    trainer = trainer_of_blocks(model)
    with pytest.raises(hvtrain.InputError, match="must be given the same batch"):
        trainer.step(*vectors(job.rank))
    with pytest.raises(hvtrain.InputError, match="only its Pipeline can run it"):
        model(vectors(0)[0])
    with pytest.raises(hvtrain.InputError, match="An earlier Pipeline has divided"):
        hvtrain.Pipeline(model)
    with pytest.raises(hvtrain.InputError, match="Adafactor may use whole tensors"):
        hvtrain.Trainer(trainer.pipe, torch.optim.Adafactor(trainer.pipe.parameters()))
    assert not trainer.step(*vectors(0)).skipped

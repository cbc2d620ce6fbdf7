"""What hvtrain chooses where the user has not: the split, the schedule and the order of passes."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvtrain
from hvtrain.devices.simulated import SimulatedDevice
from hvtrain.pipeline.proof.prover import Prover
from tests.pool import Ranks, on_pool
from tests.toys import Oracle, make_trainer, mlp, vector_batch

zoo = pytest.importorskip("tests.zoo")


def language_model():
    """Its tied head is as much work as three of its eight layers."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 8}
    options = {"num_attention_heads": 2, "vocab_size": 480, "tie_word_embeddings": True}
    return zoo._build("LlamaForCausalLM", **sizes, **options)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_table_counts_for_nothing_and_a_tied_head_in_full(schedule):
    pipe = hvtrain.Pipeline(language_model(), stages=4, schedule=schedule)
    pipe(zoo.tokens(0))
    starts = [int(name.split(".")[2]) if "layers" in name else 8 for name in pipe.split]
    work = [1] * 8 + [3]
    assert max(sum(work[a:b]) for a, b in itertools.pairwise([0, *starts, 9])) == 3


def test_frozen_layers_before_the_first_trained_one_cost_a_third():
    model = mlp(8)
    model[:6].requires_grad_(False)
    assert hvtrain.Pipeline(model, stages=2).split == ["6.0"]
    assert hvtrain.Pipeline(model, stages=2, balance="parameters").split == ["4.0"]


def test_every_stage_of_a_lora_model_has_something_to_train():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(language_model(), peft.LoraConfig(r=1, target_modules=["q_proj"]))
    pipe = hvtrain.Pipeline(model, stages=4, schedule="zero-bubble")
    holders = pipe.split_model.placement.partition.holders
    assert {stages[0] for weight, stages in holders.items() if weight.requires_grad} == {0, 1, 2, 3}


def test_a_sample_shows_how_long_an_encoders_input_is():
    sample = {"input_ids": torch.full((1, 16), 5), "decoder_input_ids": torch.full((1, 1), 5)}
    assert hvtrain.Pipeline(zoo.bart(), stages=2, sample=sample).split == ["model.encoder.layers.1"]
    assert "decoder" in hvtrain.Pipeline(zoo.bart(), stages=2).split[0]


def test_a_split_keeps_within_the_cards_or_else_takes_the_least_memory(monkeypatch):
    def split(memory):
        monkeypatch.setattr(SimulatedDevice, "total_memory", lambda _: memory)
        layers = (nn.Linear(8, 8, bias=False) for _ in range(8))
        return hvtrain.Pipeline(nn.Sequential(nn.Embedding(32, 8), *layers), stages=2).split

    layer = 16 * 64  # bytes, with its gradient and moments; the table is as large as four
    assert split(100 * layer) == ["5"]
    assert split(7.1 * layer / 0.72) == ["4"]
    assert split(layer) == ["3"]


def test_a_frozen_weight_needs_no_memory_for_a_gradient_or_moments():
    model = mlp()
    limit = 2.1 * sum(weight.nbytes for weight in model[0].parameters())
    with pytest.raises(hvtrain.InputError, match="memory_limit"):
        hvtrain.Pipeline(model, stages=2, memory_limit=limit)
    pipe = hvtrain.Pipeline(model.requires_grad_(False), stages=2, memory_limit=limit)
    assert pipe.split == ["2.0"]


def test_many_tokens_or_little_memory_give_more_micro_batches(monkeypatch):
    def pieces(rows, **options):
        pipe = hvtrain.Pipeline(zoo.llama(), **options)
        batch = {"input_ids": torch.zeros(rows, 1024, dtype=torch.long)}
        return len(Prover(pipe.split_model, pipe.batching).cut(batch, None).parts)

    assert [pieces(rows, stages=2) for rows in (8, 32, 33, 128)] == [4, 4, 8, 16]
    assert pieces(128, stages=2, microbatches=2) == 2
    assert pieces(128) == 1
    monkeypatch.setattr(SimulatedDevice, "total_memory", lambda _: 2**26)
    assert 1 < pieces(128) < 16


def wide():
    return nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))


@on_pool(Ranks("torchrun", 2, stages=2))
def test_large_trained_matrices_get_the_zero_bubble_schedule_if_there_is_room(job, monkeypatch):
    assert hvtrain.Pipeline(wide()).schedule == "zero-bubble"
    assert hvtrain.Pipeline(mlp()).schedule == "1f1b"
    assert hvtrain.Pipeline(wide().requires_grad_(False)).schedule == "1f1b"
    assert hvtrain.Pipeline(wide(), recompute=True).schedule == "1f1b"
    monkeypatch.setattr(SimulatedDevice, "total_memory", lambda _: 2**20 << 10 * job.rank)
    assert hvtrain.Pipeline(wide()).schedule == "1f1b"


def test_the_zero_bubble_schedule_computes_a_checkpointed_block_only_twice():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model, calls = nn.Sequential(nn.Linear(8, 8), Checkpointed(*mlp())), []
    model[1][0].register_forward_hook(lambda *_: calls.append(1))
    pipeline = {"split": ["1"], "schedule": "zero-bubble", "microbatches": 1}
    make_trainer(model, pipeline=pipeline).step(*vector_batch(0))
    assert len(calls) == 2


@pytest.mark.parametrize(("schedule", "expected"), [("1f1b", "FFBFBB"), ("gpipe", "FBFBFB")])
def test_accumulated_batches_follow_each_other_unless_that_would_hold_them_all(schedule, expected):
    model, order = mlp(), []
    oracle = Oracle(model)
    model[0][0].register_forward_hook(lambda *_: order.append("F"))
    model[0][0].weight.register_hook(lambda _: order.append("B"))
    trainer = make_trainer(model, pipeline={"microbatches": 1, "schedule": schedule}, accumulate=3)
    batches = [vector_batch(seed) for seed in range(3)]
    trainer.fit(batches, 1)
    oracle.step(*batches)
    oracle.assert_same_gradients(trainer.pipe)
    assert "".join(order) == expected

"""Tensor ranks on cards: their sums go by NCCL, in one order, and the host does not wait."""

import pytest
import torch

import hvtrain
from hvtrain.pipeline.schedule import SCHEDULES
from tests.cuda import standin
from tests.gpu.cards import hang, needs_the_stand_in, own_card, own_reads, report_of_a_failed_job
from tests.pool import Ranks, on_pool
from tests.tensor_parallel.models import (
    assert_trains_like_one_process,
    blocks,
    divide_small_vocabularies,
    language_model,
    text,
    trainer_of_blocks,
    usually,
    vectors,
)

pytestmark = pytest.mark.gpu

TWO_BY_TWO = Ranks("mpi", 4, stages=2, tensor_parallel=2)


@pytest.mark.parametrize("schedule", usually(SCHEDULES, "zbv"))
@on_pool(TWO_BY_TWO, Ranks("torchrun", 4, stages=2, tensor_parallel=2, exhaustive=True))
def test_stages_of_tensor_ranks_train_as_one_process(job, schedule, monkeypatch):
    divide_small_vocabularies(monkeypatch)
    model = language_model("qwen3", head_dim=8, tie_word_embeddings=True)
    pipeline = own_card(job) | {"schedule": schedule, "recompute": schedule in ("gpipe", "zbv")}
    trainer, plain = assert_trains_like_one_process(job, model, pipeline, grad_norm=0.5)
    prompts = text(0)["input_ids"][:1]
    expected = plain.eval().generate(prompts, max_new_tokens=2)
    assert torch.equal(trainer.pipe.generate(prompts, max_new_tokens=2), expected)


@on_pool(Ranks("mpi", 4, tensor_parallel=2))
def test_replicas_of_tensor_ranks_train_as_one_process(job):
    model = language_model(num_hidden_layers=1)
    assert_trains_like_one_process(job, model, own_card(job), shard_optimizer=True)


@needs_the_stand_in
@on_pool(TWO_BY_TWO)
def test_tensor_ranks_launch_in_one_order_and_read_their_cards_once(job):
    trainer = trainer_of_blocks(blocks(dropout=0.1), own_card(job) | {"split": ["2"]})
    trainer.step(*vectors(0))
    standin.take_nccl_calls()
    with standin.counting_reads() as reads:
        trainer.step(*vectors(1))
    calls = job.gather(standin.take_nccl_calls())
    assert calls[0] == calls[1], calls
    assert calls[2] == calls[3], calls
    # Two blocks and two micro-batches, forward and backward; and then the whole weights.
    assert sum("reduce" in call.lower() for call, _ in calls[job.rank]) == 2 * 2 * 2 + 1, calls
    assert own_reads(reads) == 1, reads


def train_until_a_card_fails(folder, kind):
    job = hvtrain.init(stages=2, tensor_parallel=2)
    model = blocks()
    pipeline = own_card(job) | {"split": ["2"]}
    trainer = trainer_of_blocks(model, pipeline, output_dir=folder, timeout=8)
    trainer.step(*vectors(0))

    def fail(*_):
        if kind == "out-of-memory":
            raise torch.OutOfMemoryError("full")
        hang()

    if job.rank == 1:
        model[1].down.register_forward_pre_hook(fail)
    trainer.step(*vectors(1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["hang", "out-of-memory"])
def test_a_card_that_fails_within_a_region_is_named(kind, tmp_path):
    report, output = report_of_a_failed_job("torchrun", 4, tmp_path, train_until_a_card_fails, kind)
    assert (report["kind"], report["ranks"]) == (kind, [1]), output

"""Unmodified models, sharding and findings on cards."""

import pytest
import torch

import hvtrain
from tests.cuda import standin
from tests.faults import assert_fault
from tests.gpu.cards import ONE_CARD, needs_the_stand_in, own_card, own_reads
from tests.pool import Ranks, on_pool
from tests.toys import assert_close, make_trainer, mlp, vector_batch

pytestmark = pytest.mark.gpu
zoo = pytest.importorskip("tests.zoo")


def follows_a_plain_loop(name, **pipeline):
    torch.backends.cudnn.allow_tf32 = False
    build, batch_of = zoo.ZOO[name]
    pipe = hvtrain.Pipeline(build(), microbatches=3, **pipeline)
    zoo.assert_follows_a_plain_loop(build(), pipe, batch_of, tolerance=2e-4)


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_within_one_rank(name, schedule):
    follows_a_plain_loop(name, devices=ONE_CARD, schedule=schedule)


@pytest.mark.parametrize("name", zoo.ZOO)
@on_pool(Ranks("mpi", 4, stages=2))
def test_on_two_replicas_of_two_stages(job, name):
    follows_a_plain_loop(name, **own_card(job))


@needs_the_stand_in
@pytest.mark.parametrize("options", [{}, {"schedule": "zero-bubble", "recompute": True}], ids=str)
def test_a_models_own_loss_adds_no_read(options):
    build, batch_of = zoo.ZOO["llama"]
    pipe = hvtrain.Pipeline(build(), ["cuda:0", "cuda:1"], **options)
    trainer = hvtrain.Trainer(pipe, torch.optim.AdamW(pipe.parameters()), opt_level="bf16")
    trainer.step(batch_of(0))
    trainer.step(batch_of(0))  # these two prove the split, with its padding and without
    with standin.counting_reads() as reads:
        trainer.step(batch_of(0))
    assert own_reads(reads) == 2, reads


@needs_the_stand_in
def test_deferred_logits_and_packed_rows_add_no_read(monkeypatch):
    from tests.pipeline.test_logits import defer_small_heads, gemma2
    from tests.pipeline.test_padding import padded

    computed = defer_small_heads(monkeypatch)
    pipe = hvtrain.Pipeline(gemma2(), ["cuda:0", "cuda:1"])
    trainer = zoo.assert_follows_a_plain_loop(gemma2(), pipe, padded, tolerance=2e-4)
    with standin.counting_reads() as reads:
        trainer.step(padded(2))
    assert own_reads(reads) == 2, reads
    assert computed == []


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_an_offloaded_optimizer_gives_the_same_weights_and_resumes(level, tmp_path, monkeypatch):
    monkeypatch.setattr("hvtrain.optim.fusing.LARGE_WEIGHT", 1)

    def run(steps, **options):
        options |= {"opt_level": level, "loss_scale": 16, "optimizer": torch.optim.AdamW}
        trainer = make_trainer(mlp(), pipeline={"devices": ONE_CARD}, seed=0, **options)
        trainer.fit([vector_batch(step) for step in range(4)], steps)
        return trainer

    run(1, output_dir=tmp_path)
    run(2, output_dir=tmp_path)
    resumed = run(4, output_dir=tmp_path, offload_optimizer=True)
    states = resumed.optimizer.state
    assert all(t.is_cpu for master, state in states.items() for t in (master, *state.values()))
    assert_close(resumed.pipe.state_dict(), run(4).pipe.state_dict(), tolerance=1e-4)


def test_a_result_that_does_not_repeat_names_the_card():
    factors, model = iter([1] * 100 + [1e6]), mlp()
    trainer = make_trainer(model, pipeline={"devices": ONE_CARD, "microbatches": 4})
    model[3][0].weight.register_hook(lambda gradient: gradient * next(factors, 1))
    trainer.fit([vector_batch(step) for step in range(30)], 30)
    [finding] = trainer.findings
    assert_fault(finding, "unrepeatable-result", step=26, stage=1, module="3.0.weight")
    assert finding["evidence"]["device"].startswith("cuda:0 on ")
    assert min(trainer._stepper.measured.seconds["forward", stage] for stage in (0, 1)) > 0

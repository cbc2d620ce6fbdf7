"""Unmodified models, sharding and findings on real cards."""

import pytest
import torch

import hvtrain
from tests.faults import assert_fault
from tests.gpu.test_pipeline import ONE_CARD
from tests.gpu.test_ranks import join
from tests.launch import launch, on_ranks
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


def on_two_stages_by_two_replicas():
    job, pipeline = join(2)
    for name in zoo.ZOO:
        follows_a_plain_loop(name, **pipeline)
    for level in ("O0", "O2"):
        options = {"optimizer": torch.optim.AdamW, "opt_level": level, "loss_scale": 16}
        trainers = [
            make_trainer(mlp(), pipeline=pipeline, shard_optimizer=s, **options)
            for s in (False, True)
        ]
        for trainer in trainers:
            trainer.fit([vector_batch(job.replica)], 3)
        assert_close(*(trainer.pipe.state_dict() for trainer in trainers), tolerance=1e-3)


@pytest.mark.parametrize("launcher", ["torchrun", "mpi"])
def test_one_rank_per_stage_and_a_sharded_optimizer(launcher):
    launch(launcher, 4, *on_ranks(on_two_stages_by_two_replicas))


def test_a_result_that_does_not_repeat_names_the_card():
    factors, model = iter([1] * 100 + [1e6]), mlp()
    trainer = make_trainer(model, pipeline={"devices": ONE_CARD, "microbatches": 4})
    model[3][0].weight.register_hook(lambda gradient: gradient * next(factors, 1))
    trainer.fit([vector_batch(step) for step in range(30)], 30)
    [finding] = trainer.findings
    assert_fault(finding, "unrepeatable-result", step=26, stage=1, module="3.0.weight")
    assert finding["evidence"]["device"].startswith("cuda:0 on ")
    assert min(trainer._stepper.measured.seconds["forward", stage] for stage in (0, 1)) > 0

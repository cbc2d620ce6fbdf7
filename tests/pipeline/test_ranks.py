"""One rank per stage, on real launchers."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import hvtrain
from hvtrain.pipeline.schedule import SCHEDULES
from tests.pool import Ranks, on_pool
from tests.toys import (
    LanguageModel,
    Unmodified,
    assert_close,
    assert_identical,
    assert_trains_like_one_device,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    text_loss_sum,
    vector_batch,
)

TWO_BY_TWO = [
    Ranks("torchrun", 4, stages=2),
    Ranks("mpi", 4, stages=2, exhaustive=True),
    Ranks("gloo", 4, stages=2, exhaustive=True),
]
on_two_stages = on_pool(*TWO_BY_TWO, Ranks("mpi", 2, stages=2), Ranks("gloo", 2, stages=2))
on_any_stages = on_pool(*TWO_BY_TWO, Ranks("mpi", 3, stages=3))
on_two_by_two_first = on_pool(*TWO_BY_TWO, Ranks("mpi", 3, stages=3, exhaustive=True))


@on_any_stages
def test_consecutive_ranks_hold_a_replica(job):
    assert (job.replica, job.stage) == divmod(job.rank, job.stages)


@on_two_by_two_first
@pytest.mark.parametrize("build", [LanguageModel, Unmodified])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_tied_weight_matches_one_device(job, schedule, build):
    pipeline = {"schedule": schedule, "microbatches": 3, "recompute": schedule == "gpipe"}
    steps = 10 if (schedule, build) == ("1f1b", LanguageModel) else 2
    model = build(blocks=6, tied=True)
    assert_trains_like_one_device(model, text_loss_sum, pipeline, steps, grad_norm=1.0)


@on_two_stages
def test_a_rank_keeps_only_its_own_stage(job, tmp_path):
    expected = LanguageModel(tied=True).state_dict()
    if job.rank == 0:
        del (untied := dict(expected))["head.decoder.weight"]
        save_file(untied, tmp_path / "model.safetensors")
    job.barrier()
    for device in ("cpu", "meta"):
        with torch.device(device):
            model = LanguageModel(tied=True, seed=1)
        pipe = hvtrain.Pipeline(model, ["cpu"], ["blocks.2"])
        held = [not block.query.weight.is_meta for block in model.blocks]
        assert held == [job.stage == 0] * 2 + [job.stage == 1] * 2
        assert not any(parameter.is_meta for parameter in pipe.parameters())
        pipe.load_state_dict(tmp_path)
        assert_identical(pipe.state_dict(), expected)


@on_any_stages
def test_the_forward_pass_runs_alone(job):
    model, (inputs, target) = LanguageModel(), text_batch(job.replica)
    expected = model(**inputs).detach()
    trainer = make_trainer(model, text_loss)
    output = trainer.pipe(inputs)
    assert (output is None) == (job.stage < job.stages - 1)
    assert_close(job.share(output), expected)
    assert job.share([job.rank]) == [job.rank - job.stage + job.stages - 1]
    loader = [(inputs, target)] * (1 + job.replica)
    totals = trainer.evaluate(loader, lambda logits, _: {"rows": len(logits)})
    assert totals == {"rows": 7 * sum(range(1, job.replicas + 1))}


class Chatty(nn.Linear):
    def forward(self, x):
        return super().forward(x), "long" * 2000, torch.ones(0), torch.ones(3, dtype=torch.half)


class Listener(nn.Linear):
    def forward(self, message):
        hidden, text, empty, odd = message
        assert (text, empty.shape, odd.tolist()) == ("long" * 2000, (0,), [1, 1, 1])
        return super().forward(hidden)


@on_two_stages
def test_long_descriptions_and_odd_tensors_cross(job):
    trainer = make_trainer(nn.Sequential(Chatty(8, 8), Listener(8, 8)))
    assert trainer.step(*vector_batch(0)).grad_norm > 0


@on_any_stages
def test_ranks_agree_on_a_measured_split(job):
    pipe = hvtrain.Pipeline(mlp(8), ["cpu"], balance="time", sample=vector_batch(0)[0])
    assert job.gather(pipe.split) == [pipe.split] * job.size


@on_two_stages
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_rank_holds_about_its_share_of_the_weights_after_a_sample(job, name):
    zoo = pytest.importorskip("tests.zoo")
    model = getattr(zoo, name)()
    whole = sum(parameter.numel() for parameter in model.parameters())
    hvtrain.Pipeline(model, ["cpu"], sample=zoo.tokens(0), balance="parameters")
    held = sum(parameter.numel() for parameter in model.parameters() if not parameter.is_meta)
    assert 0.35 < held / whole < 0.65


@on_pool(Ranks("torchrun", 4, stages=2))
def test_gloos_threads_do_not_interrupt(job):
    threads = Path("/proc/self/task").iterdir()
    gloos = [int(t.name) for t in threads if (t / "comm").read_text().startswith("gloo_tcp")]
    assert os.SCHED_BATCH in map(os.sched_getscheduler, gloos)
    assert os.sched_getscheduler(0) == os.sched_getscheduler(os.getppid())

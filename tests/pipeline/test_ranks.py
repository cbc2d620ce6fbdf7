"""One rank per stage, on real launchers."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import hvtrain
from hvtrain.pipeline.schedule import SCHEDULES
from tests.launch import launch, on_ranks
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


def matches_one_device(job):
    for schedule in SCHEDULES:
        pipeline = {"schedule": schedule, "microbatches": 3, "recompute": schedule == "gpipe"}
        model, steps = LanguageModel(blocks=6, tied=True), 10 if schedule == "1f1b" else 2
        assert_trains_like_one_device(model, text_loss_sum, pipeline, steps, grad_norm=1.0)
        model = Unmodified(blocks=6, tied=True)
        assert_trains_like_one_device(model, text_loss_sum, pipeline, 2, grad_norm=1.0)


def keeps_only_its_own_stage(job, folder):
    expected = LanguageModel(tied=True).state_dict()
    if job.rank == 0:
        del (untied := dict(expected))["head.decoder.weight"]
        save_file(untied, folder / "model.safetensors")
    job.barrier()
    for device in ("cpu", "meta"):
        with torch.device(device):
            model = LanguageModel(tied=True, seed=1)
        pipe = hvtrain.Pipeline(model, ["cpu"], ["blocks.2"])
        held = [not block.query.weight.is_meta for block in model.blocks]
        assert held == [job.stage == 0] * 2 + [job.stage == 1] * 2
        assert not any(parameter.is_meta for parameter in pipe.parameters())
        pipe.load_state_dict(folder)
        assert_identical(pipe.state_dict(), expected)


def runs_forward_only(job):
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


def carries_long_descriptions_and_odd_tensors(job):
    trainer = make_trainer(nn.Sequential(Chatty(8, 8), Listener(8, 8)))
    assert trainer.step(*vector_batch(0)).grad_norm > 0


def agrees_on_a_measured_split(job):
    pipe = hvtrain.Pipeline(mlp(8), ["cpu"], balance="time", sample=vector_batch(0)[0])
    assert job.gather(pipe.split) == [pipe.split] * job.size


def keeps_gloos_threads_from_interrupting():
    threads = Path("/proc/self/task").iterdir()
    gloos = [int(t.name) for t in threads if (t / "comm").read_text().startswith("gloo_tcp")]
    assert os.SCHED_BATCH in map(os.sched_getscheduler, gloos)
    assert os.sched_getscheduler(0) == os.sched_getscheduler(os.getppid())


def stage_checks(stages, folder):
    job = hvtrain.init(stages=int(stages))
    assert (job.replica, job.stage) == divmod(job.rank, job.stages)
    matches_one_device(job)
    runs_forward_only(job)
    agrees_on_a_measured_split(job)
    if job.engine == "torch":
        keeps_gloos_threads_from_interrupting()
    if job.stages == 2:
        keeps_only_its_own_stage(job, Path(folder))
        carries_long_descriptions_and_odd_tensors(job)
    print("all checks passed")


@pytest.mark.parametrize(
    "launcher",
    ["torchrun", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("mpi", "gloo"))],
)
def test_two_stages_by_two_replicas_with_a_tied_weight(launcher, tmp_path):
    assert launch(launcher, 4, *on_ranks(stage_checks, 2, tmp_path)).output.count("all checks") == 4


@pytest.mark.exhaustive
def test_three_stages(tmp_path):
    assert launch("mpi", 3, *on_ranks(stage_checks, 3, tmp_path)).output.count("all checks") == 3

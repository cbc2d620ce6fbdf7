"""A fault names its tensor rank, even inside a region, where its peers wait for a sum."""

import itertools
import json
import os
import random
import signal
import time

import pytest
import torch

import hvtrain
from tests.launch import launch, on_ranks
from tests.pool import Ranks, on_pool
from tests.tensor_parallel.models import (
    assert_same_weights,
    blocks,
    language_model,
    text,
    trainer_of_blocks,
    vectors,
)

TWO_BY_TWO = Ranks("torchrun", 4, stages=2, tensor_parallel=2)


def with_a_bit_flipped(tensor, draw):
    """With the same graph."""
    flipped = tensor.clone()
    words = flipped.detach().view(torch.int32).view(-1)
    words[draw.randrange(len(words))] ^= torch.tensor(1 << draw.randrange(32)).to(torch.int32)
    return flipped


class Flipper:
    """Once armed, it spoils one micro-batch of what leaves a stage, forward or backward."""

    def __init__(self, job, model):
        self.draw = None
        self.calls_left = 0
        if job.stage == 0:
            model[1].register_forward_hook(lambda _, __, output: self.flip(output))
        else:
            model[2].register_forward_pre_hook(self.before_stage)

    def before_stage(self, _, args):
        if args[0].requires_grad:
            args[0].register_hook(self.flip)

    def flip(self, tensor):
        self.calls_left -= 1
        return with_a_bit_flipped(tensor, self.draw) if self.calls_left == 0 else None


@pytest.mark.parametrize("flips", [4, pytest.param(100, marks=pytest.mark.exhaustive)])
@on_pool(TWO_BY_TWO)
def test_a_flipped_bit_is_placed_on_its_rank(job, flips):
    model = blocks(dropout=0.1)
    trainer = trainer_of_blocks(model, {"split": ["2"]})
    flipper = Flipper(job, model)
    for seed in range(flips):
        trainer.step(*vectors(seed))
        before = trainer.pipe.state_dict()
        flipper.draw = random.Random(seed)
        victim = seed % job.size
        microbatch = flipper.draw.randrange(2)
        if job.rank == victim:
            flipper.calls_left = 1 + microbatch
        with pytest.raises(hvtrain.TrainingFault) as caught:
            trainer.step(*vectors(seed))
        report = caught.value.report
        found = report["kind"], report["ranks"], report["microbatch"]
        assert found == ("tensor-ranks-differ", [victim], microbatch), (seed, report["message"])
        assert f"stage {victim // 2}, tensor rank {victim % 2}" in report["message"]
        assert all(map(torch.equal, before.values(), trainer.pipe.state_dict().values()))


@on_pool(TWO_BY_TWO)
def test_a_card_that_stays_wrong_is_found_too(job):
    model = blocks()
    trainer = trainer_of_blocks(model, {"split": ["2"]})
    trainer.step(*vectors(0))
    if job.rank == 1:
        model[1].register_forward_hook(lambda _, __, out: with_a_bit_flipped(out, random.Random(0)))
    with pytest.raises(hvtrain.TrainingFault, match="It differed in a second run too") as caught:
        trainer.step(*vectors(1))
    assert caught.value.report["ranks"] == [0, 1]


@on_pool(TWO_BY_TWO)
def test_kernels_that_are_not_deterministic_raise_no_alarm(job):
    model = blocks()
    trainer = trainer_of_blocks(model, {"split": ["2"], "prove": False})
    noise = random.SystemRandom()
    model[1].register_forward_hook(lambda _, __, output: output * (1 + 1e-3 * noise.random()))
    assert not any(trainer.step(*vectors(step)).skipped for step in range(3))


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@on_pool(TWO_BY_TWO)
def test_healthy_steps_raise_no_alarm(job, monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    pipe = hvtrain.Pipeline(language_model(num_hidden_layers=2, attention_dropout=0.1))
    optimizer = torch.optim.AdamW(pipe.parameters())
    trainer = hvtrain.Trainer(pipe, optimizer, on_finding={"straggler": "ignore"})
    check = "hvtrain.faults.checks.unequal_tensor_ranks.UnequalTensorRanks._gather"
    monkeypatch.delattr(check)  # so that not even a difference that is let pass goes unseen
    trainer.fit(map(text, range(2000)), 2000)
    assert (trainer.steps_done, trainer.findings) == (2000, [])


@on_pool(TWO_BY_TWO)
def test_tensor_ranks_that_run_out_of_memory_together_try_again(job):
    model = blocks()
    plain = blocks()
    trainer = trainer_of_blocks(model, {"split": ["2"]})

    def fill_up(_, args):
        if len(args[0]) > 1 and job.mesh.progress.position.phase == "forward":
            raise torch.OutOfMemoryError("full")

    model[3].down.register_forward_pre_hook(fill_up)
    inputs, target = vectors(0)
    trainer.step(inputs, target)
    torch.nn.functional.mse_loss(plain(inputs), target).backward()
    torch.optim.SGD(plain.parameters(), 0.01).step()
    assert_same_weights(trainer.pipe.state_dict(), plain)
    assert [finding["ranks"] for finding in trainer.findings] == [[2, 3]]


@on_pool(TWO_BY_TWO)
def test_a_nan_in_one_slice_is_placed_on_its_rank(job):
    model = blocks()
    trainer = trainer_of_blocks(model, {"split": ["2"]})
    trainer.step(*vectors(0))
    if job.rank == 1:
        model[1].up.register_forward_hook(lambda _, __, output: (-output.abs()).sqrt())
    with pytest.raises(hvtrain.TrainingFault) as caught:
        trainer.step(*vectors(1))
    report = caught.value.report
    assert (report["kind"], report["ranks"]) == ("nonfinite-forward", [1]), report["message"]


@on_pool(TWO_BY_TWO)
def test_a_loader_that_fails_on_one_tensor_rank_is_reported(job):
    def batches():
        yield vectors(0)
        if job.rank == 3:
            raise KeyError("the cause")
        yield vectors(1)

    with pytest.raises(hvtrain.TrainingFault, match=r"rank 3.*tensor rank 1.*the cause"):
        trainer_of_blocks(blocks()).fit(batches(), 2)


def run_out_of_memory():
    raise torch.OutOfMemoryError("full")


ACCIDENTS = {
    "rank-lost": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: time.sleep(3600),
    "out-of-memory": run_out_of_memory,
}


def train_until(folder, kind, victim, place):
    job = hvtrain.init(stages=2, tensor_parallel=2)
    model = blocks()
    timeout = 12 if kind == "hang" else 120
    trainer = trainer_of_blocks(model, {"split": ["2"]}, output_dir=folder, timeout=timeout)
    block = model[2 * job.stage + 1]

    def strike(*_):
        if job.rank == int(victim) and trainer.steps_done == 1:
            ACCIDENTS[kind]()

    if place == "forward":
        block.down.register_forward_pre_hook(strike)
    elif place == "backward":
        block.down.weight.register_hook(strike)
    else:
        block.register_forward_hook(strike)
    trainer.fit([vectors(0)] * 3, 3)


def accidents():
    """Each on each rank, under the launchers in turn. A plain run takes one."""
    places = ("forward", "backward", "between blocks")
    launchers = itertools.cycle(["mpi", "gloo", "torchrun", "mpi"])
    for kind, place, victim in itertools.product(ACCIDENTS, places, range(4)):
        is_usual = (kind, place, victim) == ("out-of-memory", "forward", 3)
        marks = [] if is_usual else [pytest.mark.exhaustive]
        yield pytest.param(next(launchers), kind, place, victim, marks=marks)
        if victim == 3:
            next(launchers)


@pytest.mark.parametrize(("launcher", "kind", "place", "victim"), list(accidents()))
def test_an_accident_ends_the_job_with_its_rank_named(launcher, kind, place, victim, tmp_path):
    command = on_ranks(train_until, tmp_path, kind, victim, place)
    ended = launch(launcher, 4, *command, check=False, timeout=100)
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("faults/*.json")]
    assert ended.returncode != 0, ended.output
    assert [(report["kind"], report["ranks"]) for report in reports] == [(kind, [victim])], (
        ended.output
    )
    assert f"stage {victim // 2}, tensor rank {victim % 2}" in reports[0]["message"]

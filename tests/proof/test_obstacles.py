"""Where the proof meets an obstacle, the result is still right, or the program is refused."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import cross_entropy, mse_loss

import hvtrain
from hvtrain.job import current_job
from hvtrain.pipeline.proof.steady import NoMemory
from hvtrain.pipeline.proof.trials import Trials
from tests.pool import Ranks, on_pool
from tests.proof.models import (
    TwoLayers,
    assert_trains_as_plain,
    random,
    split,
    trainer_of,
    warnings_said,
)
from tests.toys import assert_close, make_trainer, mlp

TWO_RANKS = Ranks("mpi", 2, stages=2)
BATCHES = [(random(16, 8, seed=seed), random(16, 8, seed=9 + seed)) for seed in range(3)]
REFUSALS = hvtrain.InputError, hvtrain.TrainingFault


class Quantised(nn.Parameter):
    """Like the weights of bitsandbytes, it has a class of its own, and so cannot be lent."""


def with_quantised_weight(forward):
    model = TwoLayers(forward)
    model.first.weight = Quantised(model.first.weight.detach(), requires_grad=False)
    return model


def apart(model, x):
    return model.last(model.first(x))


def centred(model, x):
    hidden = model.first(x)
    return model.last(hidden - hidden.mean(0))


def summed(output, target):
    return (output - target).square().sum() / 100


def assert_cannot_be_proved(said):
    assert all("could not prove that the split" in text for text in said), said


def assert_runs_in_one_piece(said):
    if current_job().rank == 0:
        assert any("could not prove that the micro-batches" in text for text in said), said
        assert any("one micro-batch" in text for text in said), said


def check_the_pipeline_answers_for_the_batch():
    for pipeline in ({}, {"microbatches": 4}):
        said = assert_trains_as_plain(with_quantised_weight(apart), mse_loss, BATCHES, pipeline)
        assert_cannot_be_proved(said)
    for forward, loss_fn in ((centred, mse_loss), (apart, summed)):
        said = assert_trains_as_plain(with_quantised_weight(forward), loss_fn, BATCHES)
        assert_runs_in_one_piece(said)
        trainer = trainer_of(with_quantised_weight(forward), loss_fn, {"microbatches": 4})
        with pytest.raises(hvtrain.InputError, match=r"could not prove.*differs by.*prove=False"):
            trainer.step(*BATCHES[0])


def test_weights_that_cannot_be_lent():
    check_the_pipeline_answers_for_the_batch()


@on_pool(TWO_RANKS)
def test_weights_that_cannot_be_lent_to_another_rank(job):
    check_the_pipeline_answers_for_the_batch()


def test_a_models_own_loss_over_padded_labels_stays_in_pieces():
    def forward(model, x, y):
        return {"loss": cross_entropy(apart(model, x), y)}

    labels = torch.arange(16) % 8
    labels[:3] = -100
    batch = {"x": BATCHES[0][0], "y": labels}, None
    assert_cannot_be_proved(assert_trains_as_plain(with_quantised_weight(forward), None, [batch]))


@pytest.mark.parametrize("forward", [apart, centred])
def test_a_call_is_right_with_weights_that_cannot_be_lent(forward):
    x = BATCHES[0][0]
    assert_close(split(with_quantised_weight(forward))(x), with_quantised_weight(forward)(x))


def test_rounding_does_not_count_against_the_pipelines_answer():
    """A layer rounds in another way for each shape, and a subtraction magnifies that."""

    def forward(model, x):
        hidden = model.first(x)
        return model.last(hidden * (1 + 1e-6 * (len(x) % 3)) - 0.999 * x)

    model = with_quantised_weight(forward)
    nn.init.eye_(model.first.weight)
    model.first.bias = None
    model.last.bias = None
    with warnings_said() as said:
        split(model, microbatches=4)(BATCHES[0][0])
    assert_cannot_be_proved(said)


def test_examples_that_interact_in_a_model_that_draws_from_numpy():
    def forward(model, x):
        return centred(model, x) + 0 * np.random.rand()

    assert_runs_in_one_piece(assert_trains_as_plain(TwoLayers(forward), mse_loss, BATCHES))


def test_a_suspicion_that_memory_is_too_short_to_confirm_is_not_dropped(monkeypatch):
    whole = Trials.whole

    def short_of_memory(trials, parts, *arguments, **options):
        if max(part.examples for part in parts) > 4:
            raise NoMemory
        return whole(trials, parts, *arguments, **options)

    monkeypatch.setattr(Trials, "whole", short_of_memory)
    monkeypatch.setattr("hvtrain.pipeline.proof.verdicts._SMALL_BYTES", 0)
    assert_runs_in_one_piece(assert_trains_as_plain(TwoLayers(centred), mse_loss, BATCHES))
    assert_trains_as_plain(TwoLayers(apart), summed, BATCHES)


@pytest.mark.parametrize("through", ["the library", "the job"])
@on_pool(Ranks("mpi", 2), Ranks("torchrun", 4))
def test_a_loss_that_calls_a_collective(job, through):
    def loss_fn(output, target):
        if through == "the job":
            job.barrier()
        elif job.engine == "torch":
            dist.all_reduce(torch.ones(1))
        else:
            import horovod.torch as hvd

            hvd.allreduce(torch.ones(1), name="a metric")
        return summed(output, target)

    assert_runs_in_one_piece(assert_trains_as_plain(mlp(2), loss_fn, BATCHES))


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.scale = 1.0

    def forward(self, x):
        self.scale = float(self.weight.detach().abs().mean())
        return super().forward(x)


class Dependent(nn.Linear):
    def __init__(self, other):
        super().__init__(8, 8)
        self.other = [other]

    def forward(self, x):
        return super().forward(x) * self.other[0].scale


@on_pool(TWO_RANKS)
def test_a_layer_that_reads_another_ranks_attribute_is_refused(job):
    torch.manual_seed(0)
    first = Scaled()
    trainer = trainer_of(nn.Sequential(first, Dependent(first)), mse_loss)
    with pytest.raises(hvtrain.InputError, match="does not compute what the whole one does"):
        trainer.step(*BATCHES[0])


@on_pool(TWO_RANKS)
def test_ranks_that_disagree_on_whether_to_prove_a_call(job):
    """One rank's mode makes the second call a new one to it."""
    x = BATCHES[0][0]
    model = nn.Sequential(*mlp(2), nn.BatchNorm1d(8)).eval()
    plain = copy.deepcopy(model)
    pipe = split(model)
    pipe(x)
    if job.rank == 0:
        model[2].train()  # which is not this rank's to run
    output = pipe(x)
    if job.rank == 1:
        assert_close(output, plain(x))


@on_pool(TWO_RANKS)
def test_a_training_batch_of_another_kind_on_one_rank_is_not_taken_for_proved(job):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    trainer = trainer_of(model, mse_loss)
    x, y = BATCHES[0]
    with warnings_said() as said:
        trainer.step(x.to([torch.float32, torch.float64][job.rank]), y)
    assert_runs_in_one_piece(said)
    assert trainer.pipe.state_dict()["1.num_batches_tracked"] == 1


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("how", ["type", "size", "refused"])
@on_pool(TWO_RANKS)
def test_a_batch_that_only_one_rank_has_is_refused_on_both(job, rank, how):
    x, y = BATCHES[0]
    other = {"type": (x.double(), y), "size": (x[:1], y[:1]), "refused": (x, y[:3])}[how]
    if job.rank != rank:
        other = x, y
    trainer = trainer_of(mlp(2), mse_loss)
    with pytest.raises(REFUSALS, match="must be given the same batch"):
        trainer.evaluate([(x, y), other])
    if how != "refused":
        trainer.pipe(x)
        with pytest.raises(hvtrain.InputError, match="must be given the same batch"):
            trainer.pipe(other[0])
    assert_close(trainer.evaluate([(x, y)])["loss"], mse_loss(mlp(2)(x), y).item())


@pytest.mark.parametrize("counts", [(0, 1), (1, 0), (1, 2), (2, 1)])
@on_pool(TWO_RANKS)
def test_a_loader_that_ends_sooner_on_one_rank_is_refused_on_both(job, counts):
    with pytest.raises(hvtrain.TrainingFault, match="collective-mismatch"):
        trainer_of(mlp(2), mse_loss).evaluate(BATCHES[: counts[job.rank]])


LEVEL = 0
CLOCK = {"calls": 0, "others": 0}
TABLE = None


class Settings:
    level = 0


class Warming(nn.Linear):
    """It reads values that change nothing until long after the first proofs."""

    def __init__(self):
        super().__init__(8, 8)
        self.level = 0

    def forward(self, x):
        return super().forward(x) * self.factor()

    def factor(self):
        global TABLE
        if TABLE is None:
            TABLE = 2
        return TABLE + (LEVEL + CLOCK["calls"] + Settings.level + self.level > 1000)


def raise_global(_):
    global LEVEL
    LEVEL += 1


def raise_entry(_):
    CLOCK["calls"] += 1


def raise_class_attribute(_):
    Settings.level += 1


def raise_attribute(model):
    model.first.level += 1


def raise_unread_entry(_):
    CLOCK["others"] += 1


def warming(before=None, after=None):
    def forward(model, x):
        if before:
            before(model)
        output = apart(model, x)
        if after:
            after(model)
        return output

    model = TwoLayers(forward)
    model.first = Warming()
    model.last = Warming()
    return model


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (raise_global, "LEVEL"),
        (raise_entry, "calls"),
        (raise_class_attribute, "level"),
        (raise_attribute, "level"),
    ],
)
@on_pool(TWO_RANKS)
def test_a_value_that_forward_changes_after_the_cut_is_refused(job, change, name, microbatches):
    trainer = trainer_of(warming(after=change), mse_loss, {"microbatches": microbatches})
    with pytest.raises(REFUSALS, match=f"changes '{name}' after the cut"):
        trainer.fit(BATCHES, epochs=1)
    assert trainer.steps_done == 2 - microbatches  # only the very first call can be right


def reset_global(_):
    global LEVEL
    LEVEL = 0


@pytest.mark.parametrize(
    ("before", "after"),
    [(raise_global, None), (None, raise_unread_entry), (reset_global, raise_global)],
)
@on_pool(TWO_RANKS)
def test_a_value_that_the_earlier_stage_has_right_is_not_refused(job, before, after, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", None)
    assert assert_trains_as_plain(warming(before, after), mse_loss, BATCHES) == []


class Residual(nn.Module):
    """It prints how many of its layers' results are still in memory at its end."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        results = []
        for layer in self.layers:
            result = layer(x)
            results.append(StorageWeakRef(result.untyped_storage()))
            x = x + result
        print(sum(not reference.expired() for reference in results))
        return x


def test_the_proof_does_not_keep_the_result_of_every_layer(capsys):
    # Printed, because the proof undoes what a pass adds to a list.
    trainer = make_trainer(Residual(), pipeline={"devices": ["cpu"], "microbatches": 2})
    trainer.step(*BATCHES[0])
    alive = capsys.readouterr().out.split()
    assert len(alive) > 2  # the step's own two passes, and then the proof's
    assert set(alive) == {"1"}

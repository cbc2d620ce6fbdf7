"""One judge serves the Trainer, evaluation and `watch`, and its advice fits each of them."""

import gc
import weakref

import pytest
import torch
from torch.nn import functional

import hvtrain
from hvtrain.training.attempt import Attempt
from tests.faults import assert_fault, break_forward, fault_of
from tests.pool import Ranks, on_pool
from tests.toys import make_trainer, mlp, vector_batch
from tests.training.test_campaign import corrupt_link
from tests.watching.loops import fault_in

TWO_BY_TWO = Ranks("torchrun", 4, stages=2)


def both_reports(make_model):
    trainer = make_trainer(make_model())
    return fault_of(trainer.fit, [vector_batch(0)] * 3, 3), fault_in(make_model())


def test_only_the_trainer_is_told_to_skip_the_batch():
    def broken():
        model = mlp()
        break_forward(model[1])
        return model

    trainers, watched = both_reports(broken)
    assert watched["advice"] == "Clamp its input to the function's domain."
    assert trainers["advice"] == (
        f"{watched['advice']} on_fault='skip' drops such a batch and goes on."
    )


def test_advice_that_is_all_for_the_trainer_leaves_watch_a_general_one():
    def without_targets(_module, _inputs, output):
        return output + functional.cross_entropy(output, torch.full([len(output)], -100))

    def broken():
        model = mlp()
        model[1].register_forward_hook(without_targets)
        return model

    trainers, watched = both_reports(broken)
    assert "return (sum, count)." in trainers["advice"]
    assert watched["advice"] == "Check this operation's inputs."


def test_a_step_is_freed_without_the_garbage_collector(monkeypatch):
    attempts = []
    run = Attempt.run

    def noting(attempt, trace):
        attempts.append(weakref.ref(attempt))
        return run(attempt, trace)

    monkeypatch.setattr(Attempt, "run", noting)
    trainer = make_trainer(mlp())
    trainer.step(*vector_batch(0))  # which is proved
    gc.disable()
    try:
        trainer.step(*vector_batch(1))
        assert attempts[-1]() is None
    finally:
        gc.enable()


def count_rows(output, _target):
    return {"rows": len(output)}


@on_pool(TWO_BY_TWO)
def test_an_exception_in_one_replicas_evaluation_stops_every_rank(job):
    def metrics(output, target):
        if job.replica == 1:
            raise KeyError("label")
        return count_rows(output, target)

    trainer = make_trainer(mlp())
    report = fault_of(trainer.evaluate, [vector_batch(job.replica)] * 2, metrics)
    assert_fault(report, "rank-error", ranks=[3], phase="evaluation")


@on_pool(TWO_BY_TWO)
def test_a_stage_with_more_batches_to_evaluate_is_named(job):
    batches = [vector_batch(job.replica)] * (1 + (job.rank == 2))
    report = fault_of(make_trainer(mlp()).evaluate, batches, count_rows)
    assert_fault(report, "collective-mismatch", ranks=[2, 3])
    places = report["evidence"]["places"]
    assert places["2"] == f"{places['3']}, and more to come", places


@on_pool(TWO_BY_TWO)
def test_a_transfer_that_changes_in_an_evaluation_is_reported_without_a_rerun(job, monkeypatch):
    trainer = make_trainer(mlp(), pipeline={"prove": False})
    corrupt_link(monkeypatch, replica=1, edge=(0, 1), microbatch=0)
    report = fault_of(trainer.evaluate, [vector_batch(job.replica)], count_rows)
    assert_fault(report, "transfer-corrupt", ranks=[3], stage=1)
    assert report["evidence"]["recurs_when_serialised"] is None


@on_pool(TWO_BY_TWO)
def test_replicas_that_evaluate_the_same_batches_are_refused(job):
    with pytest.raises(hvtrain.InputError, match="read the same batches"):
        make_trainer(mlp()).evaluate([vector_batch(0)], count_rows)

"""`whole_batch_loss="all"` gives the gradients of one device that has every replica's examples."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import hvtrain
from tests.faults import assert_fault, break_forward, fault_of
from tests.pool import Ranks, on_pool
from tests.toys import Oracle, assert_close, make_trainer, mlp, vector_batch

on_replicas = on_pool(Ranks("mpi", 3), Ranks("torchrun", 4, stages=2))


def contrastive(output, target):
    return functional.cross_entropy(output @ target.T, torch.arange(len(target)))


def ranking(output, target):
    """A mean whose graph does not tell what it is a mean over."""
    return (output @ target.T).logsumexp((0, 1))


def summed(output, target):
    return contrastive(output, target) * len(target), len(target)


def joined(batches):
    return tuple(map(torch.cat, zip(*batches, strict=True)))


@on_replicas
@pytest.mark.parametrize(
    ("loss_fn", "schedule"), [(contrastive, "1f1b"), (ranking, "zbv"), (summed, "gpipe")]
)
def test_every_gradient_is_that_of_the_joined_batch(job, loss_fn, schedule):
    oracle = Oracle(model := mlp(), loss_fn)
    trainer = make_trainer(model, loss_fn, {"schedule": schedule}, whole_batch_loss="all")
    for step, sizes in enumerate([(8, 5, 6), (1, 7, 3), (0, 6, 4), (4, 0, 0)]):
        batches = [vector_batch(10 * step + r, sizes[r]) for r in range(job.replicas)]
        result = trainer.step(*batches[job.replica])
        assert_close((result.loss, result.grad_norm), oracle.step(joined(batches)))
        oracle.assert_same_gradients(trainer.pipe)
    oracle.assert_same_weights(trainer.pipe)


class Towers(nn.Module):
    """As CLIP does, it returns a learnt temperature. The loss reads another weight directly."""

    def __init__(self):
        super().__init__()
        self.tower = mlp()
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.margin = nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        return {"embeddings": self.tower(x), "scale": self.temperature.exp()}

    def loss(self, output, target):
        scores = output["embeddings"] @ target.T * output["scale"]
        scores = scores - self.margin * torch.eye(len(target))
        return functional.cross_entropy(scores, torch.arange(len(target)))


@on_pool(Ranks("mpi", 3))
def test_weights_in_the_loss_count_once_and_accumulated_batches_are_joined(job):
    oracle = Oracle(model := Towers())
    oracle.loss_fn = oracle.model.loss
    options = {"whole_batch_loss": "all", "accumulate": 2}
    trainer = make_trainer(model, model.loss, {"devices": ["cpu"]}, **options)
    batches = [vector_batch(number, 2 + number) for number in range(2 * job.replicas)]
    trainer.step(*batches[2 * job.replica])
    result = trainer.step(*batches[2 * job.replica + 1])
    assert_close((result.loss, result.grad_norm), oracle.step(joined(batches)))
    oracle.assert_same_gradients(trainer.pipe)


@on_pool(Ranks("mpi", 3))
def test_all_replicas_sample_the_same_negatives(job):
    orders = []

    def sampled(output, target):
        orders.append(torch.randperm(len(target)).tolist())
        return (output * target[orders[-1]]).mean()

    torch.manual_seed(job.rank)
    model = mlp(seed=job.rank)
    trainer = make_trainer(model, sampled, {"prove": False}, whole_batch_loss="all")
    for _ in range(2):
        trainer.step(*vector_batch(job.replica))
    assert job.gather(orders) == [orders] * job.size
    assert orders[0] != orders[1]


@on_replicas
@pytest.mark.parametrize("where", ["first stage", "last stage", "loss"])
def test_an_error_in_one_replica_is_reported_as_its_own(job, where):
    def fail(*_):
        if job.replica == 1:
            raise ValueError("only here")

    def loss_fn(output, target):
        if where == "loss":
            fail()
        return contrastive(output, target)

    model = mlp()
    if where != "loss":
        model[0 if where == "first stage" else -1].register_forward_hook(fail)
    trainer = make_trainer(model, loss_fn, whole_batch_loss="all")
    report = fault_of(trainer.step, *vector_batch(job.replica))
    stage = 0 if where == "first stage" else job.stages - 1
    assert_fault(report, "rank-error", ranks=[job.stages + stage])
    assert "only here" in report["message"]


@on_replicas
def test_a_nan_is_traced_to_the_replica_that_made_it(job):
    model = mlp()
    trainer = make_trainer(model, contrastive, whole_batch_loss="all")
    break_forward(model[0][0], rank=job.stages)
    report = fault_of(trainer.step, *vector_batch(job.replica))
    assert_fault(report, "nonfinite-forward", module="0.0", ranks=[job.stages])


@on_pool(Ranks("mpi", 3))
def test_what_cannot_be_joined_is_refused_on_every_rank(job):
    trainer = make_trainer(mlp(), functional.mse_loss, whole_batch_loss="all")
    sequences = torch.ones(4, 2 + job.replica, 8)
    with pytest.raises(hvtrain.InputError, match="pad all batches to one length"):
        trainer.step(sequences, sequences)
    weights = [2.0] if job.replica == 1 else None
    with pytest.raises(hvtrain.InputError, match="has no weights"):
        trainer.step(hvtrain.Microbatches([vector_batch(0)], weights))


def test_a_misspelt_value_is_refused():
    with pytest.raises(hvtrain.InputError, match="False, True or 'all'"):
        make_trainer(mlp(), whole_batch_loss="All")

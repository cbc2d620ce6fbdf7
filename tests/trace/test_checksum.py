"""Ranks of one replica that read different batches are told apart, and no others are."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import hvtrain
from hvtrain.trace.checksum import batch_checksum
from tests.faults import assert_fault, fault_of
from tests.pool import Ranks, on_pool
from tests.toys import Oracle, make_trainer, mlp, vector_batch

on_two_stages = on_pool(Ranks("mpi", 2, stages=2))


@dataclass
class Boxed:
    labels: object


HOLDERS = {
    "tensor": torch.tensor,
    "bfloat16": lambda values: torch.tensor(values).bfloat16(),
    "transposed": lambda values: torch.tensor([values, values]).T,
    "array": np.array,
    "objects": lambda values: np.array(values, dtype=object),
    "scalars": lambda values: [np.float32(value) for value in values],
    "list": list,
    "strings": lambda values: [str(value) for value in values],
    "dataclass": lambda values: Boxed({"labels": np.array(values)}),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_values_and_their_order_count(hold):
    checksums = [batch_checksum(hold(v)) for v in ([1, 2, 3], [1, 2, 3], [1, 2, 4], [2, 1, 3])]
    assert checksums[0] == checksums[1]
    assert len(set(checksums)) == 3


def test_neither_the_order_of_keys_nor_an_address_counts():
    first = {"a": torch.ones(2), "b": {"x", "y"}, "c": object(), "d": torch.device("cuda:0")}
    second = {"d": torch.device("cuda:1"), "c": object(), "b": {"y", "x"}, "a": torch.ones(2)}
    assert batch_checksum(first) == batch_checksum(second)


def test_it_is_the_same_in_every_process():
    batch = {"ids": torch.arange(10**5), "labels": np.arange(3.0), "names": {"a", "b"}, "n": 1.5}
    assert batch_checksum(batch) == 4611286115060333089


def test_a_tensor_that_is_not_on_the_host_is_not_read():
    short, long = (torch.empty(size, device="meta") for size in (2, 3))
    assert batch_checksum(short) != batch_checksum(long)


def any_target_loss(output, target):
    return mse_loss(output, torch.as_tensor(target))


@on_two_stages
@pytest.mark.parametrize("trace", ["off", "stage"])
@pytest.mark.parametrize("form", ["clone", "numpy", "tolist"])
def test_other_targets_are_refused_before_the_update(job, form, trace):
    oracle = Oracle(mlp())
    trainer = make_trainer(mlp(), any_target_loss, trace=trace)
    inputs, target = vector_batch(0)
    trainer.step(inputs, getattr(target, form)())
    oracle.step((inputs, target))
    target[-1] += job.rank  # only in the last micro-batch
    assert_fault(fault_of(trainer.step, inputs, getattr(target, form)()), "collective-mismatch")
    oracle.assert_same_weights(trainer.pipe)


@on_two_stages
def test_other_targets_in_a_later_accumulated_batch_are_refused(job):
    trainer = make_trainer(mlp(), accumulate=2)
    trainer.step(hvtrain.Microbatches([vector_batch(0)]))
    other = hvtrain.Microbatches([vector_batch(1), vector_batch(2 + job.rank)])
    assert_fault(fault_of(trainer.step, other), "collective-mismatch")


class WithOwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, answers):
        return any_target_loss(self.body(x), answers)


@on_two_stages
def test_an_array_among_the_inputs_that_a_later_stage_reads_must_be_the_same(job):
    trainer = make_trainer(WithOwnLoss(), None, {"split": ["body.2"]})
    inputs, target = vector_batch(job.rank)
    report = fault_of(trainer.step, {"x": inputs, "answers": target.numpy()})
    assert_fault(report, "collective-mismatch")


@on_two_stages
def test_inputs_that_each_rank_augments_train_as_the_first_stage_has_them(job):
    oracle = Oracle(WithOwnLoss(), lambda loss, _: loss)
    trainer = make_trainer(WithOwnLoss(), None, {"split": ["body.2"]}, trace="off")
    inputs, target = vector_batch(0)
    trainer.step({"x": inputs + job.rank, "answers": target.numpy()})
    oracle.step(({"x": inputs, "answers": target}, target))
    oracle.assert_same_weights(trainer.pipe)

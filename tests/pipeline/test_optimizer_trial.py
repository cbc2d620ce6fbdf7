"""With one rank per stage, an optimizer must update each parameter from its own gradient."""

import pytest
import torch

import hvtrain
from tests.faults import unchecked
from tests.pool import Ranks, on_pool
from tests.toys import make_trainer, mlp, vector_batch


class Signs(torch.optim.Optimizer):
    """Each parameter has a step size of its own, as in LAMB, and rounds at random."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    def size_for(self, parameter, group):
        return group["lr"] * parameter.norm()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            sizes = [self.size_for(parameter, group) for parameter in group["params"]]
            for parameter, size in zip(group["params"], sizes, strict=True):
                parameter -= size * parameter.grad.sign() * torch.rand_like(parameter)


class Normalised(Signs):
    def size_for(self, parameter, group):
        return group["lr"] / torch.stack([p.grad.norm() for p in group["params"]]).norm()


class Adapting(Signs):
    """As in D-Adaptation, one size starts tiny and grows while the gradients keep a direction."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.size = 1e-6

    @torch.no_grad()
    def step(self):
        agreement = total = 0
        for parameter in self.param_groups[0]["params"]:
            start = self.state[parameter].setdefault("start", parameter.clone())
            agreement += (parameter.grad * (start - parameter)).sum()
            total += parameter.grad.abs().sum()
            parameter -= self.size * parameter.grad.sign()
        self.size = max(self.size, float(agreement / total))


class Clipping(torch.optim.Optimizer):
    """It wraps another, so it cannot be made from a list of parameters."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        self.inner.step()


def clipping(parameters):
    return Clipping(torch.optim.SGD(parameters, 0.1))


def warming_up(parameters):
    optimizer = Normalised(parameters)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    return optimizer


@on_pool(Ranks("mpi", 2, stages=2))
@pytest.mark.parametrize("optimizer", [Normalised, Adapting, clipping, warming_up])
def test_one_that_couples_its_parameters_is_refused(job, optimizer):
    with pytest.raises(hvtrain.InputError, match=r"optimizer \w+ updates each parameter according"):
        make_trainer(mlp(), optimizer=optimizer)


@on_pool(Ranks("mpi", 2, stages=2))
def test_one_that_does_not_is_accepted_and_the_trial_leaves_no_mark(job):
    pipe = hvtrain.Pipeline(mlp())
    optimizer, randomness = Signs(pipe.parameters()), torch.get_rng_state()
    hvtrain.Trainer(pipe, optimizer, torch.nn.functional.mse_loss)
    assert torch.get_rng_state().equal(randomness)
    assert not optimizer.state
    assert pipe.state_dict()["0.0.weight"].equal(mlp()[0][0].weight)


@unchecked()  # simulated devices cannot be told apart by `.to`
def test_within_one_rank_it_sees_all_the_parameters():
    plain, (inputs, target) = mlp(), vector_batch(0)
    torch.nn.functional.mse_loss(plain(inputs), target).backward()
    clipping(plain.parameters()).step()
    trainer = make_trainer(mlp(), optimizer=clipping)
    trainer.step(inputs, target)
    torch.testing.assert_close(trainer.pipe.state_dict(), plain.state_dict())

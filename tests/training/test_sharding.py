"""`shard_optimizer=True` gives the weights of plain PyTorch, in a share of the memory."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.optim import buckets, owners
from tests.pool import Ranks, on_pool
from tests.toys import (
    LanguageModel,
    Oracle,
    assert_close,
    assert_identical,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    vector_batch,
)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01, eps=1e-3)


def state_size(trainer):
    states = trainer.optimizer.state.values()
    return sum(state[key].numel() for state in states for key in ("exp_avg", "exp_avg_sq"))


@on_pool(Ranks("mpi", 3), Ranks("torchrun", 4, stages=2))
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3", "bf16"])
def test_it_matches_an_unsharded_run(job, level, monkeypatch):
    monkeypatch.setattr(buckets, "SCATTERED_ELEMENTS", 64)

    def train(sharded):
        options = {"opt_level": level, "grad_norm": 1.0, "shard_optimizer": sharded}
        options |= {"loss_scale": 16} if level in ("O1", "O2") else {}
        trainer = make_trainer(LanguageModel(tied=True), text_loss, optimizer=adamw, **options)
        for step in range(3):
            assert not trainer.step(*text_batch(10 * step + job.replica)).skipped
        return trainer

    whole, sharded = train(False), train(True)
    tolerance = 1e-6 if level == "O0" else 2e-3
    assert_close(sharded.pipe.state_dict(), whole.pipe.state_dict(), level, tolerance)
    assert state_size(sharded) < 1.15 * state_size(whole) / job.replicas


def bytes_held(trainer):
    """By the optimizer: its state, and the masters that it updates in place of the weights."""
    own = set(trainer.pipe.parameters())
    tensors = [p for p in trainer.optimizer.param_groups[0]["params"] if p not in own]
    tensors += [value for state in trainer.optimizer.state.values() for value in state.values()]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return sum(storages.values())


@on_pool(Ranks("mpi", 3), Ranks("gloo", 2), Ranks("torchrun", 4, stages=2))
@pytest.mark.parametrize("offloaded", [False, True])
def test_it_trains_like_plain_pytorch(job, offloaded, monkeypatch):
    monkeypatch.setattr(buckets, "SCATTERED_ELEMENTS", 64)  # the matrices, and not the vectors
    model = LanguageModel(tied=True)
    oracle = Oracle(model, text_loss, grad_norm=1.0)
    oracle.optimizer = adamw(oracle.model.parameters())
    options = {"grad_norm": 1.0, "shard_optimizer": True, "offload_optimizer": offloaded}
    trainer = make_trainer(model, text_loss, optimizer=adamw, **options)
    for step in range(3):
        batches = [text_batch(10 * step + replica) for replica in range(job.replicas)]
        result = trainer.step(*batches[job.replica])
        assert_close((result.loss, result.grad_norm), oracle.step(*batches))
        oracle.assert_same_weights(trainer.pipe)


@on_pool(Ranks("mpi", 3))
def test_a_replica_holds_only_its_share_of_the_masters_and_the_state(job):
    model = nn.Sequential(nn.Linear(8, 300), nn.Linear(300, 8))
    whole = 3 * 4 * sum(p.numel() for p in model.parameters())  # a master and two moments each
    options = {"opt_level": "O2", "loss_scale": 16, "shard_optimizer": True}
    trainer = make_trainer(model, optimizer=adamw, **options)
    trainer.step(*vector_batch(job.replica))
    assert bytes_held(trainer) == pytest.approx(whole / job.replicas, rel=0.02)


@on_pool(Ranks("mpi", 3), Ranks("torchrun", 4, stages=2))
def test_an_overflow_in_one_replicas_share_is_seen_by_all(job, monkeypatch):
    monkeypatch.setattr(buckets, "SCATTERED_ELEMENTS", 64)
    model = mlp()
    trainer = make_trainer(model, shard_optimizer=True, opt_level="O1", loss_scale="dynamic")
    before = trainer.pipe.state_dict()
    last = torch.zeros(8, 8)
    last[-1, -1] = torch.inf  # which is in the last replica's share
    if job.rank == 0:
        model[0][0].weight.register_hook(lambda gradient: gradient + last)
    assert trainer.step(*vector_batch(job.replica)).skipped
    assert_identical(trainer.pipe.state_dict(), before)


class Lopsided(nn.Module):
    """One tensor is nearly all of it, one is smaller than the job, and one is not always used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Parameter(torch.randn(8, 1001).T)
        self.gain, self.rare = nn.Parameter(torch.tensor(1.5)), nn.Linear(8, 8)

    def forward(self, x, rare):
        return (self.rare(x) if rare else x) @ self.table.T @ self.table * self.gain / 1000


@on_pool(Ranks("mpi", 3))
def test_shares_are_even(job):
    trainers = [
        make_trainer(Lopsided(), pipeline={"devices": ["cpu"]}, optimizer=adamw, shard_optimizer=s)
        for s in (False, True)
    ]
    for step in range(4):
        inputs, target = vector_batch(10 * step + job.replica)
        for trainer in trainers:
            trainer.step((inputs, step % 2), target)
    assert_close(*(trainer.pipe.state_dict() for trainer in trainers))
    sizes = job.gather(state_size(trainers[1]))
    assert max(sizes) < 1.01 * min(sizes)


class Quantised(torch.optim.Optimizer):
    """Like bitsandbytes', it keeps a large tensor's momentum in 8 bits, with a scale a block."""

    elementwise = True

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            momentum = parameter.grad.flatten() + 0.9 * state.get("momentum", 0)
            if "scales" in state:
                momentum += 0.9 * (state["codes"].view(-1, 2) * state["scales"]).flatten()
            parameter -= 0.1 * momentum.view_as(parameter)
            if parameter.numel() % 2 or parameter.numel() < 22:
                state["momentum"] = momentum.view_as(parameter)
            else:
                state["scales"] = momentum.view(-1, 2).abs().amax(1, keepdim=True) / 127
                state["codes"] = (momentum.view(-1, 2) / state["scales"]).round().flatten()


@on_pool(Ranks("mpi", 3))
def test_state_that_cannot_be_joined_resumes_in_its_shares_or_not_at_all(job, tmp_path):
    def make(sharded):
        return make_trainer(mlp(2), optimizer=Quantised, shard_optimizer=sharded)

    unbroken, resumed, batch = make(True), make(True), vector_batch(job.replica)
    unbroken.step(*batch)
    kinds = job.gather(sorted(next(iter(unbroken.optimizer.state.values()))))
    assert kinds == [["codes", "scales"], ["codes", "scales"], ["momentum"]]
    unbroken.save(tmp_path / "shares")
    resumed.load(tmp_path / "shares")
    for trainer in (unbroken, resumed):
        trainer.step(*batch)
    assert_identical(resumed.pipe.state_dict(), unbroken.pipe.state_dict())

    whole = make(False)
    with pytest.raises(hvtrain.InputError, match="shard_optimizer=True and 3 replicas"):
        whole.load(tmp_path / "shares")
    whole.step(*batch)
    whole.save(tmp_path / "whole")
    with pytest.raises(hvtrain.InputError, match="cannot divide"):
        make(True).load(tmp_path / "whole")


def muon_and_adamw(parameters):
    matrices = [parameter for parameter in parameters if parameter.dim() == 2]
    others = [parameter for parameter in parameters if parameter.dim() != 2]
    return [torch.optim.Muon([{"params": matrices}], 0.01), adamw([{"params": others}])]


def adafactor(parameters):
    return [torch.optim.Adafactor(parameters, 0.01, eps=(1e-3, 1e-3))]


def adamw_in_8_bits(parameters):
    pytest.importorskip("huggingface_hub")
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):  # its import asks for kernels
        optim = pytest.importorskip("bitsandbytes.optim")
    return [optim.AdamW8bit(parameters, 0.01, eps=1e-3, min_8bit_size=64)]


def elements_with_state(optimizers):
    return sum(p.numel() for each in optimizers for p, state in each.state.items() if state)


@on_pool(Ranks("mpi", 3), Ranks("torchrun", 4, stages=2))
@pytest.mark.parametrize(
    ("make", "offloaded"),
    [(muon_and_adamw, False), (adafactor, False), (adafactor, True), (adamw_in_8_bits, False)],
)
def test_whole_tensors_are_updated_as_in_plain_pytorch(job, make, offloaded, monkeypatch):
    monkeypatch.setattr(buckets, "SCATTERED_ELEMENTS", 8)
    monkeypatch.setattr(owners, "_PIECE_BYTES", 400)  # which cuts through the matrices
    model = LanguageModel(tied=True)
    oracle = Oracle(model, text_loss, grad_norm=1.0)
    oracle.optimizer = torch.optim.SGD(oracle.model.parameters(), 0)
    plain = make(list(oracle.model.parameters()))
    options = {"grad_norm": 1.0, "shard_optimizer": True, "offload_optimizer": offloaded}
    trainer = make_trainer(model, text_loss, optimizer=make, **options)
    for step in range(3):
        batches = [text_batch(10 * step + replica) for replica in range(job.replicas)]
        result = trainer.step(*batches[job.replica])
        assert_close((result.loss, result.grad_norm), oracle.step(*batches))
        for optimizer in plain:
            optimizer.step()
        # Muon's bfloat16 and the 8 bits may round the other way. An update is about 1e-2.
        oracle.assert_same_weights(trainer.pipe, 1e-5 if make is adafactor else 2e-4)
        oracle.model.load_state_dict(trainer.pipe.state_dict())
    of_stage = sum(parameter.numel() for parameter in trainer.pipe.parameters())
    assert elements_with_state(trainer.optimizer) == pytest.approx(of_stage / job.replicas, rel=0.1)


@on_pool(Ranks("torchrun", 4, stages=2))
@pytest.mark.parametrize(
    ("make", "level"), [(muon_and_adamw, "O0"), (adafactor, "O2"), (adamw_in_8_bits, "O0")]
)
def test_whole_tensors_resume_under_any_layout(job, make, level, tmp_path):
    def trainer_for(stages, sharded):
        hvtrain.init(stages)
        options = {"opt_level": level, "loss_scale": 8, "shard_optimizer": sharded}
        return make_trainer(mlp(), pipeline={"microbatches": 2}, optimizer=make, **options)

    batch = vector_batch(0)  # for every replica, so that all layouts give the same bits
    unbroken = trainer_for(2, False)
    for _ in range(4):
        unbroken.step(*batch)
    expected = unbroken.pipe.state_dict()
    for step, layout in enumerate([(2, True), (1, True), (2, False), (1, True)]):
        trainer = trainer_for(*layout)
        if step:
            trainer.load(tmp_path / str(step - 1))
        trainer.step(*batch)
        trainer.save(tmp_path / str(step))
    assert_close(trainer.pipe.state_dict(), expected, tolerance=1e-6)


@on_pool(Ranks("mpi", 3))
def test_masters_that_were_cut_are_made_whole_for_a_later_optimizer(job):
    def train(sharded):
        options = {"opt_level": "O2", "loss_scale": 8, "shard_optimizer": sharded}
        first = make_trainer(mlp(), optimizer=adamw, **options)
        first.step(*vector_batch(job.replica))
        optimizers = adafactor(list(first.pipe.parameters()))
        second = hvtrain.Trainer(first.pipe, optimizers, nn.functional.mse_loss, **options)
        second.step(*vector_batch(job.replica))
        return second.pipe.state_dict()

    assert_close(train(True), train(False), tolerance=1e-6)


class OneStepSize(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


class WithModes(torch.optim.Adafactor):
    train = eval = print


@pytest.mark.parametrize(
    ("kind", "reason"), [(OneStepSize, "the others' gradients"), (WithModes, "train.. and eval")]
)
def test_an_optimizer_that_needs_all_the_weights_is_refused(kind, reason):
    with pytest.raises(hvtrain.InputError, match=f"cannot shard {kind.__name__}.*{reason}"):
        make_trainer(mlp(), optimizer=kind, shard_optimizer=True)

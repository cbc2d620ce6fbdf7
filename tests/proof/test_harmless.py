"""The proof refuses no healthy run, and leaves no mark on one."""

import random as python_random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn.functional import mse_loss

from hvtrain.pipeline.proof.lending import Lending
from hvtrain.pipeline.proof.prover import Prover
from tests.pool import Ranks, on_pool
from tests.proof.models import Experts, TwoLayers, random, trainer_of, warnings_said
from tests.toys import assert_identical, make_trainer, mlp


class Dropping(nn.Module):
    """LayerDrop, by the generator that `draw` names."""

    def __init__(self, draw):
        super().__init__()
        self.layers, self.draw = mlp(), draw

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            if not (self.training and index % 2 and self.draw() < 0.5):
                x = x + layer(x)
        return x


class Remembering(nn.Linear):
    """It has state of every sort, none of which makes its examples interact."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("seen", torch.zeros(()))
        self.calls, self.sizes = 0, []
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.seen += len(x)
        self.calls += 1
        self.sizes.append(len(x))
        self.weight.data.mul_(0.999)
        noise = torch.randn(x.shape, generator=self.generator)
        return super().forward(x) * (1 + 0.1 * self.calls) + 0.1 * noise


def attention():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def recurrent():
    model = TwoLayers(lambda model, x: model.last(model.first(x)[0]))
    model.first = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.5)
    return model


def sampling(model, x):
    mean = model.first(x)
    return model.last(mean + torch.randn_like(mean))


def drawing(draw):
    """A model that draws in evaluation mode too."""
    return lambda: TwoLayers(lambda model, x: model.last(draw(model.first(x))))


HEALTHY = {
    "bernoulli": drawing(lambda x: x * torch.bernoulli(x.detach().sigmoid())),
    "bernoulli_": drawing(lambda x: x * torch.empty_like(x).bernoulli_(0.9)),
    "uniform_": drawing(lambda x: x * torch.empty_like(x).uniform_(0.9, to=1.1)),
    "normal": drawing(lambda x: x + torch.normal(x.detach(), 0.1) + torch.normal(0, 1, x.shape)),
    "randint": drawing(lambda x: x * torch.randint(1, 9, x.shape) + torch.randint_like(x, high=3)),
    "randperm": drawing(lambda x: x[..., torch.randperm(8)]),
    "multinomial": drawing(lambda x: x * Categorical(logits=x).sample()[..., None]),
    "gumbel_softmax": drawing(lambda x: nn.functional.gumbel_softmax(x, hard=True)),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.5), *mlp(), nn.Dropout1d(0.5)),
    "attention": attention,
    "recurrent": recurrent,
    "LayerDrop": lambda: Dropping(lambda: torch.rand([])),
    "LayerDrop by Python": lambda: Dropping(python_random.random),
    "LayerDrop by NumPy": lambda: Dropping(np.random.rand),
    "noise": lambda: TwoLayers(sampling),
}
BATCHES = [tuple(random(2, 8, 5, 8, seed=seed)) for seed in range(4)]


def trained(build, loss_fn=mse_loss, batches=BATCHES, pipeline=None, **options):
    """The weights, every random stream, and the warnings."""
    python_random.seed(0), np.random.seed(0), torch.manual_seed(0)
    with warnings_said() as said:
        trainer = trainer_of(build(), loss_fn, pipeline, **options)
        trainer.fit(batches, epochs=1)
        trainer.evaluate(batches[:1])
    draws = torch.tensor([python_random.random(), np.random.rand(), torch.rand([])])
    state = trainer.pipe.state_dict() | {"draws": draws}
    return state, [message for message in said if "float16 is slow" not in message]


def assert_harmless(build, pipeline=None, **options):
    with_proof, said = trained(build, pipeline=pipeline, **options)
    assert said == [], said
    without, _ = trained(build, pipeline=(pipeline or {}) | {"prove": False}, **options)
    assert_identical(with_proof, without)


@pytest.mark.parametrize("name", HEALTHY)
def test_randomness_is_no_fault(name):
    assert_harmless(HEALTHY[name])


@pytest.mark.parametrize("name", ["attention", "recurrent", "LayerDrop by Python", "noise"])
@on_pool(Ranks("mpi", 2, stages=2))
def test_randomness_is_no_fault_on_ranks(job, name):
    assert_harmless(HEALTHY[name])


@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3", "bf16"])
def test_half_precision_is_no_fault(opt_level):
    assert_harmless(attention, opt_level=opt_level, loss_scale=8, batches=BATCHES[:2])


@on_pool(Ranks("mpi", 2, stages=2))
def test_a_model_in_bfloat16_is_no_fault_on_ranks(job):
    def loss_fn(output, target):
        return mse_loss(output.float(), target.float())

    batches = [(x.bfloat16(), y) for x, y in BATCHES[:2]]
    assert_harmless(lambda: attention().bfloat16(), loss_fn=loss_fn, batches=batches)


def with_rounding(model, size):
    """As a card's kernels do, each layer rounds in another way for each shape."""

    def hook(_module, _inputs, output):
        return output * (1 + size * torch.sin(len(output) + torch.arange(output.size(-1))))

    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(hook)
    return model


def test_tf32_has_its_own_tolerance():
    def build():
        return with_rounding(mlp(), 2**-10)

    assert trained(build)[1] != []
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert_harmless(build)
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("gap", [1e-7, 1e-6])
def test_a_routers_ties_are_no_fault(gap):
    def build():
        return with_rounding(Experts(gap), 1e-6)

    batch = {"x": random(16, 8), "y": random(16, 8, seed=1)}
    model = build()
    pieces = [model(x, y)["output"] for x, y in zip(*(t.chunk(4) for t in batch.values()))]  # noqa: B905
    assert not torch.cat(pieces).allclose(model(**batch)["output"], atol=0.01)
    assert_harmless(build, loss_fn=None, batches=[batch])


def test_a_loss_that_has_all_but_converged_is_no_fault():
    x = random(8, 8)
    target = mlp()(x).detach() + 1e-6 * random(8, 8, seed=1)
    assert_harmless(lambda: with_rounding(mlp(), 1e-6), batches=[(x, target)])


def test_state_of_every_sort_is_put_back():
    seen = {}
    for prove in (True, False):
        torch.manual_seed(0)
        model, calls, losses = nn.Sequential(Remembering(), Remembering()), [], 0
        model[0].register_forward_hook(lambda *_, calls=calls: calls.append(1))

        def loss_fn(output, target):
            nonlocal losses
            losses += 1
            return mse_loss(output, target)

        pipeline = {"microbatches": 2, "prove": prove}
        state, said = trained(lambda model=model: model, loss_fn, pipeline=pipeline)
        seen[prove] = state, [said, calls, losses, model[1].calls, model[1].sizes]
    assert_identical(seen[True][0], seen[False][0])
    assert seen[True][1] == seen[False][1]


@on_pool(Ranks("mpi", 2, stages=2))
def test_state_that_only_another_rank_knows_is_no_ground_for_a_refusal(job):
    def build():
        return nn.Sequential(Remembering(), Remembering())

    assert_harmless(build, pipeline={"microbatches": 2})


@on_pool(Ranks("mpi", 2, stages=2))
def test_inputs_that_each_rank_augments_in_its_own_way_are_no_ground_for_a_refusal(job):
    assert_harmless(mlp, batches=[(x + job.rank, y) for x, y in BATCHES])


@on_pool(Ranks("mpi", 2, stages=2))
def test_no_rank_holds_the_model(job, monkeypatch):
    fetch, borrowed, most = Lending.fetch, [], []

    def watched(*arguments):
        weight = fetch(*arguments)
        borrowed.append(weakref.ref(weight.untyped_storage()))
        most.append(sum(reference() is not None for reference in borrowed))
        return weight

    monkeypatch.setattr(Lending, "fetch", watched)
    trainer_of(mlp(12), mse_loss).step(*BATCHES[0])
    assert max(most, default=0) == (2 if job.rank == 1 else 0), most  # a weight and its bias


def proofs_in(monkeypatch, trainer, batches):
    examine, steps = Prover.examine, []

    def counted(*arguments):
        steps.append(trainer.steps_done + 1)
        return examine(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Prover, "examine", counted)
        for batch in batches:
            trainer.step(*batch)
    return steps


def test_proofs_come_at_steps_that_double_and_with_each_new_kind(monkeypatch):
    batches = [tuple(random(2, 4 + step % 3, 8)) for step in range(17)]
    batches[5] = batches[6] = BATCHES[0]
    assert proofs_in(monkeypatch, trainer_of(mlp(2), mse_loss), batches) == [1, 4, 6, 8, 16]
    assert proofs_in(monkeypatch, trainer_of(mlp(2), mse_loss, {"prove": False}), batches[:2]) == []


def test_one_stage_with_one_microbatch_has_nothing_to_prove(monkeypatch):
    trainer = make_trainer(mlp(), pipeline={"devices": ["cpu"]})
    assert proofs_in(monkeypatch, trainer, BATCHES) == []


def test_a_decision_survives_a_resume(tmp_path):
    """Only the first batch shows that it cannot be cut, and the cut decides dropout."""

    def forward(model, x, centre=False):
        hidden = nn.functional.dropout(model.first(x), 0.5)
        return model.last(hidden - centre * hidden.mean(0))

    def run(folder, *stops):
        batches = [({"x": x, "centre": not n}, y) for n, (x, y) in enumerate(BATCHES)]
        for steps in stops:
            trainer = trainer_of(TwoLayers(forward), mse_loss, output_dir=folder, save_every=1)
            trainer.fit(batches, steps)
        return trainer.pipe.state_dict()

    assert_identical(run(tmp_path / "resumed", 2, 4), run(tmp_path / "straight", 4))

"""Whatever the loss, the gradient is that of the whole batch, or the run is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, logsigmoid, mse_loss, normalize

import hvtrain
from tests.pool import Ranks, on_pool
from tests.proof.models import (
    Experts,
    TwoLayers,
    assert_trains_as_plain,
    random,
    trainer_of,
    warnings_said,
)
from tests.toys import assert_close, assert_identical, mlp

LENGTHS = torch.tensor([6, 6, 5, 1, 0, 0, 2, 3])
JOINED, ONE_PIECE = "joined outputs", "runs as one micro-batch"


def token_batches():
    """The third is the first with padding, and no proof is due then. One piece has no label."""
    labels = random(8, 6, 8, seed=9).argmax(-1)
    padded = labels.masked_fill(torch.arange(6) >= LENGTHS[:, None], -100)
    return [(random(8, 6, 8, seed=n), target) for n, target in enumerate([labels, labels, padded])]


def token_mean(logits, labels, **options):
    return cross_entropy(logits.mT, labels, **options)


def masked_mean(logits, labels):
    return token_mean(logits, labels, reduction="none").sum() / (labels >= 0).sum()


def contrastive(rows, others):
    return cross_entropy(5 * normalize(rows) @ normalize(others).T, torch.arange(len(rows)))


def preference(scores, reference):
    chosen, rejected = (scores - reference).sum(1).chunk(2)
    return -logsigmoid(chosen - rejected).mean()


WEIGHTS = torch.arange(1.0, 9.0)
COUNTED = {
    "tokens": token_mean,
    "scaled": lambda logits, labels: token_mean(logits, labels) / 4,
    "classes": lambda logits, labels: token_mean(logits, labels, weight=WEIGHTS),
    "smoothed": lambda logits, labels: token_mean(logits, labels, label_smoothing=0.1),
    "masked": masked_mean,
    "masked and scaled": lambda logits, labels: (
        0.5 * token_mean(logits, labels, reduction="none").sum(1).sum(0) / (labels >= 0).sum()
    ),
}
UNCOUNTED = {
    "sum": lambda logits, labels: token_mean(logits, labels, reduction="sum") / 50,
    "two terms": lambda logits, labels: token_mean(logits, labels) + logits.square().mean(),
    "selected": lambda logits, labels: logits[labels >= 0].square().mean(),
    "weighted first": lambda logits, labels: (
        token_mean(logits, labels, reduction="none") * (labels >= 0).sum().reciprocal()
    ).sum(),
    "root": lambda logits, _: logits.square().mean().sqrt(),
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_mean_over_tokens_is_exact_with_no_second_pass(name):
    assert assert_trains_as_plain(mlp(), COUNTED[name], token_batches()) == []


@pytest.mark.parametrize("name", UNCOUNTED)
def test_any_other_loss_gets_the_joined_outputs(name):
    [said] = assert_trains_as_plain(mlp(), UNCOUNTED[name], token_batches())
    assert JOINED in said


def test_a_selection_that_is_uneven_only_between_proofs_is_noticed():
    """No entry of the batch looks like padding, so only the loss's graph can tell."""

    def loss_fn(output, limits):
        return output[limits > 1].square().mean()

    batches = [(random(8, 8, seed=n), torch.full((8, 8), 2.0)) for n in range(3)]
    batches[2][1][:3] = 0.5
    assert_trains_as_plain(mlp(), loss_fn, batches)


def test_the_models_own_loss_keeps_its_weights_among_joined_outputs():
    def forward(model, x, labels):
        logits = model.last(model.first(x))
        return {"loss": token_mean(logits, labels), "rows": logits[:, 0]}

    def loss_fn(output, reference):
        return output["loss"] + preference(output["rows"], reference)

    batches = [({"x": x, "labels": labels}, x[:, 0]) for x, labels in token_batches()]
    [said] = assert_trains_as_plain(TwoLayers(forward), loss_fn, batches)
    assert JOINED in said


@on_pool(Ranks("mpi", 2, stages=2))
def test_pairs_are_kept_though_the_loss_is_at_first_the_same_under_every_cut(job):
    rows = random(8, 8)
    batches = [(rows, mlp()(rows).detach())] * 3
    said = assert_trains_as_plain(mlp(), preference, batches, {"microbatches": 2})
    assert len(said) == (job.rank == 0), said


def test_accumulated_batches_each_keep_their_own_pairs():
    plain, batches = mlp(), [(random(8, 8, seed=n), random(8, 8, seed=5 + n)) for n in range(2)]
    trainer = trainer_of(mlp(), preference, accumulate=2)
    result = [trainer.step(*batch) for batch in batches][-1]
    loss = sum(preference(plain(x), y) for x, y in batches) / 2
    loss.backward()
    assert_close(result.loss, loss.item())
    assert_close([p.grad for p in trainer.pipe.parameters()], [p.grad for p in plain.parameters()])


def test_a_loss_that_keeps_a_queue_sees_each_batch_once():
    class Queued:
        def __init__(self):
            self.keys, self.calls = random(4, 8), 0

        def __call__(self, rows, others):
            keys = torch.cat([others, self.keys])
            self.keys, self.calls = keys[:12], self.calls + 1
            return cross_entropy(rows @ keys.T, torch.arange(len(rows)))

    ours, batches = Queued(), [(random(8, 8, seed=n), random(8, 8, seed=5 + n)) for n in range(4)]
    assert_trains_as_plain(mlp(), ours, batches, plain_loss=Queued())
    assert ours.calls == 4


def own_preference(model, x, reference):
    return preference(model.last(model.first(x).tanh()), reference)


def test_a_models_own_loss_over_pairs_runs_in_one_piece_or_is_refused():
    model, x = TwoLayers(own_preference), random(8, 8)
    batch = {"x": x, "reference": model.last(model.first(x).tanh()).detach()}
    with pytest.raises(
        hvtrain.InputError, match=r"gradient for result 1 of 'last'.*microbatches=1"
    ):
        trainer_of(copy.deepcopy(model), pipeline={"microbatches": 2}).step(batch)
    pairs = {name: tensor.repeat(2, 1) for name, tensor in batch.items()}  # even in every piece
    [said] = assert_trains_as_plain(model, None, [(pairs, None), (batch, None)])
    assert ONE_PIECE in said


def test_a_balance_loss_is_taken_for_each_microbatch_only_if_those_were_chosen():
    batch = {"x": 3 * random(16, 8), "y": random(16, 8, seed=1)}
    [said] = assert_trains_as_plain(Experts(balance=1e-3), None, [(batch, None)])
    assert ONE_PIECE in said
    with warnings_said() as said:
        trainer_of(Experts(balance=1e-3), pipeline={"microbatches": 4}).step(batch)
    assert said == []


def test_a_loss_that_reads_the_model_is_not_given_joined_outputs():
    def forward(model, x):
        hidden = model.first(x)
        model.spread = hidden.var(0).mean()
        return model.last(hidden)

    model, plain, (x, y) = TwoLayers(forward), TwoLayers(forward), random(2, 8, 8)
    trainer = trainer_of(model, lambda output, y: mse_loss(output, y) + model.spread)
    trainer.step(x, y)
    (mse_loss(plain(x), y) + plain.spread).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def fail_once(module):
    def hook(*_):
        handle.remove()
        raise torch.OutOfMemoryError("CUDA out of memory.")

    handle = module.register_forward_hook(hook)


def test_a_retry_keeps_the_negatives():
    model = mlp()

    def batches():
        for step in range(4):
            if step == 2:
                fail_once(model[1][0])
            yield random(8, 8, seed=step), random(8, 8, seed=9)

    said = assert_trains_as_plain(model, contrastive, batches(), {"microbatches": 1})
    assert JOINED in said[-1]


def test_a_retry_that_would_cut_batch_norm_stops_before_the_update():
    model = nn.Sequential(*mlp(2), nn.BatchNorm1d(8))
    trainer = trainer_of(model, mse_loss)
    trainer.step(*random(2, 8, 8))
    before = trainer.pipe.state_dict()
    fail_once(model[1][0])
    with pytest.raises(hvtrain.TrainingFault, match=r"fits only in smaller micro-batches.*'2'"):
        trainer.step(*random(2, 8, 8))
    assert_identical(trainer.pipe.state_dict(), before)


@pytest.mark.parametrize(
    ("accuracy", "microbatches"), [(0.5, 1), (0.0, 1), (62.5, 4), (1.0, 4), (50.0, 4)]
)
def test_a_loss_with_its_accuracy_is_refused(accuracy, microbatches):
    def loss_fn(output, target):
        return mse_loss(output, target), torch.tensor(accuracy)

    trainer = trainer_of(mlp(), loss_fn, {"microbatches": microbatches})
    with pytest.raises(hvtrain.InputError, match="'accuracy': accuracy"):
        trainer.step(*random(2, 8, 8))
    assert_identical(trainer.pipe.state_dict(), mlp().state_dict())


def test_a_count_of_weights_goes_in_a_dict():
    def loss_fn(logits, labels):
        total = token_mean(logits, labels, weight=WEIGHTS / 7, reduction="sum")
        return {"loss": total, "count": (WEIGHTS / 7)[labels[labels >= 0]].sum()}

    said = assert_trains_as_plain(mlp(), loss_fn, token_batches(), plain_loss=COUNTED["classes"])
    assert said == []


def test_batches_without_labels_are_named_and_then_refused():
    trainer, (x, labels) = trainer_of(mlp(2), token_mean), token_batches()[0]
    with warnings_said() as said, pytest.raises(hvtrain.InputError, match=r"20 batches.*labels"):
        trainer.fit([(x, torch.full_like(labels, -100))], steps=30)
    assert ["labels" in message for message in said] == [True]

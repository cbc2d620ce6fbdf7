"""A model's own loss never holds its whole logits, and nothing else can tell."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import hvtrain
from hvtrain.pipeline.logits import cross_entropy, head, tables
from hvtrain.pipeline.logits.deferred import Deferred, Family, deferred_linear
from hvtrain.pipeline.proof import lending
from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.pipeline.split_backward import backward_inputs
from hvtrain.tensor_parallel.vocabulary import Vocabulary
from tests.pipeline.test_memory import PeakMemory
from tests.pool import Ranks, on_pool
from tests.proof.models import assert_trains_as_plain, trainer_of, warnings_said
from tests.toys import assert_close

zoo = pytest.importorskip("tests.zoo")

WORDS = 300


def defer_small_heads(monkeypatch):
    """Returns the families of logits that have been computed whole."""

    def compute(family):
        if not family.is_computed and any(member() is not None for member in family.members):
            computed.append(family)
        original(family)

    computed, original = [], Family.compute
    monkeypatch.setattr(Family, "compute", compute)
    monkeypatch.setattr(head, "LARGE_VOCABULARY", zoo.WORDS)
    monkeypatch.setattr(tables, "LARGE_TABLE", 0)
    monkeypatch.setattr(cross_entropy, "_is_worth_keeping", lambda formula: formula.shape[0] % 2)
    monkeypatch.setattr(cross_entropy, "_COLUMN_MULTIPLE", 16)
    return computed


@pytest.fixture
def computed(monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    return defer_small_heads(monkeypatch)


def count_rows(target, ignored):
    return int((target != ignored).sum())


def lazily(hidden, weight, bias=None):
    return deferred_linear(hidden, weight, bias, family=Family(count_rows, Vocabulary(len(weight))))


def flat_loss(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, WORDS), labels.reshape(-1), **options)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def edited_through_a_view(logits, labels):
    flat = logits.view(-1, WORDS)
    logits[..., 0] = -5.0
    return functional.cross_entropy(flat, labels.flatten())


def edited_after_a_copy(logits, labels):
    half = logits / 2
    logits.mul_(3)
    return flat_loss(half, labels) + flat_loss(logits, labels)


def shifted_and_then_needed(logits, labels):
    shifted = logits[:, :-1].contiguous().view(-1, WORDS)
    return flat_loss(shifted, labels[:, 1:]) + shifted.square().mean()


def unseen(logits, labels):
    """As TorchScript or an extension would use them."""
    with torch._C.DisableTorchFunction():
        logits.mul_(2)
    return flat_loss(logits, labels)


SHIFT = torch.linspace(-1, 1, WORDS)[None]
NEVER_COMPUTED = {
    "plain": flat_loss,
    "sum": lambda z, y: flat_loss(z, y, reduction="sum"),
    "by token": lambda z, y: flat_loss(z, y, reduction="none").square().sum(),
    "smoothed": lambda z, y: flat_loss(z, y, label_smoothing=0.1),
    "another index": lambda z, y: flat_loss(z, y.clamp(min=0), ignore_index=0),
    "capped": lambda z, y: flat_loss(torch.tanh(z / 3) * 3, y),
    "biased": lambda z, y: flat_loss(z + SHIFT, y),
    "shifted": lambda z, y: flat_loss(z[..., :-1, :].contiguous().float(), y[:, 1:]),
    "used twice": lambda z, y: flat_loss(z * z.sigmoid(), y) + flat_loss(z, y),
}
COMPUTED = {
    "weighted": lambda z, y: flat_loss(z, y, weight=SHIFT[0].abs()),
    "transposed": lambda z, y: functional.cross_entropy(z.mT, y),
    "some words": lambda z, y: functional.cross_entropy(z[0, :, :9], y[0].clamp(max=8)),
    "z-loss": lambda z, y: flat_loss(z, y) + z.logsumexp(-1).square().mean(),
    "scaled by row": lambda z, y: flat_loss(z * torch.arange(5.0)[:, None], y),
    "custom function": lambda z, y: flat_loss(Doubled.apply(z), y),
    "edited through a view": edited_through_a_view,
    "edited after a copy": edited_after_a_copy,
    "shifted and then needed": shifted_and_then_needed,
    "unseen": unseen,
}


def operands():
    torch.manual_seed(0)
    labels = torch.randint(WORDS, (2, 5))
    labels[0, :3] = -100
    tensors = torch.randn(2, 5, 8), torch.randn(WORDS, 8), torch.randn(WORDS)
    return [tensor.requires_grad_() for tensor in tensors], labels


@pytest.mark.parametrize("name", NEVER_COMPUTED | COMPUTED)
def test_whatever_is_done_with_them_gives_the_plain_result(name, computed):
    loss_of = (NEVER_COMPUTED | COMPUTED)[name]
    results = []
    for linear in (functional.linear, lazily):
        tensors, labels = operands()
        tensors[1].grad = torch.ones_like(tensors[1])
        (7 * (loss := loss_of(linear(*tensors), labels))).backward()
        results.append([loss, *(tensor.grad for tensor in tensors)])
    assert_close(*results, tolerance=1e-4)
    assert bool(computed) == (name in COMPUTED)


@pytest.mark.parametrize("twice", [False, True])
def test_asking_for_a_gradient_adds_nothing_to_the_weights(twice, computed):
    results = []
    for linear in (functional.linear, lazily):
        tensors, labels = operands()
        tensors[1].grad = torch.zeros_like(tensors[1])
        found = torch.autograd.grad(
            flat_loss(linear(*tensors), labels), tensors, create_graph=twice
        )
        assert not tensors[1].grad.any()
        if twice:
            found = torch.autograd.grad(found[0].square().sum(), tensors)
        results.append(found)
    assert_close(*results, tolerance=1e-4)


@pytest.mark.parametrize("rows", [6, 7], ids=["computed again", "kept"])
def test_the_backward_pass_can_be_divided(rows, computed):
    tensors, labels = operands()
    labels[1, 4] = 0 if rows == 7 else -100
    expected = torch.autograd.grad(flat_loss(functional.linear(*tensors), labels), tensors)
    finish = backward_inputs([flat_loss(lazily(*tensors), labels)], [None], tensors[:1])
    assert (tensors[1].grad is None) == (rows == 7)
    finish()
    assert_close([tensor.grad for tensor in tensors], list(expected))


def test_a_hook_on_a_table_gets_its_whole_gradient(computed):
    model, seen = zoo.llama(pad_token_id=3), []
    model.model.embed_tokens.weight.register_hook(seen.append)
    plain = zoo.llama(pad_token_id=3)
    pipe = hvtrain.Pipeline(model, ["cpu"])
    zoo.assert_follows_a_plain_loop(plain, pipe, zoo.tokens, steps=1)
    [found], expected = seen, plain.model.embed_tokens.weight.grad
    assert_close(found / found.norm(), expected / expected.norm())  # the count divides it later


def test_a_label_out_of_range_is_refused_and_no_label_gives_no_gradient(computed):
    tensors, labels = operands()
    with pytest.raises(IndexError, match=f"Target {WORDS} is out of bounds"):
        flat_loss(lazily(*tensors), labels.clamp(min=WORDS))
    loss = flat_loss(lazily(*tensors), labels.clamp(max=-100), reduction="sum")
    loss.backward()
    assert loss == 0
    assert not any(tensor.grad.any() for tensor in tensors)


def gemma2(**options):
    options |= {"head_dim": 8, "final_logit_softcapping": 2.0}
    return zoo._build("Gemma2ForCausalLM", **zoo.DECODER, **options)


def adapted_head():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(zoo.llama(), config)


MODELS = {
    "capped and tied": (lambda: gemma2(pad_token_id=3), zoo.tokens),
    "masked": (zoo.bert, zoo.masked_tokens),
    "with a final bias": (zoo.bart, zoo.pairs),
    "with LoRA": (adapted_head, zoo.tokens),
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_in_plain_pytorch(name, stages, computed):
    build, batch_of = MODELS[name]
    zoo.assert_follows_a_plain_loop(build(), hvtrain.Pipeline(build(), stages=stages), batch_of)
    assert computed == []


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_pool(Ranks("torchrun", 4, stages=2))
def test_every_schedule_trains_as_in_plain_pytorch(job, schedule, monkeypatch):
    computed = defer_small_heads(monkeypatch)
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", str(int(schedule == "zero-bubble")))  # it is slow
    pipe = hvtrain.Pipeline(gemma2(), schedule=schedule, recompute=schedule == "gpipe")
    zoo.assert_follows_a_plain_loop(gemma2(), pipe, zoo.tokens)
    assert computed == []


@on_pool(Ranks("torchrun", 4, stages=2))
def test_a_proof_borrows_only_the_rows_of_a_table_that_it_looks_up(job, monkeypatch):
    def fetch_rows(lender, place, rows):
        counts.append(len(rows))
        return original(lender, place, rows)

    counts, original = [], lending.Lending.fetch_rows
    defer_small_heads(monkeypatch)
    monkeypatch.setattr(lending.Lending, "fetch_rows", fetch_rows)
    monkeypatch.setattr(lending, "_CHUNK_BYTES", 1000)  # which ends within a row
    with warnings_said() as said:
        zoo.assert_follows_a_plain_loop(zoo.llama(), hvtrain.Pipeline(zoo.llama()), zoo.tokens, 1)
    assert said == []
    assert bool(counts) == (job.stage == 1)
    assert all(count < zoo.WORDS for count in counts)


@pytest.mark.parametrize("level", ["O1", "O2", "bf16"])
def test_half_precision_gives_the_gradients_that_whole_logits_do(level, computed, monkeypatch):
    def gradients():
        trainer = trainer_of(gemma2(), opt_level=level, loss_scale=1024)
        assert not trainer.step(zoo.tokens(0)).skipped
        return torch.cat([weight.grad.flatten().float() for weight in trainer.pipe.parameters()])

    found = gradients()
    assert computed == []
    monkeypatch.setattr(head, "LARGE_VOCABULARY", 10**9)
    assert (found - gradients()).norm() < 0.02 * found.norm()


def test_a_model_of_ones_own_is_served_too(computed):
    class Model(nn.Sequential):
        def forward(self, ids, labels):
            kinds.append(type(logits := super().forward(ids)))
            return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    model, kinds = Model(nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)), []
    batch = tuple(torch.randint(WORDS, (2, 3, 5)))
    assert_trains_as_plain(model, None, [(batch, None)], {"microbatches": 1})
    assert kinds[-2:] == [Deferred, torch.Tensor]  # hvtrain's call, and then the plain one
    assert computed == []


def test_logits_that_a_hook_keeps_are_those_from_before_the_update(computed):
    model, kept = zoo.llama(), []
    expected = copy.deepcopy(model)(**zoo.tokens(0)).logits
    model.register_forward_hook(lambda _module, _inputs, output: kept.append(output.logits))
    trainer_of(model, pipeline={"microbatches": 1}).step(zoo.tokens(0))
    assert_close(kept[-1].clone(), expected)


def test_a_nan_in_the_head_is_traced_to_it(computed):
    model = zoo.llama()
    nn.init.constant_(model.lm_head.weight[3], 3e38)
    with pytest.raises(hvtrain.TrainingFault) as caught:
        trainer_of(model, trace="off").step(zoo.tokens(0))
    assert caught.value.report["module"] == "lm_head"


def test_a_step_its_proof_and_an_evaluation_take_under_half_of_the_logits(monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    words, length = 16_000, 256
    sizes = zoo.DECODER | {"vocab_size": words, "hidden_size": 8, "num_hidden_layers": 1}
    model = zoo._build("LlamaForCausalLM", **sizes)
    ids = torch.randint(words, (2, length))
    batch = {"input_ids": ids, "labels": ids}
    trainer = trainer_of(model, pipeline={"microbatches": 2})
    with PeakMemory() as memory:
        trainer.step(batch)
        trainer.evaluate([batch])
    assert memory.peak < 0.5 * 4 * words * length

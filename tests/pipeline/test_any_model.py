"""Models that were not written to be split: each is right, or is refused."""

import copy
import random
from itertools import cycle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hvtrain
from hvtrain.job import current_job
from hvtrain.pipeline.schedule import SCHEDULES
from tests.faults import assert_fault, break_forward, fault_of, numbered_batch, unchecked
from tests.pool import Ranks, on_pool
from tests.toys import WIDTH, Oracle, assert_close, make_trainer, vector_batch

zoo = pytest.importorskip("tests.zoo")
COLLECTED = []
TWO_RANKS = Ranks("mpi", 2, stages=2)


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x, side_effect=None, found=None):
        hidden = super().forward(x)
        if side_effect:
            side_effect(self, hidden, found)
        return hidden.tanh()


class Model(nn.Module):
    """Its forward pass is one of the functions below."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.body = nn.ModuleList(Layer() for _ in range(4)), body
        self.calls, self.counts = 1, {"calls": 1}

    def forward(self, x):
        return self.body(self, x)

    def through(self, x, first=0, *arguments):
        for layer in self.layers[first:]:
            x = layer(x, *arguments)
        return x


def adds_to_a_list_that_it_is_given(model, x):
    found = {"losses": []}
    x = model.through(x, 0, lambda _, h, found: found["losses"].append(h.square()), found)
    return x + sum(found["losses"])


def keeps_losses_as_attributes(model, x):
    x = model.through(x, 0, lambda layer, h, _: setattr(layer, "loss", h.square()))
    return x + sum(vars(layer).pop("loss") for layer in model.layers)


def counts_in_a_global(model, x):
    COLLECTED.clear()
    return model.through(x, 0, lambda *_: COLLECTED.append(1)) * len(COLLECTED)


def branches_on_a_value(model, x):
    first = model.layers[0](x)
    factor = 2 if first.abs().sum().item() > 0 and first.isfinite().all() else 3
    return model.through(first[first[:, 0] > -9], 1) * factor


def skips_the_layer_that_the_split_names(model, x):
    return model.layers[3](model.layers[0](x))


def edits_a_skip_in_place(model, x):
    skip = model.layers[0](x) * 1
    skip += model.through(skip * 1, 1)
    return skip


def edits_a_view_of_a_skip(model, x):
    skip = model.layers[0](x) * 1
    view, result = skip[:, :2], model.through(skip * 1, 1)
    view.mul_(2)
    del view
    return result + skip


def edits_what_numpy_made(model, x):
    offset = torch.from_numpy(np.zeros(WIDTH, "f"))
    offset[0] = 5
    return model.through(x + offset) * 2


def edits_a_numpy_array(model, x):
    counts = torch.full([1], 3).numpy()
    counts -= 1
    return model.through(x) * int(counts[0])


def hooks_a_skip_later(model, x):
    skip = model.layers[0](x)
    result = model.through(skip * 2, 1)
    if skip.requires_grad:
        skip.register_hook(lambda gradient: gradient * 3)
    return result + skip


def uses_an_early_weight_again(model, x):
    return model.through(x) @ model.layers[0].weight


def counts_its_calls(model, x):
    x = model.through(x * model.counts["calls"])
    model.counts["calls"] += 1
    return x


def differentiates_within(model, x):
    with torch.enable_grad():
        first = model.layers[0](x)
        result = model.through(first * 2, 1) * first
        return result + torch.autograd.grad(result.sum(), first, create_graph=True)[0]


def checkpoints_each_layer(model, x):
    for layer in model.layers:
        x = checkpoint(layer, x, use_reentrant=False)
    return x


def checkpoints_closures_reentrantly(model, x):
    x = model.layers[0](x)
    for layer in model.layers[1:]:
        x = checkpoint((lambda own: lambda x: own(x))(layer), x, use_reentrant=True)
    return x


def checkpoints_across_the_cut(model, x):
    return checkpoint(model.through, x, use_reentrant=False)


def builds_a_module_and_drops_it(model, x):
    width = Layer().in_features  # which edits its new weights in place
    return model.through(x) * width


def catches_everything(model, x):
    try:
        return model.through(x)
    except BaseException:
        return x


# What a message must say where the forward pass is cut, and where it is not. None: it is right.
TRAPS = {
    adds_to_a_list_that_it_is_given: (None, None),
    keeps_losses_as_attributes: (None, None),
    counts_in_a_global: (None, None),
    branches_on_a_value: (None, None),
    skips_the_layer_that_the_split_names: (None, "never called 'layers.2'"),
    edits_a_skip_in_place: (None, None),
    builds_a_module_and_drops_it: (None, None),
    edits_a_view_of_a_skip: ("edits in place a tensor that shared", None),
    edits_what_numpy_made: ("edits in place a tensor that no torch call", None),
    hooks_a_skip_later: ("calls register_hook", None),
    uses_an_early_weight_again: ("'layers.0.weight'.*sample=", None),
    counts_its_calls: ("attribute 'counts'", None),
    differentiates_within: ("calls grad", "calls torch.autograd.grad"),
    checkpoints_each_layer: (None, None),
    checkpoints_closures_reentrantly: (None, None),
    checkpoints_across_the_cut: (
        "inside a function that torch.utils.checkpoint",
        "torch.utils.checkpoint",
    ),
    catches_everything: ("catches every exception", None),
}


def train_trap(body, **pipeline):
    oracle = Oracle(model := Model(body))
    trainer = make_trainer(model, pipeline={"split": ["layers.2"]} | pipeline)
    for step in range(3):  # a block is examined in the first, and trusted afterwards
        pairs = [vector_batch(step + n, 2 + n) for n in range(3)]
        assert_close(trainer.step(hvtrain.Microbatches(pairs)).loss, oracle.step(*pairs)[0])
        oracle.assert_same_gradients(trainer.pipe)


def is_right_or_refused(body, refusal, **pipeline):
    if refusal is None:
        train_trap(body, **pipeline)
    else:
        with pytest.raises(hvtrain.InputError, match=refusal):
            train_trap(body, **pipeline)


@pytest.mark.parametrize("body", TRAPS, ids=lambda body: body.__name__)
def test_a_trap_within_one_rank(body):
    is_right_or_refused(body, TRAPS[body][1])
    is_right_or_refused(body, TRAPS[body][0], schedule="zero-bubble")


def test_an_array_is_edited_once_however_many_stages_see_it():
    split = {"split": ["layers.1", "layers.3"], "devices": ["cpu"] * 3}
    train_trap(edits_a_numpy_array, schedule="zero-bubble", **split)


def test_every_stage_draws_the_same_python_random_numbers():
    def body(model, x):
        before = random.random() + np.random.random()
        return model.through(x * before) * 0 + x * before / before

    pipeline = {"split": ["layers.2"], "schedule": "zero-bubble"}
    inputs, state = vector_batch(0)[0], random.getstate()
    assert make_trainer(Model(body), pipeline=pipeline).step(inputs, inputs).loss < 1e-12
    assert random.getstate() == state


def follows_a_plain_loop(name, **pipeline):
    build, batch_of = zoo.ZOO[name]
    devices = ["cpu"] * (2 if current_job().stages == 1 else 1)
    pipe = hvtrain.Pipeline(build(), devices, microbatches=3, **pipeline)
    zoo.assert_follows_a_plain_loop(build(), pipe, batch_of)
    return pipe


@pytest.mark.parametrize("name", ["llama", "masked bert", "classifying bert", "t5"])
def test_the_models_own_loss_is_that_of_the_whole_padded_batch(name):
    follows_a_plain_loop(name)


def test_a_multiple_choice_model_that_defines_its_head_first():
    def choices(seed):
        text = zoo.tokens(seed)
        inputs = {key: text[key].view(3, 2, -1) for key in ("input_ids", "attention_mask")}
        return inputs | {"labels": torch.tensor([0, 1, 1])}

    plain = zoo.bert("CamembertForMultipleChoice")
    pipe = hvtrain.Pipeline(copy.deepcopy(plain), ["cpu"] * 2, schedule="zero-bubble")
    zoo.assert_follows_a_plain_loop(plain, pipe, choices)


def test_a_speech_model_that_defines_its_last_norm_first():
    sounds = torch.randn(2, 400, generator=torch.Generator().manual_seed(0))
    plain = zoo.wav2vec2().eval()
    pipe = hvtrain.Pipeline(copy.deepcopy(plain), ["cpu"] * 2, schedule="zero-bubble")
    assert_close(pipe(sounds).logits, plain(sounds).logits)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_sequence_with_a_scripted_layer():
    model = nn.Sequential(torch.jit.script(nn.Linear(WIDTH, WIDTH)), nn.Linear(WIDTH, WIDTH))
    expected = model(inputs := vector_batch(0)[0])
    with unchecked():
        assert_close(hvtrain.Pipeline(model, ["cpu"] * 2)(inputs), expected)


def test_a_model_without_labels_is_told_to_get_some():
    pipe = hvtrain.Pipeline(zoo.gpt2(), stages=2)
    trainer = hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters(), 0.1))
    with pytest.raises(hvtrain.InputError, match=r"returned no loss.*labels"):
        trainer.step({"input_ids": zoo.tokens(0)["input_ids"]})


@on_pool(TWO_RANKS)
def test_the_routers_loss_is_kept(job):
    """It is taken for each micro-batch, so the plain loop is too."""
    model = zoo.mixtral(output_router_logits=True, router_aux_loss_coef=0.5)
    oracle = Oracle(model, lambda output, count: (output.loss * count, count))
    trainer = make_trainer(model, lambda output, _: output.loss)
    batches = [zoo.tokens(seed) for seed in (0, 1)]
    pairs = [(batch, (batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    for _ in range(2):
        assert_close(trainer.step(hvtrain.Microbatches(pairs)).loss, oracle.step(*pairs)[0])
        oracle.assert_same_gradients(trainer.pipe)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return functional.gelu(self.inner(x))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


@unchecked()  # the race checker switches the compiler off
def runs_compiled(how, **pipeline):
    calls, job = [], current_job()

    def backend(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    torch.compiler.reset()
    oracle = Oracle(inner := Residual())
    model = torch.compile(inner, backend=backend) if how == "model" else inner
    for block in inner.blocks if how == "blocks" else ():
        block.compile(backend=backend)
    trainer = make_trainer(model, pipeline={"split": ["blocks.2"], "microbatches": 2} | pipeline)
    for step in range(3):
        calls.clear()
        batch = vector_batch(step)
        assert_close(trainer.step(*batch).loss, oracle.step(batch)[0])
    assert len(calls) == 2 * 4 // job.stages  # each block of each micro-batch
    break_forward(inner.blocks[3].inner, microbatch=1)
    report = fault_of(trainer.step, numbered_batch(0, 2))
    assert_fault(report, "nonfinite-forward", stage=1, microbatch=1)
    assert report["module"].removeprefix("_orig_mod.") == "blocks.3.inner"


@pytest.mark.parametrize("how", ["model", "blocks"])
def test_compiled_blocks_run_compiled_and_a_fault_is_still_located(how):
    runs_compiled(how)


def test_the_model_is_left_as_it_was_between_steps():
    pipe = follows_a_plain_loop("gpt2", schedule="zbv")
    kinds = [type(module) for module in pipe.model.modules()]
    assert kinds == [type(module) for module in zoo.gpt2().modules()]
    assert pipe.model.config.use_cache
    assert copy.deepcopy(pipe.model)(**zoo.tokens(0)).loss > 0


def follows_a_plain_loop_across_ranks(job, name, schedule):
    options = {"schedule": schedule, "recompute": list(zoo.ZOO).index(name) % 2 == 0}
    if job.stages * SCHEDULES[schedule].stages_per_worker > 4:
        if "checkpointed" in name:
            pytest.skip("a stage would begin within a checkpointed layer")
        # A stage begins within one of the four layers, where only a run shows the order.
        options["sample"] = zoo.ZOO[name][1](0)
    pipe = follows_a_plain_loop(name, **options)
    assert any(parameter.is_meta for parameter in pipe.model.parameters())


@on_pool(TWO_RANKS)
@pytest.mark.parametrize(("name", "schedule"), list(zip(zoo.ZOO, cycle(sorted(SCHEDULES)))))
def test_one_rank_per_stage(job, name, schedule):
    follows_a_plain_loop_across_ranks(job, name, schedule)


@pytest.mark.exhaustive
@on_pool(Ranks("torchrun", 4, stages=2), Ranks("gloo", 3, stages=3))
@pytest.mark.parametrize("name", zoo.ZOO)
@pytest.mark.parametrize("schedule", sorted(SCHEDULES))
def test_one_rank_per_stage_under_every_schedule(job, name, schedule):
    follows_a_plain_loop_across_ranks(job, name, schedule)


@on_pool(TWO_RANKS)
@pytest.mark.parametrize("body", TRAPS)
def test_a_trap_across_ranks(job, body):
    is_right_or_refused(body, TRAPS[body][0])


@on_pool(TWO_RANKS)
def test_a_sample_shows_that_a_weight_is_used_again(job):
    train_trap(uses_an_early_weight_again, sample=vector_batch(0)[0])


@on_pool(TWO_RANKS)
@pytest.mark.parametrize("how", ["model", "blocks"])
def test_compiled_blocks_across_ranks(job, how):
    runs_compiled(how)


def test_functional_dropout_between_blocks_is_the_same_under_every_schedule():
    def body(model, x):
        for layer in model.layers:
            x = x + functional.dropout(layer(x), 0.5)
        return x

    pipelines = ({"split": ["layers.2"], "schedule": name} for name in ("1f1b", "zero-bubble"))
    first, second = (
        make_trainer(Model(body), pipeline=p).step(*vector_batch(0)) for p in pipelines
    )
    assert_close((first.loss, first.grad_norm), (second.loss, second.grad_norm))

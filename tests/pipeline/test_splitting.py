import itertools
import random

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import hvtrain
from hvtrain import InputError, Pipeline
from hvtrain.pipeline.cutting import Cutting
from hvtrain.pipeline.partition.balance import UnitCost, balance, memory_bytes, total
from tests.toys import (
    LanguageModel,
    assert_close,
    assert_identical,
    make_trainer,
    mlp,
    text_batch,
    vector_batch,
)


def test_the_balance_is_the_best_of_all_contiguous_splits():
    draw = random.Random(0)
    for _ in range(200):
        count = draw.randint(1, 8)
        stages = draw.randint(1, count)
        costs = [UnitCost(*(draw.randint(0, 20) for _ in range(5))) for _ in range(count)]
        held, limit = list(range(stages, 0, -1)), draw.choice([None, 150, 250])

        def heaviest(starts, costs=costs, held=held, limit=limit):
            parts = [total(costs[a:b]) for a, b in itertools.pairwise([0, *starts, len(costs)])]
            fits = limit is None or all(map(lambda *a: memory_bytes(*a) <= limit, parts, held))
            return max(part.seconds for part in parts) if fits else float("inf")

        best = min(map(heaviest, itertools.combinations(range(1, count), stages - 1)))
        if best == float("inf"):
            with pytest.raises(InputError, match="memory_limit"):
                balance(costs, "time", held, limit)
        else:
            assert heaviest(balance(costs, "time", held, limit)) == best


class Clocked(nn.Linear):
    """Takes `ticks` on the test's own clock."""

    now = 0.0

    def __init__(self, ticks):
        super().__init__(8, 8)
        self.ticks = ticks

    def forward(self, x):
        Clocked.now += self.ticks
        return super().forward(x)


@pytest.mark.parametrize("unmodified", [False, True])
def test_balance_by_time_follows_the_clock_unless_memory_forbids(monkeypatch, unmodified):
    monkeypatch.setattr("hvtrain.pipeline.partition.profile.time.perf_counter", lambda: Clocked.now)

    def split(**options):
        model = nn.Sequential(*map(Clocked, [9, 1, 1, 1, 1, 1]))
        if unmodified:
            model.register_forward_hook(lambda *_: None)  # no longer a plain sequence
        before = {name: value.clone() for name, value in model.state_dict().items()}
        pipe = Pipeline(model, ["cpu", "cpu"], sample=vector_batch(0)[0], **options)
        assert_identical(pipe.state_dict(), before)
        return pipe.split

    assert split() == ["3"]
    assert split(balance="time") == ["1"]
    assert split(balance="time", memory_limit=5000) == ["2"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LanguageModel, {"split": ["block.2"]}, "nearest names are 'blocks.2'"),
        (LanguageModel, {"split": ["blocks.2.mlp"]}, "Choose from 'blocks.0', 'blocks.1'"),
        (LanguageModel, {"split": ["embed"]}, "cannot begin at 'embed'"),
        (LanguageModel, {"split": ["blocks.2", "blocks.1"]}, "does not run after"),
        (LanguageModel, {"split": "blocks.2"}, "must be a list"),
        (LanguageModel, {"split": ["head"], "devices": ["cpu"] * 3}, r"2 stage\(s\) for 3"),
        (LanguageModel, {"devices": "cpu"}, "must be a list, such as"),
        (LanguageModel, {"devices": ["gpu0"]}, "is not a device"),
        (LanguageModel, {"stages": 7}, "too few for 7 stages"),
        (LanguageModel, {"schedule": "zerobubble"}, "Did you mean 'zero-bubble'"),
        (LanguageModel, {"microbatches": 0}, "microbatches=0"),
        (LanguageModel, {"stages": 2, "recompute": [2]}, "stages below 2"),
        (LanguageModel, {"balance": "time"}, "needs sample="),
    ],
)
def test_bad_arguments_get_a_remedy(model, options, message):
    with pytest.raises(InputError, match=message):
        Pipeline(model(), **options)


def test_a_split_inside_a_layer_of_a_sequential_runs_its_own_forward():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), nn.Tanh())
    inputs = torch.randn(4, 3, 8)
    expected = model(inputs)
    assert_close(Pipeline(model, ["cpu", "cpu"], ["0.linear1"])(inputs), expected)


def test_batches_are_cut_along_the_examples_alone():
    inputs, target = text_batch(0, examples=5)
    inputs = {"position_ids": inputs["position_ids"], "ids": inputs["ids"], "task": "x"}
    parts = Cutting(inputs, target, 3).parts
    assert [(p.examples, len(p.inputs["ids"]), len(p.target)) for p in parts] == [
        (n, n, n) for n in (2, 2, 1)
    ]
    assert all(part.inputs["position_ids"] is inputs["position_ids"] for part in parts)
    assert [part.examples for part in Cutting(inputs, None, 9).parts] == [1] * 5
    assert len(Cutting((torch.ones(1, 4), torch.ones(4, 4)), torch.ones(1), 4).parts) == 1
    with pytest.raises(InputError, match="target's first dimension is 25"):
        _ = Cutting(inputs, target.flatten(), 2).parts
    with pytest.raises(InputError, match="one finite weight for each"):
        hvtrain.Microbatches([(inputs, target)], weights=[1, 2])


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_a_model_built_on_the_meta_device_must_be_loaded(tmp_path, name):
    state = mlp().state_dict()
    (save_file if name.endswith("tensors") else torch.save)(state, tmp_path / name)
    with torch.device("meta"):
        model = mlp()
    trainer = make_trainer(model)
    with pytest.raises(InputError, match="meta device"):
        trainer.step(*vector_batch(0))
    trainer.pipe.load_state_dict(tmp_path / name)
    assert_identical(trainer.pipe.state_dict(), state)
    assert trainer.step(*vector_batch(0)) == make_trainer(mlp()).step(*vector_batch(0))


def test_weights_that_do_not_fit_are_refused_before_any_is_loaded(tmp_path):
    pipe, other = Pipeline(mlp(), stages=2), mlp(seed=1).state_dict()
    with pytest.raises(InputError, match=r"shape \[3\] for '3.0.bias'"):
        pipe.load_state_dict(other | {"3.0.bias": torch.ones(3)})
    with pytest.raises(InputError, match=r"1 unexpected \(extra\)"):
        pipe.load_state_dict(other | {"extra": torch.ones(3)})
    torch.save(mlp(), tmp_path / "pickled.pt")
    with pytest.raises(InputError, match="more than a state dict"):
        pipe.load_state_dict(tmp_path / "pickled.pt")
    assert_identical(pipe.state_dict(), mlp().state_dict())

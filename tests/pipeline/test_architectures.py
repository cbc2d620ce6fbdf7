"""Each architecture and head of transformers trains on two ranks as it does in plain PyTorch."""

import random

import pytest
import torch

import hvtrain
from tests.pool import Ranks, on_pool

pytest.importorskip("tests.zoo")
architectures = pytest.importorskip("tests.architectures")

STEPS = 2  # blocks are examined in the first, and trusted in the second
RATE = 0.05
# Half of the image models cannot be shrunk, and are skipped.
SAMPLED = dict.fromkeys(architectures.HEADS, 2) | {"ImageClassification": 4}


def cases():
    """A seeded sample, and with --exhaustive the rest."""
    everything, draw = architectures.all_cases(), random.Random(0)
    sample = []
    for head, count in SAMPLED.items():
        of_head = sorted(case for case in everything if case[0] == head)
        sample += draw.sample(of_head, count)
    return [
        pytest.param(*case, marks=[] if case in sample else [pytest.mark.exhaustive])
        for case in everything
    ]


def plain_weights(head, folder, seed):
    """Before and after training."""
    torch.manual_seed(seed)
    model = architectures.auto_class(head).from_pretrained(folder, dtype=torch.float32)
    architectures.without_dropout(model).train()
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(**architectures.batch_for(head, step)).loss.backward()
        optimizer.step()
    return before, {name: weight.detach() for name, weight in model.named_parameters()}


def differing(before, expected, found):
    """The weights whose update is off by a thousandth of itself, or of a typical update."""
    updates = {name: (expected[name] - before[name]).norm() for name in before}
    typical = torch.stack(list(updates.values())).square().mean().sqrt()
    rounding = {name: 1e-6 * weight.norm() for name, weight in before.items()}
    return [
        name
        for name, update in updates.items()
        if not (found[name] - expected[name]).norm() <= 1e-3 * (update + typical) + rounding[name]
    ]


def oracle_for(head, model_type, folder):
    architectures.small_model(head, model_type).save_pretrained(folder)
    before, expected = plain_weights(head, folder, seed=1)
    if differing(before, expected, plain_weights(head, folder, seed=2)[1]):
        raise ValueError("two plain runs differ")
    return before, expected


@on_pool(Ranks("torchrun", 2, stages=2))
@pytest.mark.parametrize(("head", "model_type"), cases())
def test_an_architecture_trains_as_in_plain_pytorch(job, head, model_type, tmp_path, monkeypatch):
    assert_trains_as_in_plain_pytorch(job, head, model_type, tmp_path, monkeypatch)


@on_pool(
    Ranks("torchrun", 2, tensor_parallel=2, exhaustive=True),
    Ranks("torchrun", 4, stages=2, tensor_parallel=2, exhaustive=True),
)
@pytest.mark.parametrize(("head", "model_type"), architectures.all_cases())
def test_an_architecture_is_divided_among_tensor_ranks(
    job, head, model_type, tmp_path, monkeypatch
):
    if job.stages > 1 and head != "CausalLM":
        pytest.skip("the causal language models stand for all")
    monkeypatch.setattr("hvtrain.tensor_parallel.layers.LARGE_VOCABULARY", architectures.WORDS)
    monkeypatch.setattr("hvtrain.pipeline.logits.head.LARGE_VOCABULARY", architectures.WORDS)
    try:
        assert_trains_as_in_plain_pytorch(job, head, model_type, tmp_path, monkeypatch)
    except hvtrain.InputError as error:
        if "nothing that 2 tensor ranks can divide" not in str(error):
            raise
        pytest.skip("it is refused, since it has nothing to divide")


def assert_trains_as_in_plain_pytorch(job, head, model_type, tmp_path, monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    problem = None
    if job.rank == 0:
        try:
            before, expected = oracle_for(head, model_type, tmp_path)
        except Exception as error:
            problem = repr(error)[:200]
    if problem := job.gather(problem)[0]:
        pytest.skip(f"there is no small plain run to compare with: {problem}")
    pipe = hvtrain.Pipeline.from_pretrained(
        architectures.auto_class(head),
        tmp_path,
        model_options={"dtype": torch.float32},
        prepare=architectures.without_dropout,
    )
    trainer = hvtrain.Trainer(pipe, torch.optim.SGD([{"params": list(pipe.parameters())}], RATE))
    for step in range(STEPS):
        trainer.step(architectures.batch_for(head, step))
    found = pipe.state_dict()
    if job.rank == 0:
        wrong = differing(before, expected, found)
        assert not wrong, f"{len(wrong)} weights differ, such as {wrong[:3]}"

"""Healthy runs of different kinds of model, in which no finding may arise."""

import json
from functools import cache

import pytest
import torch

import hvtrain
from hvtrain.faults.findings import spike, stalled_parameter
from tests.launch import launch
from tests.pool import Ranks
from tests.prose import prose

zoo = pytest.importorskip("tests.zoo")
pytestmark = pytest.mark.timeout(1900)
STEPS = 2000
# Fifty steps past the longest window of any finding.
SHORT_STEPS = max(spike.WINDOW, stalled_parameter.PATIENCE) + 50
SHORT_RUNS = {("lora", "O0"), ("experts", "bf16"), ("resnet", "O2")}


@cache
def all_letters():
    return torch.tensor(list(prose().encode())) % zoo.WORDS


def text(seed):
    """Padded stretches of prose, by letters."""
    letters = all_letters()
    batch, generator = zoo.tokens(seed, rows=8, length=12), torch.Generator().manual_seed(seed)
    ids = letters.unfold(0, 12, 1)[torch.randint(len(letters) - 12, (8,), generator=generator)]
    return batch | {"input_ids": ids, "labels": ids.masked_fill(batch["labels"] < 0, -100)}


def digits(seed):
    from sklearn.datasets import load_digits

    if not hasattr(digits, "all"):
        digits.all = [torch.tensor(array) for array in load_digits(return_X_y=True)]
    chosen = torch.randint(1797, (16,), generator=torch.Generator().manual_seed(seed))
    images, labels = (tensor[chosen] for tensor in digits.all)
    return {"pixel_values": images.float().view(-1, 1, 8, 8) / 16, "labels": labels}


def gpt2_with_lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
    return get_peft_model(zoo.gpt2(), config)


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 10}
    return ResNetForImageClassification(ResNetConfig(num_channels=1, layer_type="basic", **sizes))


MODELS = {
    "lora": (gpt2_with_lora, text),
    "experts": (lambda: zoo.mixtral(output_router_logits=True), text),
    "resnet": (resnet, digits),
}


def cases():
    for name in MODELS:
        for level in ("O0", "O1", "O2", "bf16"):
            ranks = Ranks("mpi", 2) if level == "O0" else Ranks("alone", 1)
            case = f"{ranks}-{name}-{level}"
            if (name, level) in SHORT_RUNS:
                yield pytest.param(ranks, name, level, SHORT_STEPS, id=f"{case}-short")
            yield pytest.param(ranks, name, level, STEPS, id=case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("job", "name", "level", "steps"), list(cases()))
def test_no_finding_arises(job, name, level, steps, monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    build, batch_of = MODELS[name]
    pipe = hvtrain.Pipeline(build(), microbatches=2 if level == "O0" else 1)
    optimizer = torch.optim.AdamW([p for p in pipe.parameters() if p.requires_grad], 2e-3)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 150))
    # On CI's shared cores, one rank may really be slower than the other.
    on_finding = {"straggler": "ignore"} if steps == SHORT_STEPS else {}
    trainer = hvtrain.Trainer(pipe, optimizer, None, level, 1.0, warm_up, on_finding=on_finding)
    losses = []
    loader = (batch_of(job.replicas * step + job.replica) for step in range(steps))
    trainer.fit(loader, steps, lambda result: losses.append(result.loss))
    assert sum(losses[-50:]) < sum(losses[:50])
    assert not trainer.findings, [finding["message"] for finding in trainer.findings]


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "bf16"])
@pytest.mark.parametrize("task", ["demo", "pretrain"])
def test_no_finding_arises_in_uniter(task, level, tmp_path):
    command = ["demo"]
    if task == "pretrain":
        from tests.uniter.small_data import write_all

        write_all(tmp_path)
        command = ["train", "--config", tmp_path / "pretrain.json", "--learning_rate", 2e-3]
    flags = ["--output_dir", tmp_path / "out", "--num_train_steps", STEPS, "--valid_steps", 1000]
    flags += ["--opt_level", level, "--warmup_steps", 150]
    launcher, ranks = ("mpi", 2) if level == "O0" else ("alone", 1)
    unchecked = {"HVTRAIN_CHECK_STREAMS": "0"}
    launch(launcher, ranks, "-m", "hvtrain", *command, *flags, env=unchecked, timeout=1800)
    assert list(tmp_path.rglob(f"model_step_{STEPS}.pt"))
    assert [json.loads(p.read_text())["message"] for p in tmp_path.rglob("faults/*.json")] == []

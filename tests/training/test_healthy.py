"""Long healthy runs of different kinds of model, in which no finding may arise."""

import json

import pytest
import torch

import hvtrain
from tests.launch import ROOT, launch, on_ranks

zoo = pytest.importorskip("tests.zoo")
STEPS = 2000


def text(seed):
    """Padded stretches of the manual, by letters."""
    letters = torch.tensor(list((ROOT / "docs/architecture.md").read_bytes())) % zoo.WORDS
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


def train(name, level, steps):
    (build, batch_of), job = MODELS[name], hvtrain.init()
    pipe = hvtrain.Pipeline(build(), stages=2, microbatches=2)
    optimizer = torch.optim.AdamW([p for p in pipe.parameters() if p.requires_grad], 2e-3)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 150))
    trainer, losses = hvtrain.Trainer(pipe, optimizer, None, level, 1.0, warm_up), []
    loader = (batch_of(job.replicas * step + job.replica) for step in range(int(steps)))
    trainer.fit(loader, int(steps), lambda result: losses.append(result.loss))
    assert sum(losses[-50:]) < sum(losses[:50])
    assert [finding["message"] for finding in trainer.findings] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_no_finding_arises(name, level):
    launcher, ranks = ("mpi", 2) if level == "O0" else ("alone", 1)
    unchecked = {"HVTRAIN_CHECK_STREAMS": "0"}
    launch(launcher, ranks, *on_ranks(train, name, level, STEPS), env=unchecked, timeout=1800)


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "bf16"])
@pytest.mark.parametrize("job", ["demo", "pretrain"])
def test_no_finding_arises_in_uniter(job, level, tmp_path):
    command = ["demo"]
    if job == "pretrain":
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

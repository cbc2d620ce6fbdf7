"""Small models with something to divide, and plain PyTorch to compare them with."""

import copy

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.pipeline.logits import head
from hvtrain.tensor_parallel import layers

transformers = pytest.importorskip("transformers")

WORDS = 41  # which two ranks cannot share evenly
RATE = 0.1
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def usually(choices, *usual):
    """As parameters of a test, of which a plain run takes only the `usual`."""
    exhaustive = [pytest.mark.exhaustive]
    return [pytest.param(own, marks=[] if own in usual else exhaustive) for own in choices]


def language_model(kind="llama", **settings):
    """Its biases are not zero and its norms not one, for those would hide errors."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model.train()


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 16)
        self.dropout = nn.Dropout(dropout)
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        return x + self.dropout(self.down(self.dropout(self.up(self.norm(x)).tanh())))


def blocks(dropout=0.0):
    """A model that is not transformers', and starts quickly."""
    torch.manual_seed(0)
    return nn.Sequential(*(Block(dropout) for _ in range(4)))


def vectors(seed):
    return torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(seed)).unbind()


def trainer_of_blocks(model, pipeline=None, **options):
    pipe = hvtrain.Pipeline(model, sample=vectors(0)[0], microbatches=2, **pipeline or {})
    optimizer = torch.optim.SGD(pipe.parameters(), 0.01)
    return hvtrain.Trainer(pipe, optimizer, nn.functional.mse_loss, **options)


def divide_small_vocabularies(monkeypatch):
    monkeypatch.setattr(layers, "LARGE_VOCABULARY", 8)
    monkeypatch.setattr(head, "LARGE_VOCABULARY", 8)


def text(step, replica=0, replicas=1):
    """That replica's share of a batch of rows with different lengths."""
    generator = torch.Generator().manual_seed(step)
    mask = torch.arange(9) < torch.tensor([9, 5, 7, 9, 4, 8, 6, 9])[:, None]
    ids = torch.randint(3, WORDS, mask.shape, generator=generator) * mask
    batch = {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~mask, -100),
    }
    return {key: rows[replica::replicas] for key, rows in batch.items()}


def sgd(parameters):
    return torch.optim.SGD([{"params": list(parameters)}], RATE, momentum=0.9)


def plain_step(model, optimizer, step, grad_norm=None):
    optimizer.zero_grad()
    loss = model(**text(step)).loss
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), grad_norm or torch.inf)
    optimizer.step()
    return loss.item(), norm.item()


def assert_close(found, expected, name, tolerance=2e-4):
    error = (found.detach().cpu() - expected).norm()
    assert error <= tolerance * expected.norm() + 1e-6, f"{name} is off by {error}"


def assert_same_weights(state, plain, tolerance=2e-4):
    assert state.keys() == plain.state_dict().keys()
    for name, expected in plain.state_dict().items():
        assert state[name].shape == expected.shape, name
        assert_close(state[name], expected, name, tolerance)


def assert_trains_like_one_process(job, model, pipeline=None, steps=2, **options):
    """In each step's loss, norm and gradients, and in the weights at the end."""
    plain = copy.deepcopy(model)
    optimizer = sgd(plain.parameters())
    pipe = hvtrain.Pipeline(model, **pipeline or {})
    trainer = hvtrain.Trainer(pipe, sgd(pipe.parameters()), **options)
    keeps_gradients = not (options.get("shard_optimizer") or options.get("offload_optimizer"))
    for step in range(steps):
        loss, norm = plain_step(plain, optimizer, step, options.get("grad_norm"))
        result = trainer.step(text(step, job.replica, job.replicas))
        assert result.loss == pytest.approx(loss, rel=1e-4)
        assert result.grad_norm == pytest.approx(norm, rel=1e-4)
        for name, weight in pipe.named_parameters():
            if weight.requires_grad and keeps_gradients:
                expected = pipe.split_model.slices.part(weight, plain.get_parameter(name).grad)
                assert_close(weight.grad, expected, f"the gradient of {name}")
    assert_same_weights(pipe.state_dict(), plain)
    return trainer, plain


def share_held(pipe, part=".layers."):
    """Of the weights of this rank's stages that have `part` in their names."""
    weights = [weight for name, weight in pipe.named_parameters() if part in name]
    whole = sum(pipe.split_model.slices.whole_shape(weight).numel() for weight in weights)
    return sum(weight.numel() for weight in weights) / whole

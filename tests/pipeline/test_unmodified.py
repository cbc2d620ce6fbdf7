"""Models that know nothing of pipelines."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import hvtrain
from hvtrain.devices.simulated import SimulatedDevice
from hvtrain.pipeline.unmodified.relocation import retarget
from tests.toys import WIDTH, Oracle, assert_close, make_trainer, vector_batch

TEXT = {"vocab_size": 23, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def hugging_face(name):
    hf = pytest.importorskip("transformers")
    if name == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=3, n_head=2, **TEXT))
    if name == "bert":
        sizes = {"hidden_size": 8, "num_hidden_layers": 3, "intermediate_size": 12}
        return hf.BertForMaskedLM(hf.BertConfig(num_attention_heads=2, **sizes, **TEXT))
    if name == "t5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
        return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes, **TEXT))
    if name == "bart":
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 12}
        both = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
        config = hf.BartConfig(d_model=8, max_position_embeddings=16, **both, **TEXT)
        return hf.BartForConditionalGeneration(config)
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8, 8], "depths": [1, 2, 1]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inward, outward):
            convolution = nn.Conv2d(inward, outward, 3, padding=1)
            return nn.Sequential(convolution, nn.BatchNorm2d(outward), nn.ReLU(inplace=True))

        # Defined in another order than they run in.
        self.out = nn.Conv2d(4, 2, 1)
        self.up = nn.ModuleList([block(12, 6), block(10, 4)])
        self.down = nn.ModuleList([block(3, 4), block(4, 6)])
        self.middle = block(6, 6)

    def forward(self, pixel_values, labels):
        x, skips = pixel_values, []
        for down in self.down:
            skips.append(down(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for up in self.up:
            x = up(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], dim=1))
        logits = self.out(x).mean((2, 3))
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def batch_for(name, seed):
    torch.manual_seed(seed)
    if name in ("resnet", "unet"):
        inputs = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}
    else:
        ids = torch.randint(3, 23, (4, 5 + seed))
        mask = torch.ones_like(ids)
        mask[1, -2:] = 0
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.flip(1)}
    return inputs, torch.zeros(4)


def model_loss(output, _):
    return output["loss"]


@pytest.mark.parametrize(("stages", "recompute"), [(2, False), (3, False), (3, True)])
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "bart", "resnet", "unet"])
def test_gradients_match_the_unsplit_model(name, stages, recompute):
    torch.manual_seed(0)
    model = UNet() if name == "unet" else hugging_face(name)
    model.train(name in ("resnet", "unet"))  # batch norm on, dropout off
    oracle = Oracle(model, model_loss)
    pipeline = {"devices": ["cpu"] * stages, "microbatches": 2, "recompute": recompute}
    trainer = make_trainer(model, model_loss, pipeline)
    batches = [batch_for(name, step) for step in range(2)]
    for inputs, target in batches:
        trainer.step(inputs, target)
        halves = [({k: v[i : i + 2] for k, v in inputs.items()}, target[:2]) for i in (0, 2)]
        oracle.step(*halves)
        oracle.assert_same_gradients(trainer.pipe)
    oracle.assert_same_weights(trainer.pipe)
    held = trainer.pipe.split_model.placement.held.values()
    assert {weight.stage for weight in held} == set(range(stages))
    trainer.pipe.eval()
    assert_close(trainer.pipe(inputs)["logits"], oracle.model.eval()(**inputs)["logits"], "", 1e-4)


@pytest.mark.parametrize(
    ("name", "split", "copied"),
    [
        ("gpt2", ["transformer.h.1", "transformer.h.2"], ["transformer.wte.weight"]),
        ("t5", ["encoder.block.1", "decoder.block.1"], ["shared.weight"] * 2),
        ("unet", ["middle", "up.1"], []),
    ],
)
def test_only_tied_weights_are_copied_and_once_a_step(monkeypatch, name, split, copied):
    model = UNet() if name == "unet" else hugging_face(name)
    trainer = make_trainer(
        model, model_loss, {"devices": ["cpu"] * 3, "split": split, "microbatches": 2}
    )
    trainer.fit([batch_for(name, 0)], steps=2)  # these have trial passes too
    weights = {p.data_ptr(): name for name, p in model.named_parameters()}
    seen, copy_from = [], SimulatedDevice.copy_from

    def spy(device, tensor, source):
        seen.append(weights.get(tensor.data_ptr()))
        return copy_from(device, tensor, source)

    monkeypatch.setattr(SimulatedDevice, "copy_from", spy)
    trainer.step(*batch_for(name, 0))
    assert [name for name in seen if name] == copied


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Doubling(nn.Module):
    def forward(self, x):
        return Double.apply(x)


class Scripted(nn.Module):
    """Three stages, joined by whatever `script` does."""

    def __init__(self, script):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.doubling, self.script = Doubling(), script
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.script(self, x)


def in_place_on_a_skip(m, x):
    skip = m.a(x)
    skip += m.b(skip.tanh())
    return m.c(x) * skip


def in_place_through_a_view(m, x):
    whole = m.a(x)
    half = whole[:, :4]
    hidden = m.b(x)
    half.mul_(hidden[:, 4:])
    return m.c(whole) + whole


def filling_a_buffer_made_earlier(m, x):
    out = x.new_zeros(len(x), WIDTH)
    out[:, :2] = m.a(x)[:, :2]
    out[:, 2:5] = m.b(x)[:, :3]
    out[:, 5:] = m.c(x)[:, :3]
    return out


def counting_in_a_buffer(m, x):
    hidden = m.a(x) + 0 * m.calls
    hidden = m.c(m.b(hidden))
    m.calls += 1
    return hidden


def first_used_without_gradients(m, x):
    skip = m.a(x)
    hidden = m.b(x)
    with torch.no_grad():
        scale = skip.abs().amax(1, keepdim=True)
    return m.c(hidden * skip / scale)


def branching_on_the_data(m, x):
    hidden = m.a(x)
    if x[0, 0] > 0:
        return hidden
    return m.c(m.a(m.b(hidden)))


def custom_function_in_a_module(m, x):
    skip = m.a(x)
    return m.c(m.b(x)) + m.doubling(skip)


def a_weight_transposed_earlier(m, x):
    transposed = m.a.weight.t()
    return m.c(m.b(m.a(x)) @ transposed)


@pytest.mark.parametrize(
    "script",
    [
        in_place_on_a_skip,
        in_place_through_a_view,
        filling_a_buffer_made_earlier,
        counting_in_a_buffer,
        first_used_without_gradients,
        branching_on_the_data,
        custom_function_in_a_module,
        a_weight_transposed_earlier,
    ],
)
def test_awkward_forward_passes(script):
    model = Scripted(script)
    oracle = Oracle(model)
    trainer = make_trainer(model, pipeline={"devices": ["cpu"] * 3, "split": ["b", "c"]})
    for step in range(2):
        pairs = [vector_batch(10 * step + index, 3) for index in range(4)]
        for index, (inputs, _) in enumerate(pairs):
            inputs[0, 0] = (-1, 1)[index % 2]
        trainer.step(hvtrain.Microbatches(pairs))
        oracle.step(*pairs)
        oracle.assert_same_gradients(trainer.pipe)
    oracle.assert_same_weights(trainer.pipe)


def bare_custom_function(m, x):
    skip = m.a(x)
    return m.c(m.b(x)) + Double.apply(skip)


def in_place_through_a_detached_alias(m, x):
    skip = m.a(x)
    alias = skip.detach()
    hidden = m.b(x)
    alias.zero_()
    return m.c(hidden + skip)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (bare_custom_function, "custom autograd function"),
        (in_place_through_a_detached_alias, "detached alias"),
        (lambda m, x: m.b(m.c(m.a(x))), "'c' does not run after 'b'"),
        (lambda m, x: m.c(m.a(x)), "never called 'b'"),
    ],
)
def test_what_cannot_be_right_is_refused(script, message):
    trainer = make_trainer(Scripted(script), pipeline={"devices": ["cpu"] * 3, "split": ["b", "c"]})
    with pytest.raises(hvtrain.InputError, match=message):
        trainer.step(*vector_batch(0))


def test_the_model_stays_an_ordinary_module():
    model = UNet()
    make_trainer(model, model_loss, {"recompute": True, "microbatches": 2}).step(
        *batch_for("unet", 0)
    )
    inputs = batch_for("unet", 1)[0]
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert_close(twin(**inputs)["logits"], model(**inputs)["logits"])
    assert not any(m._forward_pre_hooks or "forward" in vars(m) for m in model.modules())


def test_a_device_remembered_from_an_earlier_stage_means_the_current_one():
    first, second, host = (torch.device(name) for name in ("cuda:0", "cuda:1", "cpu"))
    assert (retarget(first, second), retarget(host, second)) == (second, host)

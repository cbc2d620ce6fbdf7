"""What is divided, and what is refused. A plan needs only one process."""

import re
from contextlib import suppress
from fnmatch import fnmatch

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.comm.backends.base import Backend
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.progress import Progress
from hvtrain.pipeline.slicing import plan_slices
from hvtrain.tensor_parallel.hooks import RegionHooks
from hvtrain.weights.cut import Cut
from tests.tensor_parallel.models import Block, blocks, language_model, vectors, with_lora


def plan_of(model, ranks=2, sample=None):
    return plan_slices(model, None, sample, 1, ranks)


def cuts_of(model, ranks=2, sample=None):
    cuts = plan_of(model, ranks, sample).cuts(model)
    return {name: cuts[weight] for name, weight in model.named_parameters() if weight in cuts}


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2"])
def test_the_plan_is_the_one_that_transformers_lists(kind):
    with torch.device("meta"):
        model = language_model(kind)
    dims = {"colwise": 0, "rowwise": 1}
    listed = {
        f"model.{name}.weight": dims[style]
        for pattern, style in model.config.base_model_tp_plan.items()
        for name, _ in model.model.named_modules()
        if style in dims and fnmatch(name, pattern)
    }
    assert len(listed) == 4 * 7
    assert {name: cut.dim for name, cut in cuts_of(model).items()} == listed


def test_each_part_of_a_fused_projection_is_divided():
    cuts = cuts_of(language_model("phi3"))
    assert cuts["model.layers.0.self_attn.qkv_proj.weight"] == Cut(0, [32, 16, 16], 2)
    assert cuts["model.layers.0.mlp.gate_up_proj.weight"] == Cut(0, [48, 48], 2)


@pytest.mark.parametrize(
    ("kind", "settings", "ranks"),
    [("olmo2", {}, 2), ("llama", {"num_attention_heads": 8}, 4)],
    ids=["a norm across heads", "too few key-value heads"],
)
def test_an_attention_that_cannot_be_divided_stays_whole(kind, settings, ranks):
    model = language_model(kind, **settings)
    plan = plan_of(model, ranks)
    assert {region.row for region in plan.regions} == {"down_proj"}
    assert re.search(r"stay whole: .*model.layers.\*.self_attn.q_proj", plan.describe(model))


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_most_causal_language_models_are_divided_almost_wholly():
    architectures = pytest.importorskip("tests.architectures")
    shares = {}
    for head, kind in architectures.all_cases():
        if head != "CausalLM":
            continue
        try:
            model = architectures.small_model(head, kind)
            model(**architectures.batch_for(head, 0)).loss.backward()
        except Exception:  # there is no small model of this kind
            continue
        cuts = {}
        with suppress(hvtrain.InputError):  # which counts against it
            cuts = cuts_of(architectures.small_model(head, kind))  # as it is before any pass
        sizes = {n: w.numel() for n, w in model.named_parameters() if re.search(r"\.\d+\.", n)}
        held = sum(size / 2 if name in cuts else size for name, size in sizes.items())
        shares[kind] = held / sum(sizes.values()) if sizes else 1
    over = {kind: round(share, 2) for kind, share in shares.items() if share > 0.6}
    print(f"{len(shares) - len(over)} of {len(shares)} hold at most 60% of their blocks:", over)
    assert len(over) <= 0.2 * len(shares)


def test_an_adapter_that_is_not_in_use_is_divided_too():
    model = with_lora(language_model(num_hidden_layers=1))
    model.add_adapter("other", model.peft_config["default"])
    names = set(cuts_of(model))
    assert sum("default" in name for name in names) == 7
    assert {name.replace("default", "other") for name in names} <= names


class TwoSources(Block):
    """As an attention to a decoder's and an encoder's states with the same weights is."""

    def forward(self, x):
        return self.down(self.up(x) * self.up(self.norm(x)))


def test_a_layer_that_is_called_twice_in_a_region_is_entered_once_each_time():
    [_, region] = plan_of(nn.Sequential(Block(), TwoSources()), sample=vectors(0)[0]).regions
    assert (region.entries, region.is_unbroken) == (["up"], False)


def test_a_division_with_a_wrong_gradient_fails_its_trial(monkeypatch):
    monkeypatch.setattr(RegionHooks, "_shared", lambda _, value: value)
    with pytest.raises(hvtrain.InputError, match="nothing that 2 tensor ranks can divide"):
        plan_of(language_model(num_hidden_layers=1))


class Leaky(Block):
    def forward(self, x):
        hidden = self.up(x)
        return self.down(hidden) + hidden.mean(-1, keepdim=True)


def test_a_region_whose_values_are_used_elsewhere_stays_whole():
    model = nn.Sequential(Leaky(), Block())
    assert [region.scope for region in plan_of(model, sample=vectors(0)[0]).regions] == ["1"]


def test_a_model_with_nothing_to_divide_is_refused_with_other_layouts():
    model = language_model(hidden_size=36, intermediate_size=50, num_attention_heads=6)
    layouts = r"init\(stages=2, tensor_parallel=2\) or init\(stages=4\)"
    with pytest.raises(hvtrain.InputError, match=layouts):
        plan_of(model, 4)


def test_a_compiled_model_is_refused():
    model = blocks()
    model[0].compile(backend="eager")
    with pytest.raises(hvtrain.InputError, match=r"under torch\.compile"):
        plan_of(model, sample=vectors(0)[0])


def test_a_model_whose_inputs_are_unknown_is_refused():
    with pytest.raises(hvtrain.InputError, match="Pass the Pipeline sample="):
        plan_of(blocks())


def test_a_number_of_ranks_that_does_not_divide_is_refused_with_other_layouts():
    backend = Backend()
    backend.size = 6
    with pytest.raises(hvtrain.InputError, match=r"-np 4`.*init\(stages=1, tensor_parallel=2\)"):
        Mesh(backend, 2, Progress(), 2)

"""A loaded model trains in training mode, and a mode that the program chose is kept."""

import peft
import pytest
import torch
import transformers
from torch import nn

import hvtrain

IDS = torch.arange(12).view(2, 6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=16, num_hidden_layers=2, **sizes)
    path = tmp_path_factory.mktemp("bert")
    transformers.BertForMaskedLM(config).save_pretrained(path)
    return path


@pytest.fixture
def loaded(folder):
    return transformers.BertForMaskedLM.from_pretrained(folder)


class WithHead(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, **batch):
        return self.body(**batch).loss * self.scale


class HoldingBack(WithHead):
    def train(self, mode=True):
        super().train(mode)
        self.body.bert.embeddings.eval()
        return self


def trainer_of(pipe):
    return hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters()))


def resting(model):
    """The outermost modules that are in evaluation mode."""
    names = [name for name, module in model.named_modules() if not module.training]
    return [n for n in names if not n or n.rpartition(".")[0] not in names]


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2))


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora, WithHead])
def test_a_loaded_model_trains_with_dropout(loaded, wrap):
    dropped = []
    loaded.bert.embeddings.dropout.register_forward_hook(
        lambda _, __, output: dropped.append(bool((output == 0).any()))
    )
    pipe = hvtrain.Pipeline(wrap(loaded), prove=False)
    assert not loaded.bert.training  # a Pipeline alone may be for inference
    trainer_of(pipe).step({"input_ids": IDS, "labels": IDS})
    assert dropped[-1]
    assert resting(pipe.model) == []


def test_parts_of_a_loaded_model_and_a_prompt_tuned_one_train_too(loaded, folder):
    parts = nn.ModuleDict({"first": loaded.bert.embeddings, "layers": loaded.bert.encoder.layer})
    prompt = peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2)
    tuned = peft.get_peft_model(transformers.BertModel.from_pretrained(folder), prompt)
    for model in (WithHead(parts), tuned):
        trainer_of(hvtrain.Pipeline(model))
        assert resting(model) == []


def freezing_the_backbone(loaded):
    loaded.bert.requires_grad_(False)
    return loaded, ["bert"]


def freezing_all_but_a_head(loaded):
    return WithHead(loaded.requires_grad_(False)), ["body"]


def choosing_a_part(loaded):
    loaded.train().bert.eval()
    return WithHead(loaded), ["body.bert"]


def choosing_the_whole(loaded):
    return WithHead(loaded).eval(), [""]


def choosing_a_module_beside_it(loaded):
    model = WithHead(loaded)
    model.norm = nn.BatchNorm1d(2).eval()
    return model, ["norm"]


def overriding_train(loaded):
    return HoldingBack(loaded), ["body.bert.embeddings"]


def building_it_anew(loaded):
    config = transformers.BertConfig(vocab_size=16, hidden_size=12, num_hidden_layers=1)
    return type(loaded)(config).eval(), [""]


@pytest.mark.parametrize(
    "choose",
    [
        freezing_the_backbone,
        freezing_all_but_a_head,
        choosing_a_part,
        choosing_the_whole,
        choosing_a_module_beside_it,
        overriding_train,
        building_it_anew,
    ],
)
def test_a_choice_of_the_programs_is_kept(loaded, choose):
    model, expected = choose(loaded)
    trainer_of(hvtrain.Pipeline(model))
    assert resting(model) == expected


def test_so_is_one_that_is_made_in_prepare_or_later(loaded, folder):
    trainer_of(hvtrain.Pipeline(loaded).eval())
    assert resting(loaded) == [""]

    def prepare(model):
        model.bert.embeddings.eval()

    pipe = hvtrain.Pipeline.from_pretrained(type(loaded), folder, prepare=prepare)
    trainer = trainer_of(pipe)
    pipe.model.cls.eval()
    trainer.step({"input_ids": IDS, "labels": IDS})
    assert resting(pipe.model) == ["bert.embeddings", "cls"]

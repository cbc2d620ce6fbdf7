"""What `hvtrain check` says. `hvtrain train` refuses the same, before it loads a weight."""

import json
import shutil

import pytest

from hvtrain.files import read_settings
from hvtrain.finetune.options import FinetuneOptions, parse_options
from tests.cli.in_process import hvtrain_command
from tests.finetune.tiny import rows_of, write_rows
from tests.launch import ROOT

COMMANDS = ["check", "train"]


@pytest.fixture
def config(model, tmp_path, monkeypatch):
    """Its model's weights are damaged, so a command that loaded them would say so."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"damaged")
    write_rows(tmp_path / "chats.jsonl", rows_of("chats"))
    write_rows(tmp_path / "pairs.jsonl", rows_of("preferences"))
    write_rows(tmp_path / "long.jsonl", [{"text": "x" * 300}])
    keys = {"pretrained_model": "model", "train_file": "chats.jsonl", "output_dir": "run"}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    return tmp_path / "config.json"


def change(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def refusal(command, config, *flags):
    ran = hvtrain_command(command, "--config", config, *flags)
    assert ran.code == 2, ran
    assert not (config.parent / "run").exists()
    return ran.err


def test_check_says_what_would_be_trained(config):
    flags = ["--max_length", 30, "--batch_size", 2, "--epochs", 3, "--val_fraction", 0.2]
    ran = hvtrain_command("check", "--config", config, *flags, "--pipeline_stages", 2)
    assert ran.code == 0, ran
    assert "chats.jsonl: 6 rows of chats" in ran.out
    assert "are cut at max_length, 30 tokens" in ran.out
    assert "have no label within max_length" in ran.out
    assert "1 examples are held out" in ran.out
    assert not (config.parent / "run").exists()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora-rnak", 8], "Did you mean --lora_rank?"),
        (["--num_train_epochs", 1], "Did you mean --epochs?"),
        (["--load_in_4bit"], "add a lora_rank"),
        (["--learning_rate", "1e5"], "minus sign"),
        (["--lora_rank", 2, "--lora_targets", "q_proj", "vproj"], "'vproj', which is no layer"),
        (["--train_file", "null"], "needs train_file"),
        (["--train_file", "absent.csv"], "no file absent.csv"),
        (["--train_file", "long.jsonl"], "Set max_length to 256"),
        (["--train_file", "long.jsonl", "--max_length", 9, "--val_fraction", 0.1], "no row"),
        (["--val_file", "pairs.jsonl"], "pairs.jsonl, line 1 has the columns"),
        (["--pretrained_model", "./absent"], "Cannot open pretrained_model ./absent"),
        (["--output_dir", "model"], "is not empty"),
    ],
)
def test_bad_settings_are_refused(command, flags, message, config):
    assert message in refusal(command, config, *flags)


def test_a_split_that_the_model_lacks_is_refused(config):
    assert "layers.9" in refusal("check", config, "--pipeline_split", "model.layers.9")
    assert "99 stages" in refusal("check", config, "--pipeline_stages", 99)


@pytest.mark.parametrize("key", ["pretrained-model", "Pretrained_Model", "model_name_or_path"])
def test_a_misspelt_model_key_is_not_taken_for_a_config_of_uniter(key, config):
    config.write_text(config.read_text().replace("pretrained_model", key))
    assert "Did you mean pretrained_model?" in refusal("check", config)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("chat_template.jinja", "model has none"),
        ("tokenizer*", "tokenizer"),
        ("*.safetensors", "holds no weights"),
    ],
)
def test_a_model_that_lacks_a_file_is_refused(command, pattern, message, config):
    for path in (config.parent / "model").glob(pattern):
        path.unlink()
    assert message in refusal(command, config)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "not a causal language model"),
        ({"vocab_size": 100}, "knows only 100"),
    ],
)
def test_an_unsuitable_model_is_refused(keys, message, config):
    change(config.parent / "model/config.json", **keys)
    assert message in refusal("check", config)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_models_own_code_is_not_run(command, config):
    (config.parent / "model/own.py").write_text("open('it-ran', 'w').close()")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    change(config.parent / "model/config.json", model_type="own", auto_map=auto_map)
    assert "set trust_remote_code to true" in refusal(command, config)
    assert not (config.parent / "it-ran").exists()


@pytest.mark.parametrize("name", ["sft", "qlora", "dpo"])
def test_the_example_configs_are_valid_and_name_files_that_exist(name):
    options = parse_options(read_settings(ROOT / f"examples/configs/{name}.json"), {}, name)
    assert (ROOT / options.train_file).is_file()
    assert (ROOT / options.val_file).is_file()


def test_the_manual_names_every_key():
    manual = (ROOT / "docs/finetune.md").read_text()
    keys = FinetuneOptions.known_keys()
    assert [key for key in keys if f"`{key}`" not in manual and f'"{key}"' not in manual] == []

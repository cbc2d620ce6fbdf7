import json
from pathlib import Path

import pytest

from hvtrain import InputError
from hvtrain.config.flags import parse_flags, parse_mounts
from hvtrain.uniter.config.architecture import load_architecture
from hvtrain.uniter.config.loading import load_options
from hvtrain.uniter.config.options import OPTIONS_OF_TASK
from tests.launch import ROOT
from tests.uniter.small_data import VARIANTS, config_of, dump

CLEAN = config_of("vqa", Path("/données de test"))
TEXT = json.dumps(CLEAN, indent=2, ensure_ascii=False)


@pytest.fixture
def load(tmp_path):
    def load(changes=None, flags="", mounts=()):
        path = dump(tmp_path / "config.json", CLEAN | (changes or {}))
        return load_options(path, parse_flags(flags.split()), parse_mounts(mounts))

    return load


def test_the_task_is_inferred_from_the_keys(tmp_path):
    tasks = [load_options(dump(tmp_path / "c", config_of(v, tmp_path))).task for v in VARIANTS]
    assert list(dict.fromkeys(tasks)) == list(OPTIONS_OF_TASK)


def test_flags_override_the_file_which_overrides_the_defaults(load):
    options = load({"seed": 1, "fp16": True}, "--seed=2 --betas 0.8 0.9 --grad_norm -1 --pin-mem")
    assert (options.seed, options.betas, options.grad_norm) == (2, (0.8, 0.9), -1)
    assert (options.pin_mem, options.precision, options.lr_mul) == (True, "O2", 10)
    assert load({"fp16": True}, "--fp16 false").precision == "O0"
    assert load({"checkpoint": "a.pt"}, "--checkpoint null").checkpoint is None
    assert load(flags="--pipeline_split a b").pipeline_stages == 3


def test_mounts_replace_the_longest_whole_prefix(load):
    paths = {"val_txt_db": "/txt/a.db", "val_img_db": "/img/gt/x;/img/y", "checkpoint": "/txt2/a"}
    options = load(paths, mounts=["/txt=T", "/img/=I", "/img/gt=G"])
    assert [getattr(options, key) for key in paths] == ["T/a.db", "G/x;I/y", "/txt2/a"]


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("0.01", '"1e-2"').replace("176", "176.0").encode(),
    ],
    ids=["byte-order mark", "utf-16", "utf-16 without a mark", "crlf", "numbers respelt"],
)
def test_a_config_reads_the_same_however_it_was_saved(saved, load, tmp_path):
    (tmp_path / "saved.json").write_bytes(saved)
    assert load_options(tmp_path / "saved.json") == load()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (TEXT.encode("cp1252"), "Save it as UTF-8"),
        (TEXT[:-9].encode(), r"not valid JSON.* line \d+"),
        (b"", "not valid JSON"),
        (b"[]", "one JSON object"),
        (b'{"seed": 1, "seed": 2}', "'seed' appears more than once"),
        (b'{"a":' + b"[" * 50 + b"]" * 50 + b"}", "limit of 16 levels"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * (2**20 + 1), "limit of 1,048,576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_name_and_the_cause(saved, cause, tmp_path):
    (tmp_path / "saved.json").write_bytes(saved)
    with pytest.raises(InputError, match=rf"saved\.json.*{cause}"):
        load_options(tmp_path / "saved.json")


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"learing_rate": 1}, "", "Did you mean 'learning_rate'"),
        ({}, "--pipline_stages 2", "Did you mean --pipeline_stages"),
        ({}, "--mlp 2 --task vqa", "--mlp is not a flag of the vqa task"),
        ({"adv_training": True}, "", "adv_training belongs to VILLA"),
        ({"seed": True}, "", "config.json: seed is True"),
        ({"learning_rate": "fast"}, "", "learning_rate is 'fast'"),
        ({"learning_rate": float("nan")}, "", "learning_rate is nan"),
        ({}, "--num_train_steps 0", "--num_train_steps is '0'"),
        ({}, "--output_dir", "--output_dir is True"),
        ({}, "--seed 1 2", "takes one value"),
        ({}, "stray", "follows no flag"),
        ({"grad_norm": 0}, "", "-1 for no clipping"),
        ({"train_img_dbs": ["a", "b"]}, "", "same length"),
        ({"output_dir": None}, "", "needs output_dir"),
        ({}, "--task nlvr", "Did you mean 'nlvr2'"),
    ],
)
def test_a_bad_setting_is_named(changes, flags, message, load):
    with pytest.raises(InputError, match=message):
        load(changes, flags)


def test_a_key_that_the_original_would_ignore_only_warns(load, caplog):
    assert load({"comment": "second try", "margin": 0.1}) == load()
    assert "'comment'" in caplog.text
    assert "'margin'" in caplog.text


def test_architectures(tmp_path):
    assert load_architecture("/src/config/uniter-large.json").num_hidden_layers == 24
    own = dump(tmp_path / "uniter-large.json", {"vocab_size": 9, "model_type": "bert"})
    assert load_architecture(str(own)).num_hidden_layers == 12
    for values, message in [
        ({}, "vocab_size is missing"),
        ({"vocab_size": 9, "hiden_size": 8}, "Did you mean 'hidden_size'"),
        ({"vocab_size": 9, "hidden_size": 100}, "multiple of num_attention_heads"),
    ]:
        with pytest.raises(InputError, match=message):
            load_architecture(str(dump(own, values)))


@pytest.mark.parametrize(
    ("key", "names"),
    {
        "num_hidden_layers": "num_layers n_layer nLayers encoder_layers depth Num-Hidden-Layers",
        "num_attention_heads": "n_heads nhead num_heads encoder_attention_heads",
        "hidden_size": "d_model dim n_embd embed_dim hidden_dim",
        "intermediate_size": "d_ff n_inner dim_feedforward ffn_hidden_size mlp_dim",
        "max_position_embeddings": "n_positions max_seq_len",
        "hidden_dropout_prob": "dropout",
    }.items(),
)
def test_a_size_under_another_name_is_refused_even_beside_the_right_one(tmp_path, key, names):
    for name in names.split():
        for values in ({"vocab_size": 9}, load_architecture("uniter-base").as_json()):
            message = f"m.json: the key '{name}' is not read. Did you mean '{key}'"
            with pytest.raises(InputError, match=message):
                load_architecture(str(dump(tmp_path / "m.json", values | {name: 6})))


def test_a_bert_config_loads_without_complaint(tmp_path, caplog):
    large = load_architecture("uniter-large")
    sizes = {key: value for key, value in large.as_json().items() if "img" not in key}
    others = {
        **{"architectures": ["BertForMaskedLM"], "model_type": "bert", "directionality": "bidi"},
        **{"layer_norm_eps": 1e-12, "pad_token_id": 0, "position_embedding_type": "absolute"},
        **{"pooler_fc_size": 768, "pooler_num_attention_heads": 12, "pooler_num_fc_layers": 3},
        **{"pooler_size_per_head": 128, "classifier_dropout": None, "pruned_heads": {}},
        **{"num_labels": 2, "max_length": 20, "chunk_size_feed_forward": 0, "use_cache": True},
        **{"output_hidden_states": False, "id2label": {"0": "a"}, "num_layers": 24},
    }
    assert load_architecture(str(dump(tmp_path / "config.json", sizes | others))) == large
    assert not caplog.records


def test_the_examples_have_a_base_and_a_large_config_for_each_task():
    found = set()
    for path in (ROOT / "examples/configs").glob("*-*.json"):
        options = load_options(path)
        assert json.loads(path.read_text()).keys() <= set(options.known_keys())
        found.add((options.task, load_architecture(options.architecture).hidden_size))
    assert found == {(task, width) for task in OPTIONS_OF_TASK for width in (768, 1024)}


def test_the_manual_names_every_key():
    manual = (ROOT / "docs/uniter.md").read_text()
    keys = {key for schema in OPTIONS_OF_TASK.values() for key in schema.known_keys()}
    assert not {key for key in keys if f"`{key}`" not in manual}

"""A whole run: its log, its held-out figures, its folder, and going on after a kill."""

import json
import os
import re
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers

from hvtrain import InputError
from hvtrain.checkpoint.run_folder import list_checkpoints
from tests.finetune.runs import load, train_and_record, validations_of, weights_of
from tests.finetune.tiny import QUESTIONS, options_for, rows_of, user, write_rows
from tests.launch import ROOT, RunningJob, launch, on_ranks


def loss_on(network, tokenizer, rows):
    """By plain transformers, over the tokens between the template's generation tags."""
    total = 0
    count = 0
    for row in rows:
        chat = tokenizer.apply_chat_template(
            row["messages"], return_assistant_tokens_mask=True, return_tensors="pt"
        )
        labels = chat["input_ids"].masked_fill(chat["assistant_masks"] == 0, -100)
        total += (
            network(chat["input_ids"], labels=labels).loss.item() * chat["assistant_masks"].sum()
        )
        count += chat["assistant_masks"].sum()
    return float(total / count)


def answer_of(network, tokenizer, messages, length):
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = network.generate(**prompt, max_new_tokens=length, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def small_run(model, folder, form="chats", **keys):
    data = write_rows(folder / "data.jsonl", rows_of(form))
    defaults = {"output_dir": folder / "run", "batch_size": 4, "epochs": 2, "samples": 0}
    return options_for(model, data, **defaults | {"learning_rate": 1e-2} | keys)


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({}, 1e-5),
        pytest.param({"lora_rank": 4}, 1e-5, marks=pytest.mark.exhaustive),
        ({"lora_rank": 4, "load_in_4bit": True}, 1e-2),
    ],
    ids=["full", "lora", "qlora"],
)
def test_the_exported_model_has_the_held_out_loss_and_the_samples_of_the_log(
    keys, tolerance, model, pool, tmp_path
):
    held_out = rows_of("chats")[:5]
    val_file = write_rows(tmp_path / "val.jsonl", held_out)
    shown = {"valid_steps": 3, "samples": 2, "sample_length": 3}
    options = small_run(model, tmp_path, val_file=val_file, pipeline_stages=2, **shown, **keys)
    assert len(pool("mpi", 2).run(train_and_record, options, stages=2)[0]) == 4

    losses = {step: found["valid/loss"] for step, found in validations_of(tmp_path / "run").items()}
    assert list(losses) == ["0", "3", "4"]
    assert losses["4"] < losses["0"] - 0.1
    tuned = load(tmp_path / "run/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert loss_on(tuned, tokenizer, held_out) == pytest.approx(losses["4"], rel=tolerance)
    assert not hasattr(tuned, "peft_config")
    assert (tmp_path / "run/adapter/adapter_config.json").exists() == bool(keys)
    assert len({path.stat().st_mode for path in (tmp_path / "run").glob("[am]*/*")}) == 1
    samples = re.findall(r"sample: .* -> (.*)", (tmp_path / "run/log/log.txt").read_text())
    assert len(samples) == 6
    if "load_in_4bit" not in keys:
        answers = [answer_of(tuned, tokenizer, [user(asked)], 3) for asked, _ in QUESTIONS[:2]]
        assert samples[-2:] == list(map(repr, answers))


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_dpo_reports_how_often_the_chosen_answer_has_gained(lora_rank, model, pool, tmp_path):
    keys = {"val_file": tmp_path / "data.jsonl", "samples": 1, "sample_length": 2}
    options = small_run(
        model, tmp_path, "preferences", lora_rank=lora_rank, pipeline_stages=2, **keys
    )
    pool("mpi", 2).run(train_and_record, options, stages=2)
    before, after = validations_of(tmp_path / "run").values()
    assert before["valid/loss"] == pytest.approx(0.693147, abs=1e-5)
    assert after["valid/loss"] < 0.66
    assert after["valid/accuracy"] > 0.6
    assert (tmp_path / "run/log/log.txt").read_text().count("sample: ") == 2


@pytest.mark.parametrize(
    ("form", "keys"),
    [("chats", {}), pytest.param("preferences", {"lora_rank": 4}, marks=pytest.mark.exhaustive)],
)
def test_tensor_ranks_give_the_model_of_one_process(form, keys, model, pool, tmp_path):
    options = small_run(model, tmp_path, form, epochs=1, samples=1, valid_steps=2, **keys)
    train_and_record(options)
    layout = {"tensor_parallel": 2, "output_dir": str(tmp_path / "divided")}
    pool("mpi", 2).run(train_and_record, options.model_copy(update=layout))
    assert "Each of 2 tensor ranks holds" in (tmp_path / "divided/log/log.txt").read_text()
    whole, divided = (load(tmp_path / f"{run}/model").state_dict() for run in ("run", "divided"))
    torch.testing.assert_close(divided, whole, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_rank": 4, "lora_dropout": 0.2, "load_in_4bit": True},
        pytest.param({"pipeline_stages": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=["qlora", "full"],
)
def test_gradient_checkpointing_runs_each_layer_again_and_changes_no_bit(
    keys, model, tmp_path, monkeypatch
):
    def counted(self, *args, **kwargs):
        passes[-1] += torch.is_grad_enabled()
        return forward(self, *args, **kwargs)

    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", counted)
    passes, steps = [], []
    for checkpoints in (False, True):
        passes.append(0)
        own = {"gradient_checkpointing": checkpoints, "output_dir": tmp_path / str(checkpoints)}
        steps.append(train_and_record(small_run(model, tmp_path, epochs=1, **own | keys)))
    assert steps[0] == steps[1]
    assert passes[1] - passes[0] >= 4 * len(steps[0])  # it has four layers


def test_no_kernel_is_fetched_for_bitsandbytes(model):
    pytest.importorskip("kernels")
    if not find_spec("bitsandbytes") or "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("only bitsandbytes on a processor with bfloat16 would fetch one")
    launch("alone", 1, *on_ranks(build_and_watch_the_hub, model))


def build_and_watch_the_hub(model):
    import kernels

    from hvtrain.finetune.model import build_skeleton
    from hvtrain.finetune.options import FinetuneOptions

    fetched = []
    kernels.get_kernel = lambda name, **_: fetched.append(name)
    build_skeleton(FinetuneOptions(pretrained_model=model, lora_rank=4, load_in_4bit=True), "O0")
    assert fetched == []


def test_a_folder_holds_one_run(model, tmp_path):
    options = small_run(model, tmp_path, epochs=1, pipeline_stages=2)
    assert len(train_and_record(options)) == 2
    assert train_and_record(options.model_copy(update={"pipeline_stages": 1})) == []
    with pytest.raises(InputError, match="batch_size was 4, now 2"):
        train_and_record(options.model_copy(update={"batch_size": 2}))
    write_rows(tmp_path / "data.jsonl", rows_of("chats")[::-1])
    with pytest.raises(InputError, match="train_file gives other examples"):
        train_and_record(options)


def test_a_run_that_never_trained_may_be_given_other_settings(model, tmp_path):
    failing = small_run(model, tmp_path, pipeline_split=["model.layers.9"])
    with pytest.raises(InputError, match=r"layers\.9"):
        train_and_record(failing)
    assert len(train_and_record(small_run(model, tmp_path, batch_size=6, epochs=1))) == 1


class Interruption(BaseException):
    pass


def test_a_broken_run_goes_on_to_the_weights_of_a_whole_one(model, tmp_path, monkeypatch):
    keys = {"lora_rank": 4, "lora_dropout": 0.2, "save_every": 1}
    train_and_record(small_run(model, tmp_path, output_dir=tmp_path / "whole", **keys))
    options = small_run(model, tmp_path, **keys)

    def show(_, step, *others):
        if step == 2:
            raise Interruption

    with monkeypatch.context() as patch, pytest.raises(Interruption):
        patch.setattr("hvtrain.monitoring.monitor.Monitor._show", show)
        train_and_record(options)
    assert len(train_and_record(options)) == 3
    whole, resumed = (weights_of(load(tmp_path / name / "model")) for name in ("whole", "run"))
    assert torch.equal(whole, resumed)


@pytest.mark.exhaustive
def test_a_killed_job_goes_on_under_another_layout(model, tmp_path):
    keys = {"lora_rank": 4, "epochs": 20, "save_every": 3, "learning_rate": 1e-3}
    train_and_record(small_run(model, tmp_path, output_dir=tmp_path / "whole", **keys))
    config = tmp_path / "config.json"
    config.write_text(json.dumps(small_run(model, tmp_path, **keys).as_json()))
    command = ["-m", "hvtrain", "train", "--config", config]
    with RunningJob("mpi", 2, [*command, "--pipeline_stages", 2]) as job:
        job.wait_until(lambda: list_checkpoints(tmp_path / "run"))
        for pid in job.pids():
            os.kill(pid, signal.SIGKILL)
    assert not (tmp_path / "run/model").exists()
    assert "resumed from" in launch("torchrun", 2, *command).output
    whole, resumed = (weights_of(load(tmp_path / name / "model")) for name in ("whole", "run"))
    assert (whole - resumed).norm() < 1e-3 * (whole - weights_of(load(model))).norm()


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", ["sft", "qlora", "dpo"])
def test_each_example_config_tunes_the_real_model(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    flags = ["--config", f"examples/configs/{name}.json", "--output_dir", tmp_path / "run"]
    command = ["-m", "hvtrain", "train", *flags, "--pipeline_stages", 2]
    launch("torchrun", 2, *command, timeout=1500, env={"HVTRAIN_CHECK_STREAMS": "0"})
    first, *_, last = validations_of(tmp_path / "run").values()
    assert last["valid/loss"] < first["valid/loss"] / 2
    assert load(tmp_path / "run/model").config.model_type == "llama"

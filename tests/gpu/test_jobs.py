"""Whole jobs as users start them, against a plain loop on the CPU."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import hvtrain
from hvtrain.cli.install_horovod import proof
from hvtrain.monitoring.monitor import Monitor
from hvtrain.pipeline.batches import call
from hvtrain.pipeline.channels.device import DeviceChannel
from hvtrain.uniter.commands.preflight import open_data
from hvtrain.uniter.commands.train import train
from hvtrain.uniter.data.corpus import Shard
from hvtrain.uniter.optim import build_optimizer, build_scheduler
from hvtrain.uniter.tasks.registry import make_task
from tests.cuda import standin
from tests.gpu.cards import channel_kinds, needs_the_stand_in, own_reads
from tests.launch import ROOT, launch
from tests.prose import prose
from tests.uniter.small_data import ARCHITECTURE, dump, options_of, write_all

pytestmark = [pytest.mark.gpu, needs_the_stand_in]

MODEL = "distilbert/distilgpt2"
BATCH_SIZE = 4
LENGTH = 16
STEPS_AN_EPOCH = 3
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # for the CPU's tensors, which compute the cards' values


def watch_steps(monkeypatch):
    """Returns a list that fills with each step's trainer, batches, result and reads."""
    steps = []
    update = hvtrain.Trainer._update

    def watched(trainer, loaded):
        with standin.counting_reads() as reads:
            result = update(trainer, loaded)
        if result is not None:
            steps.append((trainer, loaded, result, own_reads(reads)))
        return result

    monkeypatch.setattr(hvtrain.Trainer, "_update", watched)
    return steps


def run_the_example(*arguments):
    """Each step's loss and reads, by its number."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        steps = watch_steps(monkeypatch)
        monkeypatch.setattr(sys, "argv", ["finetune_causal_lm.py", *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples/finetune_causal_lm.py"), run_name="__main__")
    assert channel_kinds(steps[0][0]) == {DeviceChannel}
    return {result.step: (result.loss, reads) for _, _, result, reads in steps}


def without_dropout(folder):
    """The real model's files. Dropout would draw other masks than the plain loop's."""
    from huggingface_hub import snapshot_download

    try:
        snapshot = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    folder.mkdir()
    for path in Path(snapshot).iterdir():
        if path.name == "config.json":
            rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | rates))
        else:
            (folder / path.name).symlink_to(path)
    return folder


def plain_fine_tune(folder, lines, epochs):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    loader = hvtrain.init().loader(
        lines, 2 * BATCH_SIZE, True, generator=torch.Generator().manual_seed(0)
    )
    losses = []
    for _ in range(epochs):
        for texts in loader:
            sizes = {"padding": True, "truncation": True, "max_length": LENGTH}
            batch = tokenizer(texts, return_tensors="pt", **sizes)
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            loss = model(**batch, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses


@pytest.mark.timeout(900)
def test_the_example_fine_tunes_a_real_model_on_two_replicas_of_two_stages(pool, tmp_path):
    """It begins under horovodrun, and is resumed by other processes under torchrun."""
    model = without_dropout(tmp_path / "model")
    words = prose().split()
    lines = [" ".join(words[20 * n :][: 6 + n % 9]) for n in range(2 * BATCH_SIZE * STEPS_AN_EPOCH)]
    text = tmp_path / "text.txt"
    text.write_text("\n".join(lines))
    arguments = [text, "--model", model, "--output_dir", tmp_path / "run", "--stages", 2]
    arguments += ["--batch_size", 2 * BATCH_SIZE, "--length", LENGTH]

    pool.close()  # this job needs 10 GB, beside whatever other workers hold
    ranks = [{}, {}, {}, {}]
    for epochs, launcher in enumerate(["mpi", "torchrun"], start=1):
        job = pool(launcher, 4, HUGE_PAGES)
        results = job.run(run_the_example, *arguments, "--epochs", epochs, stages=2, timeout=400)
        job.close()  # its ranks now hold gigabytes
        for steps, result in zip(ranks, results, strict=True):
            assert len(result) == STEPS_AN_EPOCH
            steps |= result

    expected = plain_fine_tune(model, lines, epochs=2)
    for steps in ranks:
        losses, reads = zip(*(steps[number] for number in range(1, 7)), strict=True)
        assert losses == pytest.approx(expected, abs=1e-3)
        assert (reads[2], reads[4], reads[5]) == (1, 1, 1)  # the others prove the split
    assert (tmp_path / "run/model/config.json").exists()
    shutil.rmtree(tmp_path / "run")


def plain_uniter_losses(options, batches, results):
    task = make_task(options, Shard(0, 1))
    model = task.build_model()
    optimizer = build_optimizer(model.named_parameters(), options, task.head_multiplier)
    scheduler = build_scheduler(optimizer, options)
    objective = open_data(task, 2**30).loader.sources[0].objective
    losses = []
    for [(batch, _)], result in zip(batches, results, strict=True):
        loss = sum(
            weight * objective.loss(call(model, inputs), target)
            for (inputs, target), weight in zip(batch.pairs, batch.weights, strict=True)
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), options.grad_norm)
        if not result.skipped:  # the first loss scales are too high, on purpose
            optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_uniter_learns_vqa_from_its_config_in_float16_on_two_cards(tmp_path, monkeypatch):
    def stop_after_eight_steps(_monitor, result, *_):
        if result.step == 7:
            (tmp_path / "runs/vqa/STOP").touch()

    write_all(tmp_path)
    flags = {"fp16": True, "pipeline_stages": 2, "dropout": 0, "n_workers": 1, "pin_mem": True}
    dump(tmp_path / "model.json", ARCHITECTURE | {"initializer_range": 0.02})  # as UNITER's own
    options = options_of(tmp_path, "vqa", num_train_steps=12, learning_rate=1e-3, **flags)
    steps = watch_steps(monkeypatch)
    monkeypatch.setattr(Monitor, "step", stop_after_eight_steps)
    with pytest.raises(SystemExit):
        train(options)
    train(options)

    trainers, batches, results, reads = zip(*steps, strict=True)
    assert [str(device) for device in trainers[-1].pipe.devices] == ["cuda:0", "cuda:1"]
    assert next(trainers[-1].pipe.parameters()).dtype == torch.float16
    assert [result.step for result in results] == list(range(1, 13))
    expected = plain_uniter_losses(options, batches, results)
    assert not any(result.skipped for result in results[6:])
    assert [result.loss for result in results] == pytest.approx(expected, abs=1e-3)
    assert expected[-1] < expected[0] - 0.5
    assert {*reads[5:7], *reads[9:]} == {2}  # the others overflow, or prove the split


def test_the_doctor_examines_every_card_and_horovods_nccl():
    ended = launch("gloo", 2, "-m", "hvtrain", "doctor")
    assert "4 of Stand-in" in ended.output
    assert "12 of 12 routes" in ended.output
    assert "cuda values over 2 ranks is exact" in ended.output


def test_the_installers_check_of_horovod_sums_on_the_cards():
    assert "The allreduce on cuda is right." in launch("gloo", 2, proof.__file__, "Gloo").output

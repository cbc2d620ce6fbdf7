import csv
import json
import math
import pickle
import re
import shutil
from functools import cache
from pathlib import Path

import lmdb
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hvtrain import InputError
from hvtrain.monitoring.logs import log_to_terminal
from hvtrain.monitoring.monitor import Monitor
from hvtrain.uniter.commands.infer import infer
from hvtrain.uniter.commands.preflight import open_data
from hvtrain.uniter.commands.run_folder import RunFolder
from hvtrain.uniter.commands.train import train
from hvtrain.uniter.config.inference import load_inference
from hvtrain.uniter.config.loading import load_options
from hvtrain.uniter.model.network import PooledHead
from tests.faults import unchecked
from tests.launch import launch, on_ranks
from tests.toys import assert_identical
from tests.uniter.small_data import IMAGES, TEXTS, VARIANTS, dump, options_of, task_of

UNCHECKED = {"HVTRAIN_CHECK_STREAMS": "0"}
ALL_IDS = {str(n) for n in range(TEXTS)}


def read(path):
    return json.loads(path.read_text())


def last_validation(run):
    record = read(run / "log/run.json")
    assert record["finished"]
    *_, scalars = record["validations"].values()
    return {name: value for name, value in scalars.items() if "ex_per_s" not in name}


def train_and_predict(data, variant, folder, **flags):
    flags |= {"pipeline_stages": 2}
    options = options_of(data, variant, output_dir=str(folder), dropout=0, **flags)
    with unchecked():
        train(options)
        if not variant.startswith("pretrain"):
            request = {"txt_db": options.val_txt_db, "img_db": options.val_img_db, "n_workers": 0}
            request |= {"checkpoint": "best" if options.task == "re" else "3", "save_logits": True}
            infer(load_inference(request | flags | {"output_dir": options.output_dir}))


def train_and_predict_aloud(*arguments, **flags):
    log_to_terminal()
    train_and_predict(*arguments, **flags)


@pytest.fixture(scope="module")
def runs(data, pool, tmp_path_factory):
    """`runs(variant)` is the folder of that task's run, as two replicas of two stages."""

    @cache
    def run(variant):
        folder = tmp_path_factory.mktemp(variant)
        pool("mpi", 2).run(train_and_predict_aloud, data, variant, folder)
        return folder

    return run


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_task_trains_validates_and_saves_under_horovodrun(variant, runs, data):
    record = read(runs(variant) / "log/run.json")
    assert (record["engine"], record["replicas"], record["stages"]) == ("horovod", 2, 2)
    scalars = last_validation(runs(variant))
    assert scalars
    assert all(map(math.isfinite, scalars.values()))
    initial = task_of(data, variant).build_model().state_dict()
    saved = torch.load(min((runs(variant) / "ckpt").glob("*.pt")), weights_only=True)
    assert saved.keys() == initial.keys()
    assert all(
        not torch.equal(saved[name], initial[name])
        for name in saved
        if "dense.w" in name and "layer" in name
    )


def test_the_files_and_scalars_have_the_originals_names(runs):
    expected = {
        "vqa": "ckpt/ans2label.json ckpt/model_step_3.pt results/results_3_rank1.json",
        "ve": "ckpt/ans2label.pkl results/val_results_3_rank0.json log/model.json",
        "nlvr2-paired": "results/test_results_3_rank1.csv results.csv",
        "itm-hard": "ckpt/model_step_3_final.pt scores.json config.json",
        "re": "ckpt/model_epoch_1.pt ckpt/model_epoch_best.pt ckpt/model_epoch_3_final.pt",
        "re-rank": "results/results_3_rank0_final.json",
        "vcr": "results/results_3_final_qa_qar_rank1.json results_val/results_3_all.json",
    }
    assert not [
        (v, n)
        for v, names in expected.items()
        for n in names.split()
        if not (runs(v) / n).is_file()
    ]
    for variant, tags in {
        "vqa": "lr loss grad_norm valid/loss valid/acc valid/ex_per_s",
        "ve": "valid/val_acc valid/test_loss",
        "itm": "valid/recall_5 eval/val_r_mean",
        "itm-hard": "valid/img_r1 valid/txt_r_mean",
        "vcr": "valid/acc_qar valid/vcr_qa_loss",
        "pretrain": "loss/mlm_toy valid_mrc_toy/mrc_toy_acc valid_itm_toy/itm_toy_valid/ot_pos",
    }.items():
        written = EventAccumulator(str(runs(variant) / "log")).Reload().Tags()["scalars"]
        assert set(tags.split()) <= set(written)
    line = r"\d\d/\d\d/\d{4} [\d:]{8} - INFO - __main__ -   validation finished in \d+ seconds"
    assert re.search(line, (runs("vqa") / "log/log.txt").read_text())


def test_inference_covers_every_example_and_agrees_with_validation(runs):
    validated = read(runs("vqa") / "results/results_3_rank0.json")
    validated |= read(runs("vqa") / "results/results_3_rank1.json")
    inferred = read(runs("vqa") / "results_test/results_3_all.json")
    assert {str(result["question_id"]): result["answer"] for result in inferred} == validated
    with np.load(runs("vqa") / "results_test/logits_3_all.npz") as logits:
        assert {key: f"answer {logits[key].argmax()}" for key in ALL_IDS} == validated

    scores, texts, images = pickle.loads((runs("itm") / "results.bin").read_bytes())
    assert (scores.shape, set(texts), len(images)) == ((TEXTS, IMAGES), ALL_IDS, IMAGES)
    recall = read(runs("itm") / "scores.json")["r_mean"]
    assert recall == pytest.approx(last_validation(runs("itm"))["eval/val_r_mean"])

    header, *rows = csv.reader((runs("vcr") / "results_val/results_3_all.csv").read_text().split())
    assert (len(header), header[-1]) == (21, "rationale_conditioned_on_a3_3")
    right = [np.argmax([*map(float, row[1:5])]) == int(row[0]) % 4 for row in rows]
    assert np.mean(right) == pytest.approx(last_validation(runs("vcr"))["valid/acc_qa"])

    boxes = read(runs("re-rank") / "results_test/results_best_re_on_re_coco_gt_all.json")
    best = max(
        v["valid/acc"] for v in read(runs("re-rank") / "log/run.json")["validations"].values()
    )
    assert np.mean([box["pred_box"] == box["tgt_box"] for box in boxes]) == pytest.approx(best)


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_rank_per_stage_gives_what_stages_in_one_process_give(variant, pool, data, tmp_path):
    apart, inside = tmp_path / "apart", tmp_path / "inside"
    pool("gloo", 2).run(train_and_predict_aloud, data, variant, apart, pipeline_executor="process")
    train_and_predict(data, variant, inside)
    assert last_validation(apart) == pytest.approx(last_validation(inside), 1e-3, 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", VARIANTS)
def test_so_do_two_replicas_with_one_rank_per_stage(variant, runs, pool, data, tmp_path):
    pool("mpi", 4).run(train_and_predict, data, variant, tmp_path, pipeline_executor="process")
    assert last_validation(tmp_path) == pytest.approx(last_validation(runs(variant)), 1e-3, 1e-5)


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("pretrain", {"fp16": True, "pipeline_recompute": True, "num_train_steps": 6}),
        ("nlvr2-paired-attn", {"opt_level": "bf16", "pipeline_schedule": "zero-bubble"}),
        ("itm-hard", {"opt_level": "O1", "pipeline_schedule": "interleaved", "num_train_steps": 2}),
    ],
)
def test_precisions_and_schedules_train_under_the_race_checker(variant, flags, data, tmp_path):
    flags |= {"pipeline_stages": 2, "pipeline_microbatches": 2, "output_dir": str(tmp_path)}
    train(options_of(data, variant, **flags))
    assert all(map(math.isfinite, last_validation(tmp_path).values()))


def test_an_output_folder_belongs_to_one_run(data, tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    train(options_of(data, "ve", output_dir=str(tmp_path)))
    before = files()
    train(options_of(data, "ve", output_dir=str(tmp_path), pipeline_stages=2))
    with pytest.raises(InputError, match="another run: seed was 42, now 1"):
        train(options_of(data, "ve", output_dir=str(tmp_path), seed=1))
    with pytest.raises(InputError, match="is not empty"):
        train(options_of(data, "ve", output_dir=str(tmp_path / "ckpt")))
    assert files() == before
    dump(tmp_path / "log/run.json", {"finished": False})
    train(options_of(data, "ve", output_dir=str(tmp_path)))
    assert last_validation(tmp_path)


def test_a_run_that_began_in_the_meantime_keeps_its_settings(data, tmp_path):
    tasks = [task_of(data, "ve", output_dir=str(tmp_path), seed=seed) for seed in (1, 2)]
    first, second = RunFolder(tmp_path), RunFolder(tmp_path)
    second.require_usable(tasks[1])
    first.start(tasks[0], {})
    with pytest.raises(InputError, match="holds another run"):
        second.start(tasks[1], {})
    assert read(tmp_path / "log/hps.json")["seed"] == 1


def test_inference_takes_unlabelled_data_and_names_the_saved_steps(runs, data, tmp_path):
    flags = {"txt_db": str(data / "unlabelled_nlvr2.db"), "img_db": str(data / "images")}
    flags |= {"train_dir": str(runs("nlvr2-paired")), "output_dir": str(tmp_path), "fp16": True}
    with pytest.raises(InputError, match=r"'4' is neither .* \(it has: 3\)"):
        load_inference(flags | {"ckpt": "4"})
    assert infer(load_inference(flags | {"ckpt": "3", "n_workers": 1})) == [{}]
    verdicts = dict(csv.reader((tmp_path / "results.csv").read_text().split()))
    assert verdicts.keys() == ALL_IDS
    assert set(verdicts.values()) <= {"True", "False"}


def test_zero_shot_retrieval_needs_no_run_and_spares_a_users_config(runs, data, tmp_path):
    flags = {"txt_db": str(data / "captions.db"), "img_db": str(data / "images"), "n_workers": 0}
    flags |= {
        "checkpoint": str(runs("pretrain") / "ckpt/model_step_12.pt"),
        "max_bb": 5,
        "min_bb": 2,
    }
    flags |= {"model_config": str(data / "model.json"), "output_dir": str(tmp_path)}
    mine = dump(tmp_path / "config.json", "mine")
    with pytest.raises(InputError, match="would replace"):
        infer(load_inference(flags))
    mine.unlink()
    infer(load_inference(flags))
    assert 0.5 < read(tmp_path / "scores.json")["img_r10"] <= 1  # chance is 10 in 12


def test_bad_input_on_one_rank_ends_all_ranks_before_anything_is_written(data, tmp_path):
    # Of 61 texts in batches of 31, rank 0's share fills one batch and rank 1's does not.
    open_data(task_of(data, "itm", replicas=2, train_batch_size=31))
    flags = ["--config", data / "itm.json", "--train_batch_size", 31, "--output_dir", tmp_path]
    ended = launch("mpi", 2, "-m", "hvtrain", "train", *flags, check=False)
    assert ended.returncode == 2
    assert "replica 1 has 30 examples" in ended.output
    assert "Traceback" not in ended.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "key", ["train_txt_db", pytest.param("val_txt_db", marks=pytest.mark.exhaustive)]
)
def test_a_record_that_is_found_damaged_in_mid_run_ends_all_ranks(key, data, tmp_path):
    copy = shutil.copytree(data / "ve.db", tmp_path / "copy.db")
    flags = {key: str(copy), "val_batch_size": 88, "train_batch_size": 88, "num_train_steps": 30}
    run_data = open_data(
        task_of(data, "ve", replica=1, replicas=2, **flags | {key: str(data / "ve.db")})
    )
    # Only the first batch is tried before training starts, so spoil a later one of rank 1's.
    if key == "val_txt_db":
        source, order = run_data.validation[0], run_data.validation[0].epoch([42])[1]
    else:
        source, order = run_data.loader.sources[0], run_data.loader.epoch(0, 0)[1]
    text_id = source.examples.parts[0].corpus.ids[order.keys[0]]
    with lmdb.open(str(copy)) as environment, environment.begin(write=True) as transaction:
        transaction.put(text_id.encode(), b"not lz4")
    config = dump(tmp_path / "config.json", read(data / "ve.json") | flags)
    command = ["-m", "hvtrain", "train", "--config", config, "--output_dir", tmp_path / "run"]
    ended = launch("mpi", 2, *command, check=False, env=UNCHECKED, timeout=60)
    assert ended.returncode == 2, ended.output
    assert "effective batch" in ended.output
    assert f"Entry '{text_id}' of {copy} is damaged" in ended.output


def run_out_of_memory_while_scoring(config, folder):
    def full(*_):
        raise torch.OutOfMemoryError("full")

    PooledHead.forward = full  # only the last stage calls it
    flags = {"output_dir": folder, "pipeline_stages": 2, "pipeline_executor": "process"}
    train(load_options(Path(config), flags))


def test_a_stage_that_fails_to_score_negatives_is_named_at_once(data, tmp_path):
    job = on_ranks(run_out_of_memory_while_scoring, data / "itm-hard.json", tmp_path)
    ended = launch("mpi", 2, *job, check=False, env=UNCHECKED, timeout=90)
    (report,) = map(read, tmp_path.glob("faults/*.json"))
    assert (report["kind"], report["ranks"]) == ("out-of-memory", [1]), ended.output


def test_a_stopped_run_resumes_to_the_bits_of_an_unbroken_one(data, tmp_path, caplog):
    caplog.set_level("INFO", "hvtrain")

    def final_weights(folder):
        return torch.load(folder / "ckpt/model_step_12.pt", weights_only=True)

    flags = {"pipeline_stages": 2, "dropout": 0.3, "valid_steps": 6}
    unbroken, stopped = tmp_path / "unbroken", tmp_path / "stopped"
    train(options_of(data, "pretrain", output_dir=str(unbroken), **flags))
    step = Monitor.step

    def ask_to_stop(monitor, result, *rest):
        if result.step == 4:
            (stopped / "STOP").touch()
        step(monitor, result, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Monitor, "step", ask_to_stop)
        train(options_of(data, "pretrain", output_dir=str(stopped), **flags))
    assert [path.name for path in (stopped / "checkpoints").iterdir()] == ["step-00000005"]
    train(options_of(data, "pretrain", output_dir=str(stopped), **flags))
    assert "resumed from" in (stopped / "log/log.txt").read_text()
    assert_identical(final_weights(stopped), final_weights(unbroken))

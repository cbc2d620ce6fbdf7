"""Train a small UNITER on the digit questions, by the same path as any other config."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvtrain.errors import InputError
from hvtrain.files import write_json
from hvtrain.uniter.commands import digits
from hvtrain.uniter.commands.infer import infer
from hvtrain.uniter.commands.ranks import join_job
from hvtrain.uniter.commands.run_folder import RunFolder
from hvtrain.uniter.commands.train import train
from hvtrain.uniter.config.inference import load_inference
from hvtrain.uniter.config.loading import load_options, refuse_unknown_flags
from hvtrain.uniter.config.options import Runtime, VqaOptions

logger = logging.getLogger(__name__)

_SUMMARY_VERSION = 1
_MARKER = "digits-model.json"
_ARCHITECTURE = {
    "vocab_size": len(digits.WORDS),
    "img_dim": digits.PIXELS,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "max_position_embeddings": 16,
    "initializer_range": 0.1,  # at BERT's 0.02, a model this narrow stays at chance
}
_TRAINING = {
    "task": "vqa",
    "conf_th": digits.RULE.conf_th,
    "num_bb": digits.RULE.num_bb,
    "train_batch_size": 768,
    "val_batch_size": 3072,
    "gradient_accumulation_steps": 1,
    "optim": "adamw",
    "learning_rate": 4e-3,
    "lr_mul": 1.0,
    "warmup_steps": 50,
    "num_train_steps": 500,
    "valid_steps": 100,
    "dropout": 0.0,
    "n_workers": 0,
    "pipeline_stages": 2,
    "pipeline_microbatches": 2,
}


def demo(folder: Path, flags: Mapping[str, Any]) -> None:
    folder = folder.absolute()
    data = folder / "data"
    config = folder / "config.json"
    refuse_unknown_flags(flags, VqaOptions.known_keys(), "hvtrain demo")
    asked = VqaOptions.parse(_TRAINING | dict(flags), "the demo", flags)
    job = join_job(asked)
    # Each host needs the files, and hosts may or may not share a file system: take turns.
    local_ranks = job.gather(job.local_rank)
    first_of_each_host = [rank for rank, local in enumerate(local_ranks) if local == 0]
    for rank in first_of_each_host:
        with job.mesh.world.together():
            if job.rank == rank and not (config.is_file() and (folder / _MARKER).is_file()):
                _prepare(folder)
    with job.mesh.world.together():  # so that a refusal on one rank ends them all
        options = load_options(config, flags)
    train(options)

    run = RunFolder(Path(options.output_dir))
    record = job.gather(run.record())[0]  # rank 0's, since only its host need have the file
    if not record["finished"]:
        return
    runtime = {
        key: value for key, value in options.as_json().items() if key in Runtime.known_keys()
    }
    request = {
        "txt_db": str(data / "shuffled.db"),
        "img_db": str(data / "images"),
        "output_dir": str(run.path),
        "checkpoint": str(options.num_train_steps),
    }
    with job.mesh.world.together():
        inference = load_inference(request | runtime)
    logger.info("as a control, the same questions about other images; this should score about 10%")
    shuffled = infer(inference)
    with job.mesh.world.together():
        if job.rank == 0:
            accuracy = record["validations"][str(options.num_train_steps)]["valid/acc"]
            _summarise(folder / "summary.json", accuracy, shuffled[0]["valid/acc"], record)


def _prepare(folder: Path) -> None:
    data = folder / "data"
    if (folder / _MARKER).is_file():
        shutil.rmtree(data, ignore_errors=True)  # an earlier demo was stopped while writing it
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Choose a new --output_dir.")
    write_json(folder / _MARKER, _ARCHITECTURE, indent=2)
    logger.info("writing questions about handwritten digits to %s", data)
    digits.write_databases(data)
    paths = {
        "model_config": str(folder / _MARKER),
        "output_dir": str(folder / "run"),
        "train_txt_dbs": [str(data / "train.db")],
        "train_img_dbs": [str(data / "images")],
        "val_txt_db": str(data / "val.db"),
        "val_img_db": str(data / "images"),
        "ans2label": str(data / "ans2label.json"),
    }
    write_json(folder / "config.json", _TRAINING | paths, indent=2)


def _summarise(path: Path, accuracy: float, shuffled: float, record: Mapping[str, Any]) -> None:
    summary = {"version": _SUMMARY_VERSION, "accuracy": accuracy, "shuffled_accuracy": shuffled}
    write_json(path, summary | {key: record[key] for key in ("engine", "replicas", "stages")}, 2)
    logger.info(
        "accuracy on unseen handwriting: %.1f%%; with the images shuffled: %.1f%% (chance is %d%%)",
        100 * accuracy,
        100 * shuffled,
        100 / len(digits.ANSWERS),
    )
    logger.info("wrote %s", path)

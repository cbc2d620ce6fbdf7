"""A training config: the file, under the flags, read as the options of one task."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hvtrain.config.schema import Mounts, nearest_key
from hvtrain.errors import InputError, require_choice
from hvtrain.files import read_settings
from hvtrain.uniter.config.options import OPTIONS_OF_TASK, Options

logger = logging.getLogger(__name__)

# No key of the original names the task, but the first of these that is present gives it away.
_TELLTALE_KEYS = {
    "train_datasets": "pretrain",
    "hard_neg_size": "itm_hard_negatives",
    "negative_size": "itm",
    "checkpoint_from": "vcr",
    "model": "nlvr2",
    "decay": "re",
    "mlp": "re",
    "train_loss": "re",
    "train_txt_dbs": "vqa",
}
# Found in the original's configs and in any log/hps.json, and never read.
_WITHOUT_EFFECT = {"decay", "mask_dir", "rank", "config", "hvtrain_format"}
_ADVERSARIAL_KEYS = ("adv_", "norm_type")


def load_options(
    path: Path | None, flags: Mapping[str, Any] | None = None, mounts: Mounts | None = None
) -> Options:
    in_file = {}
    if path:
        in_file = read_settings(path)
    return parse_options(in_file, flags or {}, path, mounts)


def parse_options(
    in_file: Mapping[str, Any], flags: Mapping[str, Any], path: Path | None, mounts: Mounts | None
) -> Options:
    values = {**in_file, **flags}
    task = infer_task(values)
    schema = OPTIONS_OF_TASK[task]
    known = schema.known_keys()
    refuse_unknown_flags(flags.keys() - _WITHOUT_EFFECT, known, f"the {task} task")
    for key in in_file:
        if key not in known and key not in _WITHOUT_EFFECT:
            _judge_unknown_key(key, known, path, task)
    values = {key: values[key] for key in known if key in values} | {"task": task}
    origin = path or "the command line"
    options = schema.parse(values, origin, flags, mounts)
    for key in ("model_config", "output_dir", *schema.training_needs):
        if not values.get(key):
            raise InputError(
                f"{origin}: the {task} task needs {key}. Add it, or name another task with --task."
            )
    return options


def infer_task(values: Mapping[str, Any]) -> str:
    if values.get("task") is not None:
        require_choice("task", values["task"], OPTIONS_OF_TASK)
        return str(values["task"])
    task = next((task for key, task in _TELLTALE_KEYS.items() if key in values), "ve")
    if task == "pretrain" and _joins_image_folders(values["train_datasets"]):
        return "pretrain_vcr"
    return task


def _joins_image_folders(datasets: Any) -> bool:
    return isinstance(datasets, list) and any(
        isinstance(entry, dict) and ";" in str(entry.get("img")) for entry in datasets
    )


def refuse_unknown_flags(flags: Collection[str], known: Collection[str], user: str) -> None:
    if unknown := set(flags) - set(known):
        key = min(unknown)
        _refuse_adversarial(key, f"--{key}")
        remedy = "docs/uniter.md lists the flags."
        if meant := nearest_key(key, known, cutoff=0.7):
            remedy = f"Did you mean --{meant}?"
        raise InputError(f"--{key} is not a flag of {user}. {remedy}")


def _judge_unknown_key(key: str, known: Collection[str], path: Path | None, task: str) -> None:
    """The original accepts any key, so only one that was surely meant to act is refused."""
    _refuse_adversarial(key, f"{path}: {key}")
    of_any_task = {name for schema in OPTIONS_OF_TASK.values() for name in schema.known_keys()}
    if key not in of_any_task and (meant := nearest_key(key, of_any_task)):
        raise InputError(
            f"{path}: unknown key {key!r}. Did you mean {nearest_key(key, known) or meant!r}?"
        )
    logger.warning("%s: the %s task does not use the key %r", path, task, key)


def _refuse_adversarial(key: str, where: str) -> None:
    if key.startswith(_ADVERSARIAL_KEYS):
        raise InputError(
            f"{where} belongs to VILLA's adversarial training, which hvtrain does not implement. "
            "Remove the adv_* keys and norm_type to train plain UNITER."
        )

"""An inference request: the flags of the original's inf_*.py, over a training run's record."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from hvtrain.config.schema import Count, Location, Mounts, Settings, remap
from hvtrain.errors import InputError
from hvtrain.files import read_settings
from hvtrain.uniter.config.loading import infer_task, refuse_unknown_flags
from hvtrain.uniter.config.options import OPTIONS_OF_TASK, Options, Runtime

logger = logging.getLogger(__name__)

_REGION_KEYS = ("conf_th", "max_bb", "min_bb", "num_bb")
# What a run's log/hps.json contributes: how regions were chosen, and the shape of the head.
_INHERITED = (*_REGION_KEYS, "model", "use_img_type", "mlp")
_OWN = ("task", "model_config", "compressed_db", "fp16", "opt_level", "ans2label")


class Request(Settings):
    txt_db: Location
    img_db: Location
    output_dir: Location
    checkpoint: Location
    train_dir: Location | None = None
    train_config: Location | None = None
    tmp_file: Location | None = None
    batch_size: Count | None = None
    save_logits: bool = False
    split: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "val"


@dataclass(frozen=True)
class Inference:
    request: Request
    options: Options
    txt_dbs: list[str]  # referring expressions take several, joined by colons

    @property
    def output_dir(self) -> Path:
        return Path(self.request.output_dir)

    @property
    def label(self) -> str:
        """The checkpoint, as result files name it: a step, or a file's name without its folder."""
        return Path(self.request.checkpoint).name.removesuffix(".pt")


def load_inference(flags: Mapping[str, Any], mounts: Mounts | None = None) -> Inference:
    flags = {"checkpoint" if key == "ckpt" else key: value for key, value in flags.items()}
    asked = Request.known_keys()
    allowed = [*asked, *_INHERITED, *_OWN, *Runtime.known_keys()]
    refuse_unknown_flags(flags, allowed, "hvtrain infer")
    for key in ("txt_db", "img_db", "output_dir", "checkpoint"):
        if key not in flags:
            raise InputError(f"hvtrain infer needs --{key}.")
    request = Request.parse({k: flags[k] for k in asked if k in flags}, "infer", flags, mounts)

    run = Path(request.train_dir or request.output_dir)
    record = run / "log" / "hps.json"
    trained = _read_record(record, flags)
    task = infer_task({**trained, **flags})
    if task.startswith("pretrain"):
        raise InputError(f"{run} is a pre-training run. For zero-shot retrieval add --task itm.")
    schema = OPTIONS_OF_TASK[task]
    overrides = {key: value for key, value in flags.items() if key not in asked}
    refuse_unknown_flags(overrides, schema.known_keys(), f"the {task} task")
    if request.tmp_file and task != "re":
        raise InputError(f"--tmp_file is for the re task, not for {task}. Remove it.")
    if request.train_config:
        overrides |= _read_region_keys(Path(request.train_config), flags)

    values = {key: trained[key] for key in _INHERITED if key in trained}
    values |= {
        "model_config": str(run / "log" / "model.json"),
        "ans2label": str(run / "ckpt" / "ans2label.json"),
    }
    values = {key: value for key, value in values.items() if key in schema.known_keys()}
    options = schema.parse(values | overrides | {"task": task}, record, flags, mounts)
    weights = _find_checkpoint(request.checkpoint, run)
    txt_dbs = [remap(location, mounts or {}) for location in flags["txt_db"].split(":")]
    return Inference(request, options.model_copy(update={"checkpoint": str(weights)}), txt_dbs)


def _read_record(record: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    if record.exists():
        return read_settings(record)
    if "model_config" in flags:
        return {"task": "itm"}  # the one script of the original that works without a run
    raise InputError(
        f"{record} is missing. Give a training run's folder as --output_dir or --train_dir, "
        "or give --task, --model_config and the path of a --checkpoint."
    )


def _read_region_keys(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """As in the original, the file outranks the flags."""
    trained = read_settings(path)
    if missing := [key for key in _REGION_KEYS if key not in trained]:
        raise InputError(
            f"--train_config {path} lacks {', '.join(missing)}. Give a run's log/hps.json."
        )
    values = {key: trained[key] for key in _REGION_KEYS}
    # Checked here, so that a bad value is blamed on this file.
    Options.parse(values | {"task": "itm"}, path)
    for key in sorted(values.keys() & flags.keys()):
        logger.warning("--%s is not used: --train_config sets it to %s", key, values[key])
    return values


def _find_checkpoint(name: str, run: Path) -> Path:
    folder = run / "ckpt"
    for path in (Path(name), folder / f"model_step_{name}.pt", folder / f"model_epoch_{name}.pt"):
        if path.is_file():
            return path
    saved = [path.stem.split("_", 2)[-1] for path in folder.glob("model_*_*.pt")]
    saved.sort(key=lambda step: (len(step), step))
    raise InputError(
        f"--checkpoint {name!r} is neither a file nor a step saved in {folder} "
        f"(it has: {', '.join(saved) or 'none'})."
    )

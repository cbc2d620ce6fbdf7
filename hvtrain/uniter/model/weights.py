"""Checkpoints of weights alone: the original's, ours, and BERT's."""

import logging
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from hvtrain.errors import InputError
from hvtrain.files import replacing

logger = logging.getLogger(__name__)

_FILES_IN_A_MODEL_FOLDER = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_BACKBONE_PARTS = ("embeddings.", "img_embeddings.", "encoder.", "pooler.")


def read_weights(location: str) -> dict[str, Tensor]:
    """A file, a folder or a Hugging Face model's name, under this model's names."""
    path = _find(location)
    stored: object
    try:
        if path.suffix == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            with warnings.catch_warnings(action="ignore"):
                stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"The checkpoint {path} is truncated, damaged, or holds more than tensors "
            f"({type(error).__name__}). Copy it again, or save only the model's state_dict()."
        ) from None
    if isinstance(stored, dict) and isinstance(stored.get("model_state"), dict):
        stored = stored["model_state"]
    if not isinstance(stored, dict):
        raise InputError(f"The checkpoint {path} is not a state dict. Save model.state_dict().")
    return {_own_name(str(k)): value for k, value in stored.items() if isinstance(value, Tensor)}


def _find(location: str) -> Path:
    path = Path(location)
    for candidate in (path, *(path / name for name in _FILES_IN_A_MODEL_FOLDER)):
        if candidate.is_file():
            return candidate
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location) and not path.parent.exists()
    if is_hub_name and path.suffix not in _WEIGHT_SUFFIXES:
        return _download(location)
    raise InputError(
        f"There is no checkpoint at {path}. Correct the path, map it with --mount, "
        "or start from random weights with --checkpoint null."
    )


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(f"To fetch {name}, run: pip install huggingface_hub") from None
    try:
        return Path(hf_hub_download(name, _FILES_IN_A_MODEL_FOLDER[0]))
    except Exception as error:  # its HTTP client's errors share no base class with its own
        raise InputError(
            f"The checkpoint {name} is not a local path, and Hugging Face did not supply it "
            f"({type(error).__name__}). Correct the name, or download it and give its folder."
        ) from None


def _own_name(stored: str) -> str:
    name = stored.removeprefix("module.").removeprefix("bert.")
    name = name.replace("gamma", "weight").replace("beta", "bias")
    if name.startswith(_BACKBONE_PARTS):
        return f"uniter.{name}"
    return name


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], origin: str, ungrown: Mapping[str, int]
) -> list[str]:
    """Copy in what matches, and return the names that `weights` lacks.

    A table in `ungrown` may be stored with only that many rows, from before a task added its own.
    """
    own = model.state_dict(keep_vars=True)
    backbone = [name for name in own if name.startswith("uniter.")]
    matched = sum(name in weights for name in backbone)
    if 2 * matched < len(backbone):
        raise InputError(
            f"The checkpoint {origin} has only {matched} of the {len(backbone)} tensors of the "
            f"backbone; its names begin {list(weights)[:3]}. Give a UNITER or BERT checkpoint "
            "of the size that model_config describes."
        )
    loaded = set()
    # Heads come last, so where two copies of a tied weight differ, the head's wins.
    for name, parameter in own.items():
        if name not in weights:
            continue
        stored = weights[name]
        target = parameter.detach()
        if stored.shape[:1] == (ungrown.get(name),):
            target = target[: len(stored)]
        if stored.shape != target.shape:
            raise InputError(
                f"{name} is {list(stored.shape)} in the checkpoint {origin}, but "
                f"{list(parameter.shape)} in this model. Use the checkpoint's own model_config."
            )
        target.copy_(stored)
        loaded.add(id(parameter))
    missing = [name for name, parameter in own.items() if id(parameter) not in loaded]
    _log_names(f"not in {origin}, so newly initialised", missing)
    _log_names(f"in {origin} but not used", [name for name in weights if name not in own])
    return missing


def _log_names(what: str, names: Collection[str]) -> None:
    if names:
        modules = dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in names)
        logger.info("%s: %s", what, ", ".join(modules))


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        # The original's PyTorch predates the zip format.
        torch.save(dict(weights), file, _use_new_zipfile_serialization=False)

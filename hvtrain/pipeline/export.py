"""Save with transformers' own code, so that no rank touches more than its stages."""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.errors import InputError, require_choice
from hvtrain.internals import COMPILED_PREFIX, uncompiled
from hvtrain.pipeline.merging import has_adapters, host_copy, merged
from hvtrain.pipeline.pretrained import quiet
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.weights.quantised import layers_in_4bit

_SHARD_BYTES = 2**29
_WEIGHTS = re.compile(r"model((-new)?-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_model.safetensors"


def save_model(split_model: SplitModel, folder: Path, part: str | None, *, merge: bool) -> None:
    """Each stage writes its own files, and the first rank makes one model of them."""
    mesh = split_model.mesh
    scratch = folder / ".partial"
    world = mesh.world
    model = split_model.model
    if part is not None:
        require_choice("part", part, [name for name, _ in model.named_children()])
        model = model.get_submodule(part)
    with world.together():
        if mesh.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
    # transformers could not put a 4-bit model together from its stages' files.
    if merge or (layers_in_4bit(model) and not has_adapters(model)):
        model, values = _merged_values(split_model, model)
        widened = all(t.dtype == torch.float32 for t in values.values() if t.dim() > 1)
        widened = all(world.gather(widened))
    else:
        model, values = _own_values(split_model, model)
        widened = any(world.gather(any(map(split_model.masters.is_wider, model.parameters()))))
    with world.together():
        if not scratch.is_dir():
            raise InputError(f"{folder} must be on a file system that all hosts share.")
        if mesh.here.replica == mesh.here.tensor_rank == 0:
            _write(model, values, scratch / str(mesh.here.stage))
    parts = [scratch / str(stage) for stage in range(mesh.stages)]
    world.from_first(lambda: _join(parts, folder, widened))


def _own_values(split_model: SplitModel, model: Any) -> tuple[Any, dict[str, Tensor]]:
    """The module whose `save_pretrained` is to be called, and this stage's entries for it."""
    whole = split_model.whole
    owned = set(whole.owned(split_model.mesh.here.stage).values())
    if _has_merged_its_adapters(model):
        model = model.get_base_model()
    with split_model.mesh.progress.busy():
        values = {
            name: whole.value_of(tensor, split_model.masters)
            for name, tensor in _entries_of(model).items()
            if tensor in owned
        }
    if hasattr(model, "peft_config"):  # it looks some weights up by name
        entries = model.state_dict(keep_vars=True)
        by_tensor = {entries[name]: value for name, value in values.items()}
        absent = torch.empty(0)
        values = {n: by_tensor.get(t, absent) for n, t in entries.items() if isinstance(t, Tensor)}
    return model, values


def _merged_values(split_model: SplitModel, model: Any) -> tuple[Any, dict[str, Tensor]]:
    """The same for a copy without adapters."""
    mesh = split_model.mesh
    with mesh.progress.busy():
        twin = host_copy(model, partial(split_model.whole.value_of, masters=split_model.masters))
    with mesh.world.together():
        twin = merged(twin)
    values = {name: value for name, value in _entries_of(twin).items() if not value.is_meta}
    # Of the stages that hold a tied weight, the first writes it.
    for names in mesh.pipeline.gather(list(values))[: mesh.here.stage]:
        for name in names:
            values.pop(name, None)
    return twin, values


def _entries_of(model: nn.Module) -> dict[str, Tensor]:
    """A tied weight comes once, under its first name."""
    names: dict[Tensor, str] = {}
    for name, entry in model.state_dict(keep_vars=True).items():
        if isinstance(entry, Tensor):
            names.setdefault(entry, name)
    return {name: tensor for tensor, name in names.items()}


def _has_merged_its_adapters(model: Any) -> bool:
    """After peft's `merge_and_unload`, its wrapper would save an adapter with no tensor."""
    if not hasattr(model, "get_base_model") or model.active_peft_config.is_prompt_learning:
        return False
    return not has_adapters(model)


def _write(model: Any, values: dict[str, Tensor], folder: Path) -> None:
    from safetensors.torch import save_file  # not on a bare PyTorch image

    model = uncompiled(model)
    values = {name.replace(COMPILED_PREFIX, ""): value for name, value in values.items()}
    folder.mkdir()
    if not hasattr(model, "save_pretrained"):
        save_file({n: v.contiguous() for n, v in values.items()}, folder / "model.safetensors")
        return
    # Under torch.distributed, transformers would let only rank 0 write.
    vars(model)["should_save_on_this_rank"] = bool
    try:
        with quiet():
            model.save_pretrained(folder, state_dict=values, max_shard_size=_SHARD_BYTES)
    finally:
        del vars(model)["should_save_on_this_rank"]


def _join(parts: list[Path], folder: Path, widened: bool) -> None:
    from safetensors.torch import load_file, save_file

    shards = [path for part in parts for path in sorted(part.glob("model*.safetensors"))]
    for adapter in parts[0].rglob(_ADAPTER):  # peft reads one file, which is small
        files = (part / adapter.relative_to(parts[0]) for part in parts)
        found = sorted(
            (item for f in files for item in load_file(f).items()), key=lambda i: i[1].numel()
        )
        tensors = {name: tensor.clone() for name, tensor in found}  # other stages' were left empty
        save_file(tensors, adapter, {"format": "pt"})
        adapter.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read
    if widened and (config := parts[0] / "config.json").exists():
        config.write_text(
            json.dumps(json.loads(config.read_bytes()) | {"dtype": "float32"}, indent=2)
        )
    if shards:
        _replace_weights(shards, folder, scratch=parts[0].parent)
    for path in [path for path in parts[0].rglob("*") if path.is_file()]:
        target = folder / path.relative_to(parts[0])
        target.parent.mkdir(exist_ok=True)
        if path.name != _INDEX:  # which lists only the first stage's files
            path.replace(target)
    shutil.rmtree(parts[0].parent)


def _replace_weights(shards: list[Path], folder: Path, scratch: Path) -> None:
    """Whenever this is killed, transformers finds all the old weights or all the new."""
    from safetensors import safe_open

    old = {path.name for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)}
    for shard in shards:
        shard.chmod(folder.stat().st_mode & 0o666)
    if len(shards) == 1:
        new = [_SINGLE]  # which transformers prefers to an index
        shards[0].replace(folder / _SINGLE)
    else:
        numbers = [f"{n:05d}-of-{len(shards):05d}" for n in range(1, len(shards) + 1)]
        new = [f"model-{number}.safetensors" for number in numbers]
        if _INDEX in old and new[0].encode() in (folder / _INDEX).read_bytes():
            new = [f"model-new-{number}.safetensors" for number in numbers]
        weight_map: dict[str, str] = {}
        total_size = sum(shard.stat().st_size for shard in shards)
        for shard, name in zip(shards, new, strict=True):
            with safe_open(shard, "pt") as file:
                weight_map |= dict.fromkeys(file.keys(), name)
            shard.replace(folder / name)
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (scratch / _INDEX).write_text(json.dumps(index, indent=2))
        (scratch / _INDEX).replace(folder / _INDEX)
        new.append(_INDEX)
    for name in old.difference(new):
        (folder / name).unlink()

"""Load and save with transformers' own code, so that no rank touches more than its stages."""

import json
import logging
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.devices.patching import intercepted
from hvtrain.errors import InputError
from hvtrain.internals import COMPILED_PREFIX, uncompiled
from hvtrain.pipeline.partition.guess import inherit_profile
from hvtrain.pipeline.split_model import SplitModel

_SHARD_BYTES = 2**29
_WEIGHTS = re.compile(r"model((-new)?-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_model.safetensors"


def load_model(
    loader: Callable[..., nn.Module],
    prepare: Callable[[nn.Module], nn.Module],
    unneeded: Callable[[nn.Module], set[Tensor]] | None,
) -> nn.Module:
    """`unneeded` gives the tensors of a model that other ranks will hold. They stay on `meta`."""
    if unneeded is None:
        return prepare(loader())
    from transformers import modeling_utils

    if not (find_spec("accelerate") and hasattr(modeling_utils, "accelerate_dispatch")):
        raise InputError(
            "Loading one stage a rank needs transformers 5 and accelerate: "
            "pip install 'hvtrain[pretrained]'"
        )
    # Kernels from the Hub are chosen for the model's device, which here is not the final one.
    plain = {"use_kernels": False}
    with _quiet(), torch.random.fork_rng([]):
        skeleton = loader(device_map={"": "meta"}, **plain)
        # A folder of adapters renames the base model's weights after they have been loaded.
        names = {
            spelling: tensor
            for name, tensor in skeleton.named_parameters(remove_duplicate=False)
            for spelling in (name, name.replace(".base_layer", ""))
        }
        others = unneeded(prepared := prepare(skeleton))
        others -= _copied_for_use_here(prepared, set(names.values()), others)
    places = {"": "cpu"} | {name: "meta" for name, tensor in names.items() if tensor in others}
    # Accelerate's hooks would take the CPU for a place to offload to.
    with intercepted(modeling_utils, "accelerate_dispatch", lambda *_: None):
        model = loader(device_map=places, **plain)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        model = prepare(model)
    inherit_profile(prepared, model)
    return model


def _copied_for_use_here(model: nn.Module, loaded: set[Tensor], others: set[Tensor]) -> set[Tensor]:
    """A new weight may be a copy of its nearest loaded one, as in peft's `modules_to_save`."""
    sources = set()
    for name, new in model.named_parameters():
        owner = name
        near = set[Tensor]()
        while new not in loaded and new not in others and "." in owner and not near:
            owner = owner.rpartition(".")[0]
            near = loaded.intersection(model.get_submodule(owner).parameters())
        sources |= {tensor for tensor in near if tensor.shape == new.shape}
    return sources


def save_model(split_model: SplitModel, folder: Path) -> None:
    """Each stage writes its own files, and the first rank makes one model of them."""
    mesh = split_model.mesh
    partial = folder / ".partial"
    world = mesh.world
    owned = split_model.whole.owned(mesh.here.stage)
    with world.together():
        if mesh.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    with mesh.progress.busy():
        values = {n: split_model.whole.value_of(t, split_model.masters) for n, t in owned.items()}
    model = split_model.model
    if _has_merged_its_adapters(model):
        model = model.get_base_model()  # type: ignore[operator]
        names = {
            tensor: name for name, tensor in reversed(model.state_dict(keep_vars=True).items())
        }
        values = {names[owned[name]]: value for name, value in values.items()}
    elif hasattr(model, "peft_config"):  # it looks some weights up by name
        by_tensor = {owned[name]: value for name, value in values.items()}
        absent = torch.empty(0)
        entries = split_model.whole.entries().items()
        values = {n: by_tensor.get(t, absent) for n, t in entries if isinstance(t, Tensor)}
    with world.together():
        if not partial.is_dir():
            raise InputError(f"{folder} must be on a file system that all hosts share.")
        if mesh.here.replica == mesh.here.tensor_rank == 0:
            _write(model, values, partial / str(mesh.here.stage))
    widened = any(world.gather(any(map(split_model.masters.is_wider, owned.values()))))
    world.from_first(
        lambda: _merge([partial / str(n) for n in range(mesh.stages)], folder, widened)
    )


def _has_merged_its_adapters(model: Any) -> bool:
    """After peft's `merge_and_unload`, its wrapper would save an adapter with no tensor."""
    if not hasattr(model, "get_base_model") or model.active_peft_config.is_prompt_learning:
        return False
    return not any(hasattr(module, "adapter_layer_names") for module in model.modules())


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
        with _quiet():
            model.save_pretrained(folder, state_dict=values, max_shard_size=_SHARD_BYTES)
    finally:
        del vars(model)["should_save_on_this_rank"]


def _merge(parts: list[Path], folder: Path, widened: bool) -> None:
    from safetensors.torch import load_file, save_file

    shards = [path for part in parts for path in sorted(part.glob("model*.safetensors"))]
    for adapter in parts[0].rglob(_ADAPTER):  # peft reads one file, which is small
        files = (part / adapter.relative_to(parts[0]) for part in parts)
        found = sorted(
            (item for f in files for item in load_file(f).items()), key=lambda i: i[1].numel()
        )
        tensors = {name: tensor.clone() for name, tensor in found}  # other stages' were left empty
        save_file(tensors, adapter, {"format": "pt"})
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


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers takes a model with weights on the meta device for a mistake."""
    level = (logger := logging.getLogger("transformers")).level
    with warnings.catch_warnings(action="ignore"):
        try:
            logger.setLevel(logging.ERROR)
            yield
        finally:
            logger.setLevel(level)

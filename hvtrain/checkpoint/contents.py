"""What a checkpoint holds. All of it is keyed by the model's own names, and none by the split."""

import json
import logging
from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.checkpoint.data_position import DataPosition, capture_randomness, restore_randomness
from hvtrain.checkpoint.encoding import decode, encode
from hvtrain.checkpoint.files import Files, read_manifest, write_checkpoint
from hvtrain.errors import InputError
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.pipeline.weights import open_weights

log = logging.getLogger("hvtrain")


@dataclass
class Checkpointer:
    model: SplitModel
    optimizer: Any
    scheduler: Any
    data: DataPosition
    counters: Any  # its `state_dict` is the same on every rank, and goes into the manifest

    def save(self, folder: Path) -> None:
        mesh = self.model.mesh
        with mesh.world.together():
            files = self._own_files()
        summary = {"stages": mesh.columns, "replicas": mesh.replicas, **self.counters.state_dict()}
        write_checkpoint(mesh, folder, files, summary)

    def load(self, folder: Path) -> None:
        if self.optimizer is None:
            raise InputError("This Trainer has optimizer=None, so it can only evaluate.")
        summary = read_manifest(self.model.mesh, folder)
        with self.model.mesh.world.together():
            self._restore(_Saved(folder, summary))
        self.counters.load_state_dict(summary)

    def require_encodable(self) -> None:
        """Before training, so that the first save does not find out."""
        encode(self._settings(), {}, "the optimizer and scheduler")

    def _own_files(self) -> Files:
        mesh, tensors = self.model.mesh, dict[str, Tensor]()
        weights, buffers, extras = self._own_weights()
        own = self._settings() | {
            "randomness": capture_randomness(self._generators()),
            "data": self.data.state_dict(),
            "extras": extras,
            # Batch-norm statistics differ by replica; replica 0's are the model's.
            "buffers": buffers if mesh.replica else {},
            "optimizer": {} if mesh.replica else self._optimizer_state(weights),
        }
        files: Files = {
            f"rank-{mesh.rank}.json": {key: _encode_part(own[key], tensors, key) for key in own},
            f"rank-{mesh.rank}.safetensors": tensors,
        }
        if mesh.replica == 0:
            copies: dict[str, Tensor] = {}
            for name, tensor in (weights | buffers).items():
                encode(self.model.precision.cast_outputs(tensor.detach()), copies, name)
            files[f"model/stage-{mesh.column}.safetensors"] = copies
        return files

    def _own_weights(self) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Any]]:
        """A tied weight is written once: under its first name, by its first stage."""
        mesh, whole = self.model.mesh, self.model.whole
        weights: dict[str, Tensor] = {}
        buffers: dict[str, Tensor] = {}
        extras, seen = {}, set()
        for name, entry in whole.entries().items():
            if not isinstance(entry, Tensor):
                extras[name] = entry
            elif entry not in seen and whole.owner(name) == mesh.column:
                seen.add(entry)
                into = weights if isinstance(entry, nn.Parameter) else buffers
                into[name] = self.model.master_of(entry)
        return weights, buffers, extras

    def _optimizer_state(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        packed = self.optimizer.state_dict()
        names = [name for group in self._group_names() for name in group]
        numbers = [number for group in packed["param_groups"] for number in group["params"]]
        pairs = zip(names, numbers, strict=True)
        return {n: packed["state"][i] for n, i in pairs if n in weights and i in packed["state"]}

    def _settings(self) -> dict[str, Any]:
        optimizer = self.optimizer
        groups = zip(optimizer.state_dict()["param_groups"], self._group_names(), strict=True)
        return {
            "optimizer_type": type(optimizer).__name__,
            "groups": [group | {"params": names} for group, names in groups],
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }

    def _group_names(self) -> list[list[str]]:
        names = {self.model.master_of(p): n for n, p in self.model.model.named_parameters()}
        names |= {parameter: name for name, parameter in self.model.model.named_parameters()}
        groups = self.optimizer.param_groups
        return [[names[parameter] for parameter in group["params"]] for group in groups]

    def _generators(self) -> list[torch.Generator]:
        return [w.device.generators()[0] for w in self.model.layout.distinct_workers()]

    def _restore(self, saved: "_Saved") -> None:
        mesh = self.model.mesh
        # The rank of the saved job that this one takes after, where the layouts differ.
        twin = mesh.replica % saved.replicas * saved.stages + min(mesh.column, saved.stages - 1)
        optimizer_state = self._saved_optimizer(saved, twin)
        weights: ChainMap[str, Any] = ChainMap(saved.part(twin, "extras"))
        if replica := mesh.replica % saved.replicas:
            ranks = range(replica * saved.stages, (replica + 1) * saved.stages)
            weights.maps += [saved.part(rank, "buffers") for rank in ranks]
        weights.maps.append(open_weights(saved.folder / "model")[0])  # type: ignore[arg-type]
        try:
            self.model.whole.load(weights, self.model.master_of, strict=True)
        except InputError as error:
            raise InputError(f"{saved.folder} is of another model: {error}") from None
        self.optimizer.load_state_dict(optimizer_state)
        if self.scheduler is not None:
            self.scheduler.load_state_dict(self._saved_scheduler(saved, twin))
        data = saved.part(twin, "data")
        if mesh.replicas != saved.replicas:
            data["batches"] = data["batches"] * saved.replicas // mesh.replicas
            data["exhausted"] = False
            if mesh.rank == 0:
                log.warning(
                    "%s was saved by %d replica(s) and is loaded by %d, so the rest of this epoch "
                    "may repeat or miss some examples.",
                    *(saved.folder, saved.replicas, mesh.replicas),
                )
        self.data.load_state_dict(data)
        if mesh.replica < saved.replicas:
            restore_randomness(saved.part(twin, "randomness"), self._generators())

    def _saved_optimizer(self, saved: "_Saved", twin: int) -> dict[str, Any]:
        optimizer = self.optimizer
        if (kind := saved.part(twin, "optimizer_type")) != type(optimizer).__name__:
            raise InputError(
                f"{saved.folder} was trained with {kind}, not {type(optimizer).__name__}. To take "
                f"only its weights, call pipe.load_state_dict({str(saved.folder / 'model')!r})."
            )
        all_groups = [g for rank in range(saved.stages) for g in saved.part(rank, "groups")]
        group_of = {name: group for group in all_groups for name in group["params"]}
        packed = optimizer.state_dict()
        packed["state"] = {}
        local = {weight.name for weight in self.model.placement.weights()}
        for index, names in enumerate(self._group_names()):
            group = packed["param_groups"][index]
            source: dict[str, Any] = next(
                (group_of[name] for name in names if name in group_of), {}
            )
            group |= {k: v for k, v in source.items() if k not in ("params", "param_names")}
            for name, number in zip(names, group["params"], strict=True):
                if name in local and (found := saved.optimizer_state(name)) is not None:
                    packed["state"][number] = found
        return packed

    def _saved_scheduler(self, saved: "_Saved", twin: int) -> Any:
        groups = len(self.optimizer.param_groups)
        for rank in (twin, *range(saved.stages)):
            state = saved.part(rank, "scheduler")
            if state is not None and len(saved.part(rank, "groups")) == groups:
                return state
        raise InputError(
            f"{saved.folder} has no scheduler for an optimizer with {groups} parameter group(s). "
            "Build the optimizer and scheduler as the run that saved it did, keeping empty groups."
        )


class _Saved:
    """Reads only the parts that are asked for."""

    def __init__(self, folder: Path, summary: dict[str, Any]) -> None:
        self.folder, self.stages, self.replicas = folder, summary["stages"], summary["replicas"]
        self._ranks: dict[int, tuple[Any, Any]] = {}

    def part(self, rank: int, key: str) -> Any:
        parts, tensors = self._open(rank)
        if key in _BY_NAME:
            return {name: decode(value, tensors) for name, value in parts[key].items()}
        return decode(parts[key], tensors)

    def optimizer_state(self, name: str) -> Any:
        for rank in range(self.stages):
            parts, tensors = self._open(rank)
            if name in parts["optimizer"]:
                return decode(parts["optimizer"][name], tensors)
        return None

    def _open(self, rank: int) -> tuple[Any, Any]:
        if rank not in self._ranks:
            parts = json.loads((self.folder / f"rank-{rank}.json").read_bytes())
            self._ranks[rank] = parts, open_weights(self.folder / f"rank-{rank}.safetensors")[0]
        return self._ranks[rank]


_BY_NAME = ("optimizer", "buffers", "extras")


def _encode_part(value: Any, tensors: dict[str, Tensor], key: str) -> Any:
    if key in _BY_NAME:
        return {name: encode(item, tensors, f"{key}/{name}") for name, item in value.items()}
    return encode(value, tensors, key)

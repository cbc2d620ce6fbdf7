"""What a checkpoint holds. All of it is keyed by the model's own names, and none by the split."""

import json
import logging
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.checkpoint.data_position import DataPosition, capture_randomness, restore_randomness
from hvtrain.checkpoint.encoding import decode, encode
from hvtrain.checkpoint.files import Files, read_manifest, write_checkpoint
from hvtrain.comm.mesh import Mesh
from hvtrain.errors import InputError
from hvtrain.optim.several import Optimizers, Schedulers
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.pipeline.weights import open_weights

log = logging.getLogger("hvtrain")


@dataclass
class Checkpointer:
    model: SplitModel
    optimizer: Optimizers
    scheduler: Schedulers
    state: Mapping[str, Any]  # the user's own objects
    data: DataPosition
    counters: Any  # its `state_dict` is the same on every rank, and goes into the manifest

    def save(self, folder: Path) -> None:
        mesh = self._require_optimizer()
        with mesh.progress.busy():
            weights, state = self._whole_parameters()
        with mesh.world.together():
            files = self._own_files(weights, state)
        summary = {"stages": mesh.columns, "replicas": mesh.replicas, **self.counters.state_dict()}
        write_checkpoint(mesh, folder, files, summary)

    def load(self, folder: Path) -> None:
        summary = read_manifest(self._require_optimizer(), folder)
        with self.model.mesh.world.together():
            self._restore(_Saved(folder, summary))
        self.counters.load_state_dict(summary)

    def require_encodable(self) -> None:
        """Before training, so that the first save does not find out."""
        encode(self._settings(), {}, "the optimizer, scheduler and state")

    def _require_optimizer(self) -> Mesh:
        if not self.optimizer:
            raise InputError("This Trainer has optimizer=None, so it can only evaluate.")
        return self.model.mesh

    def _own_files(self, weights: dict[str, Tensor], optimizer_state: dict[str, Any]) -> Files:
        mesh, tensors, whole = self.model.mesh, dict[str, Tensor](), self.model.whole
        owned = whole.owned(mesh.column).items()
        buffers = {name: tensor for name, tensor in owned if not isinstance(tensor, nn.Parameter)}
        extras = {n: entry for n, entry in whole.entries().items() if not isinstance(entry, Tensor)}
        own = self._settings() | {
            "randomness": capture_randomness(self._generators()),
            "data": self.data.state_dict(),
            "extras": extras,
            # Batch-norm statistics differ by replica; replica 0's are the model's.
            "buffers": buffers if mesh.replica else {},
            "optimizer": optimizer_state,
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

    def _whole_parameters(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """This stage's parameters and their state, on its first replica. All replicas call this."""
        model, packed = self.model, self.optimizer.state_dict()
        names = [name for group in self._group_names() for name in group]
        numbers = [number for group in packed["param_groups"] for number in group["params"]]
        own = {name: packed["state"].get(n) for name, n in zip(names, numbers, strict=True)}
        weights: dict[str, Tensor] = {}
        states: dict[str, Any] = {}
        for name, tensor in model.whole.owned(model.mesh.column).items():
            if isinstance(tensor, nn.Parameter):
                weight = model.masters.value_of(tensor)
                state = own.get(name) and model.masters.whole_state(tensor, own[name])
                if model.mesh.replica == 0:
                    weights[name] = weight.cpu()
                    states |= {} if state is None else {name: state}
        return weights, states

    def _settings(self) -> dict[str, Any]:
        optimizer = self.optimizer
        groups = zip(optimizer.state_dict()["param_groups"], self._group_names(), strict=True)
        return {
            "optimizer_type": optimizer.name,
            "groups": [group | {"params": names} for group, names in groups],
            "scheduler": self.scheduler.state_dict(),
            "state": {name: _with_values(own.state_dict()) for name, own in self.state.items()},
        }

    def _group_names(self) -> list[list[str]]:
        names = {self.model.masters.of(p): n for n, p in self.model.model.named_parameters()}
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
            self.model.whole.load(weights, self.model.masters, strict=True)
        except InputError as error:
            raise InputError(f"{saved.folder} is of another model: {error}") from None
        self.optimizer.load_state_dict(optimizer_state)
        if self.scheduler:
            self.scheduler.load_state_dict(self._saved_scheduler(saved, twin))
        for name, own in self.state.items():
            own.load_state_dict(_saved_state(saved, twin, name, own.state_dict()))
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
        if (kind := saved.part(twin, "optimizer_type")) != optimizer.name:
            raise InputError(
                f"{saved.folder} was trained with {kind}, not {optimizer.name}. To take "
                f"only its weights, call pipe.load_state_dict({str(saved.folder / 'model')!r})."
            )
        all_groups = [g for rank in range(saved.stages) for g in saved.part(rank, "groups")]
        group_of = {name: group for group in all_groups for name in group["params"]}
        packed = optimizer.state_dict()
        packed["state"] = {}
        local = {weight.name: weight.tensor for weight in self.model.placement.weights()}
        for index, names in enumerate(self._group_names()):
            group = packed["param_groups"][index]
            source: dict[str, Any] = next(
                (group_of[name] for name in names if name in group_of), {}
            )
            group |= {k: v for k, v in source.items() if k not in ("params", "param_names")}
            for name, number in zip(names, group["params"], strict=True):
                if name in local and (found := saved.optimizer_state(name)) is not None:
                    packed["state"][number] = self.model.masters.part_of_state(local[name], found)
        return packed

    def _saved_scheduler(self, saved: "_Saved", twin: int) -> Any:
        groups = len(self.optimizer.param_groups)
        for rank in (twin, *range(saved.stages)):
            state = saved.part(rank, "scheduler")
            count = len(state) if isinstance(state, list) else int(state is not None)
            if count == len(self.scheduler) and len(saved.part(rank, "groups")) == groups:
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
        return decode(parts.get(key), tensors)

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


def _with_values(state: Any) -> Any:
    """A copy of the model, such as an EMA, has other ranks' weights on the meta device."""
    if not isinstance(state, Mapping):
        return state
    return {key: value for key, value in state.items() if not getattr(value, "is_meta", False)}


def _saved_state(saved: _Saved, twin: int, name: str, now: Any) -> Any:
    first = twin - twin % saved.stages
    if (found := (saved.part(twin, "state") or {}).get(name)) is None:
        raise InputError(
            f"{saved.folder} was saved without state[{name!r}]. Load it into a Trainer without "
            "that entry, or take only its weights with pipe.load_state_dict."
        )
    if not isinstance(now, Mapping):
        return found
    # Under another split, a weight's average was on another rank of the same replica.
    others = (saved.part(rank, "state")[name] for rank in range(first, first + saved.stages))
    elsewhere = {key: value for other in others for key, value in other.items() if key in now}
    held = _with_values(now)
    return elsewhere | found | {key: value for key, value in now.items() if key not in held}


_BY_NAME = ("optimizer", "buffers", "extras")


def _encode_part(value: Any, tensors: dict[str, Tensor], key: str) -> Any:
    if key in _BY_NAME:
        return {name: encode(item, tensors, f"{key}/{name}") for name, item in value.items()}
    return encode(value, tensors, key)

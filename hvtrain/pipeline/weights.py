"""The whole model's weights under their own names, however they are spread over the ranks."""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvtrain.comm.group import Group
from hvtrain.errors import InputError
from hvtrain.optim.masters import MasterWeights
from hvtrain.pipeline.partition.placement import Placement

Source = Mapping[str, Any] | str | PathLike[str]


class WholeModel:
    def __init__(self, placement: Placement, replica: Group) -> None:
        self._model, self._replica = placement.model, replica
        holders, self._column_of = placement.partition.holders, placement.layout.column_of
        # By name, because a module may replace a buffer with a new tensor.
        self._first_stages = {
            name: holders[tensor][0]
            for name, tensor in self.entries().items()
            if isinstance(tensor, Tensor) and tensor in holders
        }

    def entries(self) -> dict[str, Any]:
        return self._model.state_dict(keep_vars=True)

    def owner(self, name: str) -> int:
        """The column of the mesh that speaks for this entry."""
        return self._column_of(self._first_stages.get(name, 0))

    def owned(self, column: int) -> dict[str, Tensor]:
        """The tensors that it speaks for. A tied one comes once, under its first name."""
        tensors = {
            entry: name
            for name, entry in reversed(self.entries().items())
            if isinstance(entry, Tensor)
        }
        return {name: t for t, name in reversed(tensors.items()) if self.owner(name) == column}

    def collect(self, masters: MasterWeights, widen: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """Each replica gets its own values, so one without peers needs no communication."""
        state = self.entries()
        copies: dict[Tensor, Tensor] = {}
        by_owner: list[list[Tensor]] = [[] for _ in self._replica.ranks]
        for name, tensor in state.items():
            if not isinstance(tensor, Tensor):
                continue
            if tensor not in copies:
                full = widen(masters.value_of(tensor))
                copies[tensor] = torch.empty(full.shape, dtype=full.dtype, device="cpu")
                if not tensor.is_meta:
                    copies[tensor].copy_(full)
                by_owner[self.owner(name)].append(copies[tensor])
            state[name] = copies[tensor]
        for owner, tensors in zip(self._replica.ranks, by_owner, strict=True):
            self._replica.broadcast(tensors, owner)
        return state

    @torch.no_grad()
    def load(
        self, source: Source, masters: MasterWeights, strict: bool
    ) -> tuple[list[str], list[str]]:
        state, origin = open_weights(source)
        entries = self.entries()
        supplied = {id(entries[name]) for name in entries if name in state}  # one name of a tie
        missing = [name for name, tensor in entries.items() if id(tensor) not in supplied]
        unexpected = [name for name in state if name not in entries]
        if strict and (missing or unexpected):
            raise InputError(
                f"{origin} does not match the model: {_some('missing', missing)}; "
                f"{_some('unexpected', unexpected)}. Pass strict=False to load the rest, or use "
                "Pipeline.from_pretrained for a folder that transformers wrote."
            )
        present = {name: entry for name, entry in entries.items() if name in state}
        tensors = {name: entry for name, entry in present.items() if isinstance(entry, Tensor)}
        for name, tensor in tensors.items():
            shape = state.shape(name) if isinstance(state, _Safetensors) else state[name].shape
            if list(shape) != list(tensor.shape):
                raise InputError(
                    f"{origin} has shape {list(shape)} for {name!r}, but the model has "
                    f"{list(tensor.shape)}. Check the model's configuration."
                )
        for name, tensor in tensors.items():
            if not tensor.is_meta:
                masters.assign(tensor, state[name])
        for name in present.keys() - tensors.keys():
            owner = self._model.get_submodule(name.rpartition(".")[0])
            owner.set_extra_state(state[name])
        return missing, unexpected


class _Safetensors(Mapping[str, Tensor]):
    """Reads a tensor only when it is asked for, so a rank never holds another's stage."""

    def __init__(self, paths: list[Path]) -> None:
        from safetensors import SafetensorError, safe_open  # not on a bare PyTorch image

        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise InputError(f"{path} is damaged ({error}). Copy it again.") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def shape(self, name: str) -> list[int]:
        return self._files[name].get_slice(name).get_shape()

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def open_weights(source: Source) -> tuple[Mapping[str, Any], str]:
    if isinstance(source, Mapping):
        return source, "The state dict"
    path = Path(source)
    shards = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not shards or not shards[0].is_file():
        raise InputError(f"{path} is neither a weights file nor a folder of .safetensors files.")
    if shards[0].suffix == ".safetensors":
        return _Safetensors(shards), str(path)
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (RuntimeError, EOFError, LookupError, ValueError, OSError, pickle.UnpicklingError):
        state = None
    if not isinstance(state, Mapping):
        raise InputError(
            f"{path} is damaged, or holds more than a state dict. Save `model.state_dict()` "
            "with torch.save or safetensors."
        )
    return state, str(path)


def _some(adjective: str, names: list[str]) -> str:
    shown = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
    return f"{len(names)} {adjective}" + f" ({shown})" * bool(names)

"""The whole model's weights under their own names, however they are spread over the ranks."""

import logging
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.comm.group import Group
from hvtrain.errors import InputError
from hvtrain.manifest import MANIFEST, read_manifest, verify_files
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.starting_weights import sample_of
from hvtrain.weights.masters import MasterWeights

Source = Mapping[str, Any] | str | PathLike[str]
log = logging.getLogger("hvtrain")

_MAPPED_BYTES = 2**24


class WholeModel:
    def __init__(self, placement: Placement, replica: Group) -> None:
        self._model = placement.model
        self._replica = replica
        self._slices = placement.slices
        self.samples: dict[Tensor, Tensor] = {}  # of the whole weights that slices were loaded from
        self._holders = placement.partition.holders
        self._holder_of = placement.layout.holder_of
        # By name, because a module may replace a buffer with a new tensor.
        self._first_stages: dict[str, int] = {}
        self.entries()  # which fills it

    def entries(self) -> dict[str, Any]:
        entries = self._model.state_dict(keep_vars=True)
        stage = 0
        for name, entry in entries.items():  # a weight may get a new name, as when adapters merge
            if isinstance(entry, Tensor):
                # One that is made for the occasion, as a 4-bit layer's is, goes with its weight.
                [stage, *_] = self._holders.get(entry, [stage])
                self._first_stages.setdefault(name, stage)
        return entries

    def owner(self, name: str) -> int:
        """Which of a replica's ranks speaks for this entry."""
        return self._holder_of(self._first_stages.get(name, 0))

    def owned(self, holder: int) -> dict[str, Tensor]:
        """The tensors that it speaks for. A tied one comes once, under its first name."""
        # Backwards, so that of a tied tensor's names the first is the one that stays.
        names = {}
        for name, entry in reversed(self.entries().items()):
            if isinstance(entry, Tensor):
                names[entry] = name
        return {name: t for t, name in reversed(names.items()) if self.owner(name) == holder}

    def value_of(self, tensor: Tensor, masters: MasterWeights) -> Tensor:
        """Whole and at its full precision. All ranks that hold a part of it must ask."""
        return self._slices.joined(tensor, masters.value_of(tensor))

    def collect(self, masters: MasterWeights, widen: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """Each replica gets its own values, so one without peers needs no communication."""
        state = self.entries()
        # A buffer may have changed its shape, which only its own rank has seen.
        own = {n: t.shape for n, t in state.items() if _is_buffer(t) and not t.is_meta}
        shapes = []
        if any(map(_is_buffer, state.values())):
            shapes = self._replica.gather(own)
        # Nor do the other ranks know which of its weights have masters.
        wider = self._replica.gather(
            [n for n, t in state.items() if isinstance(t, Tensor) and masters.is_wider(t)]
        )
        copies: dict[Tensor, Tensor] = {}
        by_owner: list[list[Tensor]] = [[] for _ in self._replica.ranks]
        # By name, since ranks may have registered their buffers in different orders.
        for name, tensor in sorted(state.items(), key=lambda item: item[0]):
            if not isinstance(tensor, Tensor):
                continue
            if tensor not in copies:
                full = widen(self.value_of(tensor, masters))
                shape = self._slices.whole_shape(tensor)
                if shapes:
                    shape = shapes[self.owner(name)].get(name, shape)
                dtype = widen(torch.empty(0, dtype=tensor.dtype, device="meta")).dtype
                if name in wider[self.owner(name)]:
                    dtype = torch.float32
                copies[tensor] = torch.empty(shape, dtype=dtype, device="cpu")
                if not tensor.is_meta and full.shape == copies[tensor].shape:
                    copies[tensor].copy_(full)
                by_owner[self.owner(name)].append(copies[tensor])
            state[name] = copies[tensor]
        # A rank has the values of its own stages only, so each sends those to the others.
        for owner, tensors in zip(self._replica.ranks, by_owner, strict=True):
            self._replica.broadcast(tensors, owner)
        return state

    @torch.no_grad()
    def load(
        self, source: Source, masters: MasterWeights, strict: bool, reshaped: Collection[str] = ()
    ) -> tuple[list[str], list[str]]:
        """A buffer takes any shape if it is among the `reshaped`, or is only a placeholder."""
        state, origin = open_weights(source)
        entries = self.entries()
        supplied = {id(entries[name]) for name in entries if name in state}  # one name of a tie
        missing = [name for name, tensor in entries.items() if id(tensor) not in supplied]
        unexpected = [name for name in state if name not in entries]
        if strict and (missing or unexpected):
            raise InputError(
                f"{origin} does not match the model: {some('missing', missing)}; "
                f"{some('unexpected', unexpected)}. Pass strict=False to load the rest, or use "
                "Pipeline.from_pretrained for a folder that transformers wrote."
            )
        present = {name: entry for name, entry in entries.items() if name in state}
        tensors = {name: entry for name, entry in present.items() if isinstance(entry, Tensor)}
        for name, tensor in tensors.items():
            shape = _shape_in(state, name)
            is_elastic = _is_buffer(tensor) and (tensor.numel() <= 1 or name in reshaped)
            wanted = list(self._slices.whole_shape(tensor))
            if list(shape) != wanted and not is_elastic:
                raise InputError(
                    f"{origin} has shape {list(shape)} for {name!r}, but the model has "
                    f"{wanted}. Check the model's configuration."
                )
        for name, tensor in tensors.items():
            if not tensor.is_meta:
                value = state[name]
                if tensor in self._slices.cuts:
                    self.samples[tensor] = sample_of(value).to(tensor.dtype)
                    value = self._slices.part(tensor, value)
                if value.shape != tensor.shape:
                    tensor.data = tensor.new_empty(value.shape)
                masters.assign(tensor, value)
        for name in present.keys() - tensors.keys():
            owner = self._model.get_submodule(name.rpartition(".")[0])
            owner.set_extra_state(state[name])
        return missing, unexpected


class Safetensors(Mapping[str, Tensor]):
    """Reads a tensor only when it is asked for, so a rank never holds another's stage."""

    def __init__(self, paths: list[Path]) -> None:
        self._open: dict[Path, Any] = {}
        self._mapped = 0
        self._files = {name: path for path in paths for name in self._file(path).keys()}  # noqa: SIM118

    def shape(self, name: str) -> list[int]:
        return self._file(self._files[name]).get_slice(name).get_shape()

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._file(self._files[name]).get_tensor(name)
        self._mapped += tensor.nbytes
        if self._mapped > _MAPPED_BYTES:  # what has been read stays in memory while a file is open
            self._open = {}
            self._mapped = 0
        return tensor

    def _file(self, path: Path) -> Any:
        from safetensors import SafetensorError, safe_open  # not on a bare PyTorch image

        if path not in self._open:
            try:
                self._open[path] = safe_open(path, "pt")
            except SafetensorError as error:
                raise InputError(f"{path} is damaged ({error}). Copy it again.") from None
        return self._open[path]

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
    shards = [path]
    if path.is_dir():
        shards = sorted(path.glob("*.safetensors"))
    if not shards or not shards[0].is_file():
        raise InputError(f"{path} is neither a weights file nor a folder of .safetensors files.")
    if shards[0].suffix == ".safetensors":
        return Safetensors(_verified(shards, whole=path.is_dir())), str(path)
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


def _verified(shards: list[Path], *, whole: bool) -> list[Path]:
    """If they are a checkpoint's, those that its manifest lists, once they have passed it."""
    model = shards[0].absolute().parent
    checkpoint = model.parent
    has_ours = any(model.glob("stage-[0-9]*.safetensors"))
    is_checkpoint = (checkpoint / "rank-0.json").exists() or (
        has_ours and (checkpoint / MANIFEST).exists()
    )
    if model.name != "model" or not is_checkpoint:
        return shards
    files = read_manifest(checkpoint)["files"]
    given = {f"model/{path.name}" for path in shards}
    if whole:
        listed = [name for name in files if name.startswith("model/")]
    else:
        listed = [name for name in files if name in given]
    verify_files(checkpoint, ((name, files[name]) for name in listed))
    if whole and (others := sorted(given - files.keys())):
        log.warning("Left out %s, which is no part of %s.", ", ".join(others), checkpoint)
    return [checkpoint / name for name in listed] or shards


def _shape_in(state: Mapping[str, Any], name: str) -> Sequence[int]:
    if isinstance(state, Safetensors):
        return state.shape(name)  # without reading the tensor
    return state[name].shape


def _is_buffer(entry: Any) -> bool:
    return isinstance(entry, Tensor) and not isinstance(entry, nn.Parameter)


def some(adjective: str, names: list[str]) -> str:
    """Such as "5 missing (a, b, c, ...)"."""
    text = f"{len(names)} {adjective}"
    if not names:
        return text
    shown = ", ".join(names[:3])
    if len(names) > 3:
        shown += ", ..."
    return f"{text} ({shown})"

"""What a checkpoint holds. All of it is keyed by the model's own names, and none by the split."""

import logging
import os
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.checkpoint.calls import Calls
from hvtrain.checkpoint.changes import Changes, changes_since, describe, repeat
from hvtrain.checkpoint.data_position import DataPosition
from hvtrain.checkpoint.encoding import encode
from hvtrain.checkpoint.files import Contents
from hvtrain.checkpoint.identity import Identity
from hvtrain.checkpoint.optimizers import OptimizerState
from hvtrain.checkpoint.reader import BY_NAME, Checkpoint, open_checkpoint
from hvtrain.checkpoint.sliced import joined, weights_behind, with_whole_tensors
from hvtrain.checkpoint.tensors import DealtTensors, Deferred, Tensors, fingerprint
from hvtrain.comm.grid import Grid
from hvtrain.errors import DamagedCheckpointError, InputError, shared
from hvtrain.optim.several import Optimizers, Schedulers
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.pipeline.whole_model import some
from hvtrain.randomness import capture_randomness, restore_randomness
from hvtrain.tree import map_tensors

log = logging.getLogger("hvtrain")


class Checkpointer:
    """`state` has the user's own objects. That of `counters` is the same on every rank."""

    def __init__(
        self,
        model: SplitModel,
        optimizer: Optimizers,
        scheduler: Schedulers,
        state: Mapping[str, Any],
        data: DataPosition,
        counters: Any,
        identity: Identity,
    ) -> None:
        self._identity = identity
        self.has_state = bool(state)
        self.calls = Calls()
        self.model = model
        self.optimizer = optimizer
        self._state = state
        self._data = data
        self._counters = counters
        self._optimizers = OptimizerState(model, optimizer, scheduler)
        self._first: Changes = {}
        self._inherited: list[Changes] = []
        self._loaded: tuple[Path, set[str]] | None = None  # until the next step: what it had frozen
        self._has_trained = self._knows_settings = False

    def before_step(self) -> None:
        self.before_save()
        self._optimizers.overrides.require_none()
        self._has_trained = True
        if self._loaded is not None:
            folder, frozen = self._loaded
            self._loaded = None
            weights = self.model.placement.parameters()
            if odd := [w.name for w in weights if w.tensor.requires_grad == (w.name in frozen)]:
                log.warning(
                    "requires_grad is not as in %s for %s, and stays as this program has it.",
                    *(folder, some("parameter(s)", odd)),
                )

    def require_no_override(self) -> None:
        """Refuse a load that has overridden settings which the program has changed."""
        self._optimizers.overrides.require_none()

    def before_save(self) -> None:
        """The start is noted as late as can be, so that the program's own set-up precedes it."""
        self._first = self._first or describe(self.model.model)
        self._identity.fix()
        self._note_settings()
        self._optimizers.catch_up()

    def contents(self) -> Contents:
        """All ranks call this. It holds the run's own tensors, and no copies."""
        self._optimizers.agree_on_shares()
        of_owner, described = self._states_of_owners()
        with self.model.mesh.world.together():
            return self._own_contents(of_owner, described)

    def load(self, folder: Path, check: Callable[[Checkpoint], None] | None = None) -> None:
        """`check` may refuse the checkpoint, before anything is changed."""
        saved = open_checkpoint(self.model.mesh, folder)
        if check is not None:
            check(saved)
        kept = self._frozen_in_place_of_damaged(saved) if saved.damaged else {}
        self._note_settings()
        with self.model.mesh.world.together():
            self._restore(saved, kept)
        self._counters.load_state_dict(saved.summary)

    def require_encodable(self) -> None:
        """Before training, so that the first save does not find out."""
        encode(self._settings(), {}, "the optimizer, scheduler and state", copy=False)

    def _frozen_in_place_of_damaged(self, saved: Checkpoint) -> dict[str, Tensor]:
        """All of a run's checkpoints link one file, so an earlier one would be no better."""
        model = self.model
        mesh = self.model.mesh
        file = _frozen_file(mesh.here.stage)
        names = []
        if file in saved.damaged:
            owned = model.whole.owned(mesh.here.stage)
            frozen = set(saved.part(saved.twin, "frozen") or ())
            own: Tensors = {n: self._full(tensor) for n, tensor in owned.items() if n in frozen}
            if fingerprint(own) == saved.summary["files"][file]["fingerprint"]:
                names = list(own)
        offers = mesh.world.gather([file, names])
        for damaged, problem in saved.damaged.items():
            answers = [offered for name, offered in offers if name == damaged]
            if not (answers and all(answers)):
                raise shared(DamagedCheckpointError(problem))
            if mesh.rank == 0:
                log.warning("%s. The program's own frozen weights are the same.", problem)
                with suppress(OSError):
                    os.utime(saved.folder / damaged)  # so that the next save does not link it
        entries = model.whole.entries()
        kept = sorted({name for _, offered in offers for name in offered})
        return {name: model.whole.value_of(entries[name], model.masters) for name in kept}

    def _note_settings(self) -> None:
        if not self._knows_settings:
            self._knows_settings = True
            self._optimizers.overrides.note_start()

    def _states_of_owners(self) -> tuple[Tensors, dict[str, Any]]:
        """Of an optimizer sharded by whole tensors: this replica's, and a description of all.

        Each replica writes the tensors that it has, so none travels.
        """
        mesh = self.model.mesh
        tensors = Tensors()
        if not self.model.masters.are_shares:
            return tensors, {}
        with mesh.world.together():
            states = self._optimizers.states_held_alone(self.model.whole.owned(mesh.here.stage))
            own = _encode_part(states, tensors, "optimizer")
        # Replica 0's file describes the state of all, as it does under any other layout.
        return tensors, dict(ChainMap(*mesh.copies.gather(own)))

    def _own_contents(self, of_owner: Tensors, described: dict[str, Any]) -> Contents:
        model = self.model
        mesh = self.model.mesh
        owned = model.whole.owned(mesh.here.stage)
        entries = model.whole.entries()
        parameters: dict[str, Any] = {n: t for n, t in owned.items() if isinstance(t, nn.Parameter)}
        buffers = {name: tensor for name, tensor in owned.items() if name not in parameters}
        frozen = [name for name, parameter in parameters.items() if not parameter.requires_grad]
        parts = self._settings() | {
            "randomness": capture_randomness(self._generators()),
            "data": self._data.state_dict(),
            "calls": self.calls.state_dict(),
            "extras": {n: entry for n, entry in entries.items() if not isinstance(entry, Tensor)},
            # Batch-norm statistics differ by replica; replica 0's are the model's.
            "buffers": buffers if mesh.here.replica else {},
            "changes": changes_since(self._first, model.model, self._inherited),
            "frozen": [w.name for w in model.placement.parameters() if not w.tensor.requires_grad],
        }
        own = Tensors()
        of_optimizer = Tensors()
        text = {key: _encode_part(parts[key], own, key) for key in parts}
        states = _encode_part(self._optimizers.states(parameters), of_optimizer, "optimizer")
        text["optimizer"] = {} if mesh.here.replica else states | described
        weights: Tensors = {name: self._full(tensor) for name, tensor in parameters.items()}
        of_frozen = {name: weights.pop(name) for name in frozen}
        is_sharded = model.masters.are_shares
        weights = DealtTensors(weights, mesh.here.replica, mesh.replicas, is_collective=is_sharded)
        of_optimizer = DealtTensors(
            of_optimizer, mesh.here.replica, mesh.replicas, is_collective=is_sharded
        )
        of_optimizer.update(of_owner)
        if mesh.here.replica == 0:
            weights.update({name: self._full(buffer) for name, buffer in buffers.items()})
        elif not is_sharded:
            of_frozen = {}
        part = f"{mesh.here.stage}.{mesh.here.replica}" if mesh.here.replica else mesh.here.stage
        # The files are those of a job without tensor ranks. Of a stage's, the first writes them.
        writer = Grid(mesh.replicas, mesh.stages).rank_at(mesh.here._replace(tensor_rank=0))
        files = {
            f"rank-{writer}.safetensors": own,
            f"model/stage-{part}.safetensors": weights,
            f"optimizer-{part}.safetensors": of_optimizer,
        }
        summary = {"stages": mesh.stages, "replicas": mesh.replicas}
        summary |= self._counters.state_dict() | {"identity": self._identity.state}
        texts = {f"rank-{writer}.json": text}
        return Contents(summary, texts, files, _frozen_file(mesh.here.stage), of_frozen)

    def _full(self, tensor: Tensor) -> Tensor | Deferred:
        """Whole, and at its full precision."""
        masters = self.model.masters
        widen = self.model.precision.cast_outputs
        encode(tensor, {}, "a weight", copy=False)  # refuses a sparse one
        if masters.is_wider(tensor):
            own = Deferred(tensor.shape, torch.float32, partial(masters.value_of, tensor))
        else:
            dtype = widen(torch.empty(0, dtype=tensor.dtype, device="meta")).dtype
            own = Deferred(tensor.shape, dtype, partial(tensor.detach().to, dtype))
        return joined(self.model, tensor, own)

    def _settings(self) -> dict[str, Any]:
        state = {
            name: with_whole_tensors(self.model, name, _with_values(own.state_dict()))
            for name, own in self._state.items()
        }
        return self._optimizers.settings() | {"state": state}

    def _generators(self) -> list[torch.Generator]:
        return [w.device.generators()[0] for w in self.model.layout.distinct_workers()]

    def _restore(self, saved: Checkpoint, kept: dict[str, Tensor]) -> None:
        for name in self._state:
            if name not in (saved.entries(saved.twin, "state") or ()):
                raise InputError(
                    f"{saved.folder} was saved without state[{name!r}]. Load it into a Trainer "
                    "without that entry, or take only its weights with pipe.load_state_dict."
                )
        changes = [found for rank in saved.row if (found := saved.part(rank, "changes"))]
        with self._optimizers.restoring(saved) if self.optimizer else nullcontext():
            reshaped = {name for found in changes for name in found["shape"]}
            self._restore_weights(saved, kept, reshaped)
        for name, own in self._state.items():
            _restore_state(self.model, saved, name, own)
        if self.optimizer:
            self._restore_changes(saved, changes)
            self._restore_position(saved)

    def _restore_weights(
        self, saved: Checkpoint, kept: dict[str, Tensor], reshaped: set[str]
    ) -> None:
        sources: list[Any] = [kept, saved.part(saved.twin, "extras")]
        sources += [saved.entries(rank, "buffers") for rank in saved.row]
        weights = ChainMap(*sources, saved.weights())  # type: ignore[arg-type]
        try:
            self.model.whole.load(weights, self.model.masters, strict=True, reshaped=reshaped)
        except InputError as error:
            raise InputError(f"{saved.folder} is of another model: {error}") from None

    def _restore_changes(self, saved: Checkpoint, changes: list[Changes]) -> None:
        self._inherited = changes
        if not self._has_trained:  # else the program may have its reasons
            for found in changes:
                repeat(found, self.model.model)
        if changes and self.model.mesh.here.replica == 0:
            frozen = {name for rank in saved.row for name in saved.part(rank, "frozen")}
            self._loaded = saved.folder, frozen

    def _restore_position(self, saved: Checkpoint) -> None:
        self._data.load(saved)
        self.calls.load_state_dict(saved.part(saved.twin, "calls") or {})
        if self.model.mesh.here.replica < saved.replicas:
            restore_randomness(saved.part(saved.twin, "randomness"), self._generators())


def _frozen_file(stage: int) -> str:
    return f"model/frozen-{stage}.safetensors"


def _with_values(state: Any) -> Any:
    """A copy of the model, such as an EMA, has other ranks' weights on the meta device."""
    if not isinstance(state, Mapping):
        return state
    return {key: value for key, value in state.items() if not getattr(value, "is_meta", False)}


@torch.no_grad()
def _restore_state(model: SplitModel, saved: Checkpoint, name: str, own: Any) -> None:
    found = saved.entries(saved.twin, "state", name)
    now = own.state_dict()
    if found is None or not isinstance(now, Mapping):
        own.load_state_dict(saved.part(saved.twin, "state")[name])
        return
    # Under another split, a weight's average was on another rank of the same replica.
    sources: Any = ChainMap(found, *(saved.entries(r, "state", name) or {} for r in saved.row))  # type: ignore[arg-type]
    held = _with_values(now)
    sliced = weights_behind(model, held)
    state = {}
    for key in dict.fromkeys([*now, *found]):
        if key in now and key not in held:
            state[key] = now[key]
        elif key in sources:
            value = sources[key]
            if key in sliced:
                value = model.slices.part(sliced[key], value)
            shape = getattr(now.get(key), "shape", None)
            is_alike = isinstance(value, Tensor) and value.shape == shape
            if isinstance(own, nn.Module) and is_alike:
                state[key] = now[key].copy_(value)  # so that only one is in memory at a time
            else:
                state[key] = map_tensors(torch.clone, value)
    own.load_state_dict(state)


def _encode_part(value: Any, tensors: Tensors, key: str) -> Any:
    if key in BY_NAME:
        return {n: encode(item, tensors, f"{key}/{n}", copy=False) for n, item in value.items()}
    return encode(value, tensors, key, copy=False)

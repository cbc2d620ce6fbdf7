"""The optimizers and schedulers in a checkpoint, keyed by the model's own names."""

import logging
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvtrain.checkpoint.overrides import (
    NOT_SETTINGS,
    Overrides,
    Settings,
    comparable,
    differences,
    numbered_groups,
    settings_of,
)
from hvtrain.checkpoint.reader import Checkpoint
from hvtrain.checkpoint.sliced import joined
from hvtrain.checkpoint.tensors import Deferred
from hvtrain.errors import InputError
from hvtrain.optim.several import Optimizers, Schedulers
from hvtrain.optim.sharded import can_be_cut, per_element
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.pipeline.whole_model import some
from hvtrain.tree import map_tensors

log = logging.getLogger("hvtrain")


class OptimizerState:
    def __init__(self, model: SplitModel, optimizers: Optimizers, schedulers: Schedulers) -> None:
        self._model = model
        self.optimizers = optimizers
        self._schedulers = schedulers
        self._waiting: list[tuple[Optimizer, int, Settings, dict[Tensor, Any]]] = []
        self.overrides = Overrides(model.mesh, optimizers, schedulers)
        self._unjoinable: set[str] = set()  # parameters whose state each replica saves as it is

    def settings(self) -> dict[str, Any]:
        optimizers = self.optimizers
        groups = zip(optimizers.state_dict()["param_groups"], self._names(), strict=True)
        return {
            "optimizer_type": optimizers.name,
            "groups": [group | {"params": names} for group, names in groups],
            # For each group: its optimizer, its place there, and None if the run added it.
            "origins": [
                [n, i, self.overrides.asked.get((n, i))]
                for n, i, _ in numbered_groups(self.optimizers)
            ],
            "scheduler": self._schedulers.state_dict(),
            "asked_of_schedulers": self.overrides.asked_of_schedulers,
            "shares": {n: own for n, own in self._own_states().items() if n in self._unjoinable},
        }

    def agree_on_shares(self) -> None:
        """All ranks call this before a save.

        An 8-bit optimizer keeps tables for blocks of elements, so its shares cannot be joined. It
        does so only for large tensors, and the replicas' shares are not all equally large.
        """
        masters = self._model.masters
        mesh = self._model.mesh
        if not masters.are_shares:
            return
        weights = self._model.placement.parameters()
        shares = {w.name: masters.of(w.tensor) for w in weights if masters.is_cut(w.tensor)}
        own = [
            name
            for name, state in self._own_states().items()
            if name in shares and not can_be_cut(state, shares[name].shape)
        ]
        self._unjoinable = {name for names in mesh.world.gather(own) for name in names}

    def states(self, owned: dict[str, Tensor]) -> dict[str, Any]:
        """Those of these parameters that every replica has or helps to make, whole."""
        masters = self._model.masters
        own = self._own_states()
        states = {n: dict(own[n]) for n in owned if n in own and n not in self._unjoinable}
        if masters.are_shares:
            states = {name: state for name, state in states.items() if masters.is_cut(owned[name])}
        for name, state in states.items():
            for key in per_element(state):
                if masters.are_shares:
                    whole = partial(masters.whole, owned[name], state[key])
                    state[key] = Deferred(owned[name].shape, state[key].dtype, whole)
                if state[key].shape == owned[name].shape:
                    state[key] = joined(self._model, owned[name], state[key])
        return states

    def states_held_alone(self, owned: Mapping[str, Tensor]) -> dict[str, Any]:
        """Those of these parameters that no other replica updates."""
        masters = self._model.masters
        return {
            name: state
            for name, state in self._own_states().items()
            if name in owned
            and masters.is_updated_here(owned[name])
            and not masters.is_cut(owned[name])
        }

    @contextmanager
    def restoring(self, saved: Checkpoint) -> Iterator[None]:
        """Around the loading of the weights, which needs the masters of added groups."""
        if (kind := saved.part(saved.twin, "optimizer_type")) != self.optimizers.name:
            raise InputError(
                f"{saved.folder} was trained with {kind}, not {self.optimizers.name}. To take "
                f"only its weights, call pipe.load_state_dict({str(saved.folder / 'model')!r})."
            )
        self._require_same_shares(saved)
        asked = dict(self.overrides.asked), self.overrides.asked_of_schedulers
        counts = [len(optimizer.param_groups) for optimizer in self.optimizers]
        try:
            self._widen_trained(saved)
            self._add_groups(saved)
            scheduler_rank = self._scheduler_rank(saved)
            yield
            overridden = self._load(saved) + self._load_schedulers(saved, scheduler_rank)
        finally:
            self._hold_back(counts)
        self.overrides.note_load(saved, overridden, *asked)

    def catch_up(self) -> None:
        """Add the groups that the saved run had added, unless the program has by now."""
        while self._waiting:
            optimizer, place, group, state = self._waiting.pop(0)
            self._model.masters.adopt(optimizer)
            held = set(group["params"])
            groups = optimizer.param_groups
            if held:
                alike = [g for g in groups if held & set(g["params"])]
            else:
                alike = groups[place:][:1]
            for own in alike:
                own |= settings_of(group)
            if not alike:
                groups.append(group)
            members = {parameter for own in groups for parameter in own["params"]}
            optimizer.state.update({p: own for p, own in state.items() if p in members})

    def _hold_back(self, counts: list[int]) -> None:
        """Until the next step: `add_param_group` would refuse parameters that are there already."""
        self._waiting = []
        for optimizer, count in zip(self.optimizers, counts, strict=True):
            for place, group in enumerate(optimizer.param_groups[count:], count):
                state = {p: optimizer.state.pop(p) for p in group["params"] if p in optimizer.state}
                self._waiting.append((optimizer, place, group, state))
            del optimizer.param_groups[count:]

    def _own_states(self) -> dict[str, Settings]:
        packed = self.optimizers.state_dict()
        names = [name for group in self._names() for name in group]
        numbers = [number for group in packed["param_groups"] for number in group["params"]]
        pairs = zip(names, numbers, strict=True)
        return {name: packed["state"][n] for name, n in pairs if n in packed["state"]}

    def _require_same_shares(self, saved: Checkpoint) -> None:
        shares = _saved_shares(saved)
        masters = self._model.masters
        weights = self._model.placement.parameters()
        is_elementwise = all(masters.is_cut(w.tensor) for w in weights if w.name in shares)
        is_sharded = masters.are_shares and is_elementwise
        if shares and not (is_sharded and self._model.mesh.replicas == saved.replicas):
            raise InputError(
                f"{saved.folder} holds the state of {self.optimizers.name} in {saved.replicas} "
                "shares that cannot be joined, as an 8-bit optimizer's cannot. Go on with "
                f"optimizer.elementwise = True, shard_optimizer=True and {saved.replicas} replicas "
                "or, to take only its weights, "
                f"call pipe.load_state_dict({str(saved.folder / 'model')!r})."
            )

    def _widen_trained(self, saved: Checkpoint) -> None:
        """A weight that the saved run had thawed needs its master before its value is loaded."""
        frozen = {name for rank in saved.row for name in saved.part(rank, "frozen") or ()}
        held = {
            name
            for rank in saved.row
            for group in saved.part(rank, "groups")
            for name in group["params"]
        }
        trained = {
            name for rank in saved.first_row for name in saved.entries(rank, "optimizer") or ()
        }
        if saved.part(saved.twin, "frozen") is not None:  # the first version does not say
            trained |= held - frozen
        weights = self._model.placement.parameters()
        self._model.masters.widen(weight.tensor for weight in weights if weight.name in trained)

    def _add_groups(self, saved: Checkpoint) -> None:
        held = {name for names in self._names() for name in names}
        free = {w.name: w.tensor for w in self._model.placement.parameters() if w.name not in held}
        added: dict[tuple[int, int, str], Settings] = {}
        for rank in saved.row:
            for group, (number, place, asked) in _saved_groups(saved, rank):
                names = [name for name in group["params"] if name in free]
                if asked is not None or number is None:
                    continue
                # One without a parameter here keeps its place, for the sake of a scheduler.
                if names or (
                    rank == saved.twin and place >= len(self.optimizers[number].param_groups)
                ):
                    blank: Settings = group | {key: [] for key in NOT_SETTINGS if key in group}
                    own = added.setdefault((number, place, repr(settings_of(group))), blank)
                    own["params"] += [free.pop(name) for name in names]
                    own.get("param_names", []).extend(names)
        for key in sorted(added):
            self.optimizers[key[0]].param_groups.append(added[key])
        for optimizer in self.optimizers:
            self._model.masters.adopt(optimizer)

    def _load(self, saved: Checkpoint) -> list[str]:
        """Returns the settings that it has overridden."""
        all_groups = [pair for rank in saved.row for pair in _saved_groups(saved, rank)]
        sources = {name: pair for pair in all_groups for name in pair[0]["params"]}
        by_place = {(o[0], o[1]): (group, o) for group, o in _saved_groups(saved, saved.twin)}
        local = {weight.name: weight.tensor for weight in self._model.placement.parameters()}
        states: Any = ChainMap(*(saved.entries(r, "optimizer") for r in saved.first_row))  # type: ignore[arg-type]
        shares = _saved_shares(saved)
        masters = self._model.masters
        packed: dict[str, Any] = self.optimizers.state_dict()
        before = packed["state"]
        packed["state"] = {}
        overridden = []
        for (n, index, _), group, names in zip(
            numbered_groups(self.optimizers), packed["param_groups"], self._names(), strict=True
        ):
            found = (sources[name] for name in names if name in sources)
            source = next(found, None)
            if not names:
                source = by_place.get((n, index))
            if source:
                settings = settings_of(source[0])
                asked = source[1][2]
                group |= settings
                if (mine := self.overrides.asked.get((n, index))) is not None:
                    # The first version does not say what was asked, and a scheduler moves the rate.
                    known = asked or {}
                    if not known and "initial_lr" in mine:
                        known = {"lr": mine.get("lr")}
                    overridden += differences(mine, known, comparable(settings))
                    self.overrides.asked[n, index] = asked or mine
            for name, number in zip(names, group["params"], strict=True):
                if name in local and name in shares:
                    packed["state"][number] = map_tensors(torch.clone, shares[name])
                elif name in local and name in states and masters.is_updated_here(local[name]):
                    packed["state"][number] = self._placed(
                        local[name], states[name], before.get(number, {})
                    )
        self.optimizers.load_state_dict(packed)
        held = {name for names in self._names() for name in names}
        odd = [name for name in local if (name in held) != (name in sources)]
        if odd and self._model.mesh.here.replica == 0:
            log.warning(
                "The optimizer and that of %s differ by %s, so the run will not go on as it was.",
                *(saved.folder, some("parameter(s)", odd)),
            )
        return overridden

    @torch.no_grad()
    def _placed(self, parameter: Tensor, saved: Settings, before: Settings) -> Settings:
        """On its device at once, and in the memory of the state `before`, if there was any."""
        masters = self._model.masters
        slices = self._model.slices
        shape = slices.whole_shape(parameter)
        sliced = [key for key in per_element(saved) if saved[key].shape == shape]
        own = saved | {key: slices.part(parameter, saved[key]) for key in sliced}
        state = masters.part_of_state(parameter, own)
        updated = masters.of(parameter)
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dim() and value.shape == updated.shape:
                room = before.get(key)
                if not (isinstance(room, Tensor) and _kind(room) == _kind(value)):
                    room = torch.empty_like(updated, dtype=value.dtype)  # its strides too
                state[key] = room.copy_(value)
            else:
                state[key] = map_tensors(torch.clone, value)
        return state

    def _scheduler_rank(self, saved: Checkpoint) -> int:
        groups = len(self.optimizers.param_groups)
        for rank in (saved.twin, *saved.first_row):
            state = saved.part(rank, "scheduler")
            if isinstance(state, list):
                count = len(state)
            else:
                count = int(state is not None)
            fits = count == len(self._schedulers) and len(saved.part(rank, "groups")) == groups
            if fits or not self._schedulers:
                return rank
        raise InputError(
            f"{saved.folder} has no scheduler for an optimizer with {groups} parameter group(s). "
            "Build the optimizer and scheduler as the run that saved it did, keeping empty groups."
        )

    def _load_schedulers(self, saved: Checkpoint, rank: int) -> list[str]:
        if not self._schedulers:
            return []
        self._schedulers.load_state_dict(saved.part(rank, "scheduler"))
        mine = self.overrides.asked_of_schedulers
        self.overrides.asked_of_schedulers = saved.part(rank, "asked_of_schedulers") or mine
        return [
            f"the scheduler's {difference}"
            for own, asked, now in zip(
                mine, self.overrides.asked_of_schedulers, self._schedulers, strict=False
            )
            for difference in differences(own, asked, comparable(now.state_dict()))
        ]

    def _names(self) -> list[list[str]]:
        names = {self._model.masters.of(p): n for n, p in self._model.model.named_parameters()}
        names |= {parameter: name for name, parameter in self._model.model.named_parameters()}
        return [[names[p] for p in group["params"]] for group in self.optimizers.param_groups]


def _saved_shares(saved: Checkpoint) -> Mapping[str, Settings]:
    """Of the saved replica that this one takes after."""
    tables: list[Any] = [saved.entries(rank, "shares") or {} for rank in saved.row]
    return ChainMap(*tables)


def _saved_groups(saved: Checkpoint, rank: int) -> list[tuple[Settings, list[Any]]]:
    groups = saved.part(rank, "groups")
    return list(zip(groups, saved.part(rank, "origins") or [[None] * 3] * len(groups), strict=True))


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype

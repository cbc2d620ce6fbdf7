"""One stage's view of one forward pass of an unmodified model: its copies of foreign tensors."""

from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.bits import is_dense
from hvtrain.errors import InputError
from hvtrain.internals import base_of, editable, inside_custom_function, version_of
from hvtrain.pipeline.channels.base import Label
from hvtrain.pipeline.stage import Cut, Stage
from hvtrain.trace.observer import Crossing
from hvtrain.tree import SINGLE_TENSOR, flatten

_STAGE = "_hvtrain_stage"  # an attribute, because a weak dictionary costs too much per operation


class _Copy(NamedTuple):
    original: Tensor
    home: int
    local: Tensor
    version: int


@dataclass
class SharedForward:
    """What the stages of one forward pass share."""

    stages: dict[int, Stage]
    homes: dict[int, int]  # from the id of each weight to its stage
    microbatch: int
    # By storage: tensors that a later stage has edited in place, so that its copy is the truth.
    edited: dict[int, _Copy] = field(default_factory=dict)
    serials: Any = field(default_factory=count)


class StageScope:
    def __init__(self, stage: Stage, forward: SharedForward) -> None:
        self.stage = stage.index
        self.forward = forward
        self.device = stage.worker.device.torch_device
        self._router = stage.router
        self._tied = stage.tied
        self._training = stage.current.training
        self._stages = forward.stages
        self._homes = forward.homes
        self._copies: dict[int, _Copy] = {}

    def adopt(self, result: Any) -> None:
        if isinstance(result, Tensor):
            if id(result) not in self._homes and result.is_cpu == (self.device.type == "cpu"):
                result.__dict__[_STAGE] = self.stage
        elif isinstance(result, tuple | list):
            for item in result:
                self.adopt(item)

    def localise_argument(self, value: Any) -> Any:
        """A list or a dict stays the caller's own object, since the callee may add to it."""
        if isinstance(value, Tensor):
            return self.localise(value)
        if type(value) is tuple:
            return tuple(map(self.localise_argument, value))
        if type(value) is list or type(value) is dict:
            held: Any = value
            keys = range(len(held)) if type(held) is list else list(held)
            for key in keys:
                if id(held[key]) not in self._homes:  # a weight's copy must not outlive the pass
                    held[key] = self.localise_argument(held[key])
        return value

    def localise(self, tensor: Tensor) -> Tensor:
        home = self._homes.get(id(tensor))
        if home == self.stage:
            return tensor
        if home is not None:
            return self._borrow(tensor)
        home = tensor.__dict__.get(_STAGE, self.stage)
        if home == self.stage or home not in self._stages:
            return tensor
        base = _dense_base(tensor)
        if base is None:
            return self._copy_of(tensor, home)
        # Views travel as their base, so that an edit through one shows through the others.
        if id(base) in self._homes:
            whole = self.localise(base)
        else:
            whole = self._copy_of(base, home)
        offset = whole.storage_offset() + tensor.storage_offset() - base.storage_offset()
        view = whole.as_strided(tensor.shape, tensor.stride(), offset)
        self.adopt(view)
        return view

    def graph_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is not torch.autograd.grad:
            edited = self._copies.get(id(args[0]))
            if edited and version_of(edited.local) != edited.version:
                args = edited.local, *args[1:]
            return func(*args, **kwargs)
        for tensor in flatten(args[1])[0]:
            if self._homes.get(id(tensor), tensor.__dict__.get(_STAGE, self.stage)) != self.stage:
                raise InputError(
                    f"Stage {self.stage} calls torch.autograd.grad for {_describe(tensor)} from "
                    "another stage, but autograd ends at each boundary. Split the model elsewhere."
                )
        self.adopt(gradients := func(*args, **kwargs))
        return gradients

    def close(self) -> None:
        """Pass on the stage's in-place edits to later stages, and to the tensors' homes."""
        for copy in self._copies.values():
            if version_of(copy.local) == copy.version:
                continue
            storage = _storage(copy.original)
            if sum(_storage(other.original) == storage for other in self._copies.values()) > 1:
                raise self._aliased(copy.original)
            self.forward.edited[storage] = copy
            if not copy.original.requires_grad:  # it may be state that outlives the pass
                edited = self._move(copy.local, self.stage, copy.home)[1]
                with self._stages[copy.home].worker.active():
                    copy.original.copy_(edited)
        self._tied.write_back(self.stage)

    def _borrow(self, tensor: Tensor) -> Tensor:
        self._refuse_inside_custom_function(tensor)
        copy = self._tied.borrow(tensor, self.stage)
        self.adopt(copy)
        return copy

    def _copy_of(self, original: Tensor, home: int) -> Tensor:
        self._refuse_inside_custom_function(original)
        if known := self._copies.get(id(original)):
            return known.local
        source = original
        source_stage = home
        if edited := self.forward.edited.get(_storage(original)):
            if edited.original is not original:
                raise self._aliased(original)
            source = edited.local
            source_stage = edited.local.__dict__[_STAGE]
        crossing, local = self._move(source, source_stage, self.stage)
        if self._training and source.requires_grad:
            label = Label(_describe(source), SINGLE_TENSOR)
            microbatch = self.forward.microbatch
            sender, receiver = (self._stages[s].saved[microbatch] for s in crossing[:2])
            sender.exports.append(Cut(crossing, [source], label))
            receiver.imports.append(Cut(crossing, [local], label))
            with torch.enable_grad():  # the first use may be under no_grad, and the next not
                local = editable(local.requires_grad_())
        self.adopt(local)
        self._copies[id(original)] = _Copy(original, home, local, version_of(local))
        return local

    def _move(self, tensor: Tensor, source: int, target: int) -> tuple[Crossing, Tensor]:
        forward = self.forward
        crossing = Crossing(source, target, forward.microbatch, "forward", next(forward.serials))
        if not tensor.requires_grad:
            # It may be state that the next micro-batch edits while this copy is pending.
            with self._stages[source].worker.active():
                tensor = tensor.clone()
        return crossing, self._router.move(crossing, tensor, _describe(tensor))

    def _refuse_inside_custom_function(self, tensor: Tensor) -> None:
        if self._training and inside_custom_function() and tensor.requires_grad:
            raise InputError(
                f"In stage {self.stage}, a custom autograd function was given {_describe(tensor)} "
                "straight from another stage, so its gradient could not be sent back. Pass it as "
                "`x.view_as(x)` or through a module, or split the model elsewhere."
            )

    def _aliased(self, tensor: Tensor) -> InputError:
        return InputError(
            f"Stage {self.stage} uses {_describe(tensor)} from an earlier stage, which was edited "
            "in place through a detached alias. Edit a clone, or split the model elsewhere."
        )


def stage_of(tensor: Tensor | None) -> int | None:
    return getattr(tensor, _STAGE, None)


def set_stage(tensor: Tensor, stage: int) -> None:
    setattr(tensor, _STAGE, stage)


def _dense_base(view: Tensor) -> Tensor | None:
    base = base_of(view)
    if base is None or base.dtype != view.dtype or base.requires_grad != view.requires_grad:
        return None
    if not is_dense(base):  # a copy would not be laid out like the original
        return None
    return base


def _storage(tensor: Tensor) -> int:
    if tensor.layout is torch.strided:
        return id(tensor.untyped_storage())
    return id(tensor)


def _describe(tensor: Tensor) -> str:
    return f"a {str(tensor.dtype).removeprefix('torch.')} tensor of shape {list(tensor.shape)}"

"""A torch-function mode under which the model's own `forward` runs, uncut, on one device.

A module has its weights only while it is being called. One that is used from outside its module
is fetched for that operation alone.

A graph would keep every weight that it has used. So it begins anew at the result of each
operation on a weight, and what remains at the end is its tail: the way from the last layers'
results to the loss. That is enough to tell how the loss weighs each example.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain.bits import address_of
from hvtrain.devices.base import Device
from hvtrain.internals import no_function_modes, tensor_tables
from hvtrain.pipeline.logits import tables
from hvtrain.pipeline.logits.deferred import deferred_linear
from hvtrain.pipeline.proof.compare import Sample, sample_of
from hvtrain.pipeline.proof.lending import Lending, Place
from hvtrain.pipeline.proof.steady import CannotRun, Conditions, jittered
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.pipeline.unmodified.calls import is_edit
from hvtrain.tree import ATOMS, flatten, map_tensors, unflatten
from hvtrain.weights.levels import widen
from hvtrain.weights.quantised import is_4bit
from hvtrain.weights.slots import is_constant, weights_of

_IS_WEIGHT = "_hvtrain_weight"  # on a borrowed weight, and on what is made of weights alone
_LEAF = "_hvtrain_leaf"
_KEPT_BYTES = 2**20  # a buffer up to this size stays for the whole trial, for it may be state
_TENSOR: Any = Tensor
_OF_THE_SHAPE = {_TENSOR.shape.__get__, _TENSOR.ndim.__get__, Tensor.size, Tensor.dim, Tensor.numel}
_OF_THE_PLACE = {
    getattr(Tensor, name).__get__ for name in ("device", "dtype", "is_cuda", "is_cpu", "is_meta")
}


class Leaf(NamedTuple):
    """A layer's result."""

    name: str
    sample: Sample


class Whole(TorchFunctionMode):
    """It serves for one trial: a call of the model, or several that follow on from each other."""

    def __init__(
        self,
        model: SplitModel,
        modules: dict[nn.Module, str],
        lending: Lending,
        conditions: Conditions,
    ) -> None:
        super().__init__()
        workers = model.layout.workers
        self.device: Device = workers[model.layout.stages - 1].device
        self._modules = modules
        self._lending = lending
        self._conditions = conditions
        self._weights = {
            (module, key): tensor
            for module in modules
            for key, tensor in weights_of(module).items()
        }
        self._holders = {module for module, _ in self._weights}
        self._places = {id(tensor): place for place, tensor in self._weights.items()}
        self._homes = {id(t): weight.device for t, weight in model.placement.held.items()}
        self._kept: dict[int, Tensor] = {}  # by the id of the weight that each stands for
        self._calls: list[tuple[nn.Module, dict[str, Tensor]]] = []
        self._leaves: Counter[str] = Counter()
        self._serials = count()
        self._is_in_model = False
        self.largest = 0  # bytes, of any result of an operation that is not made of weights
        self.dtypes: set[torch.dtype] = set()  # of those results

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around one call of the model. The loss may follow, with the mode still on."""
        self._leaves.clear()
        self._is_in_model = True
        with ExitStack() as hooks:
            for module in self._holders:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield
        self._is_in_model = False

    def note_write(self, tensor: Tensor) -> None:
        """A weight that the model edits must stay edited for its next call."""
        with no_function_modes():
            address = address_of(tensor)
            for module, originals in self._calls:
                for key, copy in weights_of(module).items():
                    if key in originals and address and address_of(copy) == address:
                        self._kept[id(originals[key])] = copy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _OF_THE_SHAPE:
            return func(*args, **kwargs)
        if func in _OF_THE_PLACE:
            if id(args[0]) in self._places:
                return func(self._sample_of(args[0]))
            return func(args[0])
        name = getattr(func, "__name__", "")
        operands = list[Tensor]()
        with no_function_modes():  # the mode below this one need not see its bookkeeping
            if func is nn.functional.embedding and kwargs.get("max_norm") is None:
                args, kwargs = self._with_few_rows(args, kwargs)
            args = self._localise(args, operands)
            kwargs = dict(zip(kwargs, self._localise(kwargs.values(), operands), strict=True))
            weights = [tensor for tensor in operands if _IS_WEIGHT in tensor.__dict__]
            is_layer = any(weight.numel() > 1 for weight in weights) and not is_edit(name)
            if not self._conditions.batch_statistics and is_edit(name) and self._is_state(args[0]):
                return args[0]
        if weights and len(weights) == len(operands):
            result = func(*args, **kwargs)
            for tensor in flatten(result)[0]:
                tensor.__dict__[_IS_WEIGHT] = True
            return result
        if self._is_in_model and is_layer and func is not deferred_linear:
            result = self._layer(func, args, kwargs, operands)
        else:
            result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            with no_function_modes():
                self.largest = max(self.largest, result.numel() * result.itemsize)
                self.dtypes.add(result.dtype)
        return result

    def _with_few_rows(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A look-up in only those rows of a table that it needs, since tables are the largest."""
        ids, table = args
        if not self._is_large_and_elsewhere(table) or ids.is_meta or ids.is_nested:
            return args, kwargs
        rows, places = ids.cpu().unique(return_inverse=True)
        if not len(rows) or rows[0] < 0 or rows[-1] >= len(table):
            return args, kwargs  # for PyTorch's own error
        few = self.device.upload(self._lending.fetch_rows(self._places[id(table)], rows))
        if self._conditions.in_float32:
            few = widen(few)
        few.__dict__[_IS_WEIGHT] = True
        return (self.device.upload(places), few), kwargs | {"padding_idx": None}

    def _is_large_and_elsewhere(self, table: Tensor) -> bool:
        is_lent = type(table) is nn.Parameter and id(table) in self._places and table.is_meta
        return is_lent and id(table) not in self._kept and table.numel() >= tables.LARGE_TABLE

    def _is_state(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        address = address_of(value)
        kept = (tensor for tensor in self._kept.values() if tensor is not None)
        return bool(address) and any(address_of(tensor) == address for tensor in kept)

    def _layer(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        """An operation of the data with a weight."""
        with torch.no_grad():
            result = func(*args, **kwargs)
        with no_function_modes():
            return self._as_leaves(result, operands)

    def _as_leaves(self, result: Any, operands: list[Tensor]) -> Any:
        tensors, structure = flatten(result)
        for index, tensor in enumerate(tensors):
            if not tensor.is_floating_point() or any(tensor is operand for operand in operands):
                continue
            tensor = jittered(tensor.detach(), self._conditions.jitter, next(self._serials))
            tensors[index] = tensor
            if torch.is_grad_enabled() and tensor.layout is torch.strided:
                module = self._modules[self._calls[-1][0]] if self._calls else ""
                self._leaves[module] += 1
                name = f"result {self._leaves[module]} of '{module}'"
                tensors[index] = _from_new_leaf(tensor.contiguous(), name)
        return unflatten(tensors, structure)

    def _localise(self, values: Any, operands: list[Tensor]) -> list[Any]:
        local = list(values)
        here = self.device.torch_device
        for index, value in enumerate(local):
            if type(value) in ATOMS:
                continue
            if isinstance(value, Tensor):
                if id(value) in self._places:
                    local[index] = self._borrow(value)
                elif value.is_cuda and value.device != here:
                    local[index] = value.to(here)
                operands.append(local[index])
            elif type(value) in (tuple, list):
                local[index] = type(value)(self._localise(value, operands))
            elif isinstance(value, torch.device) and value.type in ("meta", here.type):
                local[index] = here
        return local

    def _borrow(self, weight: Tensor) -> Tensor:
        if id(weight) in self._kept:
            return self._kept[id(weight)]
        is_here = self._homes.get(id(weight), self.device) is self.device and not weight.is_meta
        if type(weight) not in (Tensor, nn.Parameter) and not is_4bit(weight):  # it may hold more
            if not is_here:
                raise CannotRun(f"its weights of class {type(weight).__name__} cannot be lent")
            return weight
        if weight.is_meta:
            copy = self._lending.fetch(self._places[id(weight)], self.device)
        elif is_here:
            copy = weight.detach()
        else:
            copy = self.device.upload(weight.detach())
        if self._conditions.in_float32:
            copy = widen(copy)
        if isinstance(weight, nn.Parameter):
            copy = nn.Parameter(copy, requires_grad=False)
        elif copy.numel() * copy.itemsize <= _KEPT_BYTES and not is_constant(weight):
            self._kept[id(weight)] = copy
            return copy
        copy.__dict__.update(weight.__dict__)
        copy.__dict__[_IS_WEIGHT] = True
        return copy

    def _sample_of(self, weight: Tensor) -> Tensor:
        """An empty tensor of the type and on the device that the weight has once borrowed."""
        sample = torch.empty(0, dtype=weight.dtype, device=self.device.torch_device)
        if self._conditions.in_float32:
            return widen(sample)
        return sample

    def _enter(self, module: nn.Module, args: Any) -> Any:
        """An extension's kernel takes its weights from the module, unseen by any mode."""
        originals: dict[str, Tensor] = {}
        self._calls.append((module, originals))
        only_looks_up = type(module).forward is nn.Embedding.forward and module.max_norm is None
        with no_function_modes():
            for key, weight in weights_of(module).items():
                if only_looks_up and self._is_large_and_elsewhere(weight):
                    continue
                if id(weight) in self._places:
                    originals[key] = weight
                    _table_of((module, key))[key] = self._borrow(weight)
            if any(map(is_4bit, originals.values())):  # its autograd function would keep them
                return map_tensors(Tensor.detach, args)
        return None

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if not self._calls or self._calls[-1][0] is not module:
            return  # a hook before ours has failed
        with no_function_modes():
            for key, weight in self._calls.pop()[1].items():
                table = _table_of((module, key))
                copy = table[key]
                table[key] = weight
                if id(weight) in self._kept:  # the module may have replaced it
                    self._kept[id(weight)] = copy


def leaf_of(tensor: Tensor) -> Leaf | None:
    """For a tensor at which the graph's tail begins."""
    return tensor.__dict__.get(_LEAF)


def _from_new_leaf(value: Tensor, name: str) -> Tensor:
    """The leaf has no memory, since a residual stream's graph keeps those of all its layers."""
    zeros = value.new_zeros(()).expand_as(value).requires_grad_()
    zeros.__dict__[_LEAF] = Leaf(name, sample_of(value))
    return value + zeros


def _table_of(place: Place) -> dict[str, Any]:
    module, key = place
    parameters, buffers = tensor_tables(module)
    if key in parameters:
        return parameters
    return buffers

"""Follow each NaN and infinity back to the operation that made it. For reruns: it is slow.

Every non-finite tensor carries its origin, inherited from the operand that made it so. A mask's
-inf therefore accuses no one unless it really reaches the loss or a gradient.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hvtrain import internals
from hvtrain.bits import has_range
from hvtrain.comm.group import Group
from hvtrain.comm.progress import Progress
from hvtrain.devices.worker import Worker
from hvtrain.internals import (
    TorchDispatchMode,
    current_node,
    no_dispatch,
    no_function_modes,
)
from hvtrain.trace.observer import Crossing, Names, Observer
from hvtrain.tree import flatten

Origin = dict[str, Any]  # JSON, so that ranks can share it

_FINITE, _MINUS_INF, _PLUS_INF, _NAN = range(4)
_VALUES = ("finite", "-inf", "inf", "nan")
_TAKES_MASKS = ("softmax", "attention", "logsumexp")
_PADDED_WITH_INF = ("logsumexp", "log_sumexp")  # what CUDA's attention keeps for its backward pass
_UNINITIALISED = ("empty", "new_empty", "resize")


class _Operand(NamedTuple):
    severity: int
    description: dict[str, Any]


class OriginTracker(TorchDispatchMode, Observer):
    serialise = True

    def __init__(self, model: nn.Module, progress: Progress, boundaries: Observer) -> None:
        super().__init__()
        self._boundaries = boundaries
        self.sent: dict[str, Origin] = {}
        self._model = model
        self._progress = progress
        self._taints: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        self._names = {
            id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        self._modules: list[str | None] = []
        self._first_nodes: list[int] = []  # where each module's share of the autograd graph begins
        self._node_owners: list[str | None] = []
        self._order = count()

    @contextmanager
    def tracking(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):
                    continue
                # Outermost, so that what the user's own hooks do counts as the module's.
                enter = module.register_forward_pre_hook(partial(self._enter, name), prepend=True)
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            # A compiled graph would hide its operations.
            with torch.compiler.set_stance("force_eager"), self:
                yield

    @contextmanager
    def inside(self, name: str) -> Iterator[None]:
        depth = len(self._modules)
        self._enter(name)
        try:
            yield
        finally:
            del self._modules[depth + 1 :]  # leaving `forward` at a cut skips the modules' hooks
            self._leave()

    def origin_of(self, tensor: Tensor) -> Origin | None:
        """None if the tensor is finite."""
        with no_dispatch(), no_function_modes():
            operand = _inspect(tensor)
            if operand.severity:
                return self._source(tensor, operand)
            return None

    def entered(self, microbatch: int, tensors: Sequence[Tensor], names: Names) -> None:
        for index, tensor in enumerate(tensors):
            if (operand := _inspect(tensor)).severity:
                origin = self._born("input", operand, name=names()[index])
                self._taints[tensor.untyped_storage()] = origin | {"microbatch": microbatch}

    def sending(
        self, crossing: Crossing, worker: Worker, tensors: Sequence[Tensor], names: Names
    ) -> list[Tensor]:
        for index, tensor in enumerate(tensors):
            if origin := self.origin_of(tensor):
                self.sent[_key(crossing, index)] = origin
        return self._boundaries.sending(crossing, worker, tensors, names)

    def received(
        self,
        crossing: Crossing,
        worker: Worker,
        tensors: Sequence[Tensor],
        names: Names,
        sent_fingerprints: Sequence[Tensor] | None,
    ) -> None:
        self._boundaries.received(crossing, worker, tensors, names, sent_fingerprints)
        for index, tensor in enumerate(tensors):
            if (operand := _inspect(tensor)).severity:
                origin = self._born("arrival", operand, key=_key(crossing, index))
                self._taints[tensor.untyped_storage()] = origin

    def summing(self, term: Tensor, group: Group) -> None:
        """The sum over the tensor ranks takes the place of `term`, and may inherit from any."""
        own = self.origin_of(term)
        with no_function_modes():
            origins = zip(group.ranks, group.gather(own), strict=True)
            for rank, origin in origins:
                if own is None and origin is not None:
                    self._taints[term.untyped_storage()] = {"rank": rank} | origin
                    return

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if func.is_view or name.startswith(_UNINITIALISED):
            with no_function_modes():
                return func(*args, **kwargs)
        schema = internals.schema_of(func)
        with no_function_modes():
            operands = _tensors(schema.arguments, args) + flatten(kwargs)[0]
            if name in ("copy_", "fill_", "zero_"):
                operands = operands[1:]  # its old contents are of no account
            # An in-place operation is about to destroy the evidence. So is batch norm, whose
            # schema does not say that it edits its statistics.
            before = None
            if schema.is_mutable or "batch_norm" in name:
                before = [_inspect(tensor) for tensor in operands]
            result = func(*args, **kwargs)
            returns = schema.returns
            outputs = _tensors(returns, result if len(returns) > 1 else [result])
            if before is not None:
                pairs = zip(operands, before, strict=True)
                outputs += [t for t, found in pairs if _inspect(t).severity > found.severity]
            for output in outputs:
                if (made := _inspect(output)).severity:
                    before = before or [_inspect(tensor) for tensor in operands]
                    origin = self._blame(name, made, list(zip(operands, before, strict=True)))
                    self._taints[output.untyped_storage()] = origin
        return result

    def _blame(self, name: str, made: _Operand, operands: list[tuple[Tensor, _Operand]]) -> Origin:
        worst = max((operand.severity for _, operand in operands), default=_FINITE)
        takes_masks = name in ("add", "add_") or any(word in name for word in _TAKES_MASKS)
        if worst == _FINITE or (worst == _MINUS_INF < made.severity and takes_masks):
            inputs = [operand.description for _, operand in operands if operand.description]
            return self._born("operation", made, operation=name, inputs=inputs[:4])
        sources = [self._source(t, found) for t, found in operands if found.severity == worst]
        return min(sources, key=lambda origin: origin["order"])

    def _source(self, tensor: Tensor, operand: _Operand) -> Origin:
        if origin := self._taints.get(tensor.untyped_storage()):
            return origin
        if name := self._names.get(id(tensor)) or self._names.get(id(internals.base_of(tensor))):
            return self._born("weight", operand, name=name)
        return self._born("operation", operand, operation="a constant or an extension", inputs=[])

    def _born(self, cause: str, made: _Operand, **details: Any) -> Origin:
        position = self._progress.position
        where = {"phase": "forward", "module": self._current_module(), "node": None}
        if not self._modules and (node := current_node()) is not None:
            where = {"phase": "backward", "module": self._owner(node), "node": node.name()}
        return {
            "cause": cause,
            "value": _VALUES[made.severity],
            "order": next(self._order),
            "stage": position.stage,
            "microbatch": position.microbatch,
            **where,
            "output": made.description,
            **details,
        }

    def _current_module(self) -> str | None:
        if self._modules:
            return self._modules[-1]
        return None

    def _owner(self, node: Any) -> str | None:
        if hasattr(node, "variable"):
            name = self._names.get(id(node.variable))
            return name and name.rpartition(".")[0]
        index = bisect_right(self._first_nodes, internals.node_number(node))
        if index:
            return self._node_owners[index - 1]
        return None

    def _enter(self, name: str, *_: Any) -> None:
        self._modules.append(name)
        self._mark_graph()

    def _leave(self, *_: Any) -> None:
        if self._modules:
            self._modules.pop()
        self._mark_graph()

    def _mark_graph(self) -> None:
        if current_node() is None:  # nodes are numbered thread by thread
            self._first_nodes.append(internals.next_node_number())
            self._node_owners.append(self._current_module())


def _tensors(fields: Sequence[Any], values: Sequence[Any]) -> list[Tensor]:
    pairs = zip(fields, values, strict=False)
    return flatten([value for field, value in pairs if field.name not in _PADDED_WITH_INF])[0]


def _inspect(tensor: Tensor) -> _Operand:
    readable = tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested
    if not readable or not has_range(tensor):
        return _Operand(_FINITE, {})
    if hasattr(tensor, "device_mesh") or not tensor.untyped_storage().nbytes():
        return _Operand(_FINITE, {})  # FSDP's wrapper of a slice, or a weight that it has freed
    with no_dispatch(), no_function_modes():
        low, high = (limit.item() for limit in torch.aminmax(tensor.detach()))
    description = {
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "min": low,
        "max": high,
    }
    if math.isnan(low) or math.isnan(high):
        return _Operand(_NAN, description)
    if high == math.inf:
        return _Operand(_PLUS_INF, description)
    if low == -math.inf:
        return _Operand(_MINUS_INF, description)
    return _Operand(_FINITE, description)


def _key(crossing: Crossing, index: int) -> str:
    return "/".join(map(str, (*crossing, index)))

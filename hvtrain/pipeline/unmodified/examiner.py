"""Watch one call of a block, to see whether it leaves any trace beside its result."""

import weakref
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain.internals import no_function_modes, python_references
from hvtrain.pipeline.unmodified.calls import Operands
from hvtrain.pipeline.unmodified.python_state import state_within_reach, surroundings
from hvtrain.tree import ATOMS, flatten
from hvtrain.weights.slots import tensors_of

# Calls that reach beyond a block: into the graph around it, or to memory that NumPy can edit.
GRAPH_CALLS = frozenset({"register_hook", "retain_grad", "grad", "backward"})
NUMPY_CALLS = frozenset({"numpy", "__array__"})
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Sealing(Enum):
    SEALED = auto()
    OBSERVED = auto()  # only its hooks leave a trace, and that holds no tensor
    OPEN = auto()


class Examiner(TorchFunctionMode):
    """`elsewhere` lists what the rest of the forward pass holds, and hooks may edit."""

    def __init__(
        self, block: nn.Module, elsewhere: Callable[[], list[Any]], self_contained: bool
    ) -> None:
        super().__init__()
        self._block = block
        self._elsewhere = elsewhere
        self._self_contained = self_contained
        self._made: dict[int, weakref.ref[Tensor]] = {}
        self._known = set(map(id, tensors_of([block])))
        self._is_open = False

    def examine(self, call: Callable[..., Any], arguments: Arguments) -> tuple[Any, Sealing]:
        with no_function_modes():
            inputs = [weakref.ref(tensor) for tensor in flatten(arguments)[0]]
            self._known |= {id(reference()) for reference in inputs}
            before = [*map(python_references, inputs)], surroundings(self._block)
            elsewhere = state_within_reach(self._elsewhere())
        with self:
            result = call(self._block, arguments)
        with no_function_modes():
            if self._is_open or not (are_plain(arguments) and is_plain(result)):
                return result, Sealing.OPEN
            returned = _ids_in(result)

            def kept(reference: weakref.ref[Tensor]) -> int:
                return python_references(reference) - returned.count(id(reference()))

            after = [*map(kept, inputs)], surroundings(self._block)
            if before != after or any(map(kept, self._made.values())):
                return result, Sealing.OPEN
            if elsewhere != state_within_reach(self._elsewhere()):
                return result, Sealing.OBSERVED
            return result, Sealing.SEALED

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        operands = Operands(name, args, kwargs)
        if name in GRAPH_CALLS or name in NUMPY_CALLS or operands.generators:
            self._is_open = True
        if self._self_contained and not all(map(self._is_own, operands.tensors)):
            self._is_open = True
        for tensor in flatten(result)[0]:
            if id(tensor) not in self._known:
                self._made[id(tensor)] = weakref.ref(tensor)
        return result

    def _is_own(self, tensor: Tensor) -> bool:
        return id(tensor) in self._known or id(tensor) in self._made


def is_plain(value: Any) -> bool:
    """Tensors, and nothing that a block could change."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return isinstance(value, Tensor | torch.device) or type(value) in ATOMS


def are_plain(arguments: Arguments) -> bool:
    args, kwargs = arguments
    return is_plain((*args, *kwargs.values()))


def _ids_in(plain: Any) -> list[int]:
    if type(plain) is tuple:
        return [found for item in plain for found in _ids_in(item)]
    return [id(plain)]

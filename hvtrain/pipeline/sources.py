"""Which loaded weights `prepare` makes each new one from, so that a rank loads those too.

It copies them for a reference model, takes their mean for new tokens, and their norms for DoRA.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from hvtrain.bits import has_storage
from hvtrain.internals import READ_OPERATORS, TorchDispatchMode
from hvtrain.tree import flatten


class Sources(TorchDispatchMode):
    """Follows `prepare` on a model whose `loaded` weights are on the meta device."""

    def __init__(self, loaded: Iterable[Tensor]) -> None:
        super().__init__()
        # By memory, which views share, and which `weight.data = ...` carries along.
        self._of: WeakKeyDictionary[UntypedStorage, frozenset[Tensor]] = WeakKeyDictionary()
        for weight in loaded:
            self._of[weight.untyped_storage()] = frozenset([weight])
        self.read: set[Tensor] = set()  # Python has seen a value, which may then go anywhere

    def of(self, tensors: Iterable[Tensor]) -> frozenset[Tensor]:
        storages = (tensor.untyped_storage() for tensor in tensors if has_storage(tensor))
        return frozenset().union(*(self._of.get(storage, ()) for storage in storages))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = flatten((args, kwargs))[0]
        sources = self.of(operands)
        if func.overloadpacket.__name__ in READ_OPERATORS and any(t.is_meta for t in operands):
            self.read |= sources
            if func.overloadpacket.__name__ == "equal":
                return False
            # Any number will do: the real model is prepared again, with these weights loaded.
            return torch.ones((), dtype=operands[0].dtype, device="cpu").item()
        result = func(*args, **(kwargs or {}))
        if sources:
            for tensor in filter(has_storage, flatten(result)[0]):
                self._of[tensor.untyped_storage()] = sources | self.of([tensor])
        return result

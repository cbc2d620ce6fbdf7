"""Count the operations that would each launch a kernel on a GPU."""

from collections import Counter
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

_FREE = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "_record_function")


class OperationCounter(TorchDispatchMode):
    """Views and allocations are left out."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    @property
    def total(self) -> int:
        return self.counts.total()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not func.is_view and not name.startswith(_FREE):
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))

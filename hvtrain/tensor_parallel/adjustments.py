"""What a region's own code needs, beside the slices, to compute one rank's term."""

import copy
from contextlib import ExitStack
from typing import Any

from torch import nn

from hvtrain.tensor_parallel.plan import Region, owner_of

CONFIG = "config."  # begins the name of a count that the module reads from its configuration


class Adjustments:
    """It finds its modules once, since their names change when adapters are merged."""

    def __init__(self, scope: nn.Module, region: Region, ranks: int) -> None:
        self._scope: Any = scope
        self._ranks = ranks
        self._settings = [n.removeprefix(CONFIG) for n in region.counts if n.startswith(CONFIG)]
        self._counts = [owner_of(scope, n) for n in region.counts if not n.startswith(CONFIG)]
        self._biases = [owner_of(scope, name) for name in region.row_biases]

    def make(self, stack: ExitStack) -> None:
        """Until the stack is closed."""
        counts = list(self._counts)
        if self._settings:  # the whole model shares the configuration, so this module gets a copy
            stack.callback(setattr, self._scope, "config", self._scope.config)
            self._scope.config = copy.copy(self._scope.config)
            counts += [(self._scope.config, key) for key in self._settings]
        for holder, key in counts:
            stack.callback(setattr, holder, key, getattr(holder, key))
            setattr(holder, key, getattr(holder, key) // self._ranks)
        for module in {module for module, _ in self._biases}:
            stack.callback(self._uncover_biases, module)  # an interrupt skips the hook
            stack.enter_context(module.register_forward_pre_hook(self._cover_biases))
            stack.enter_context(
                module.register_forward_hook(self._uncover_biases, always_call=True)
            )

    def _cover_biases(self, module: nn.Module, _: Any) -> None:
        """With this rank's share. A plain attribute is found before the parameter of that name."""
        for key in self._biases_of(module):
            vars(module)[key] = module.get_parameter(key) / self._ranks

    def _uncover_biases(self, module: nn.Module, *_: Any) -> None:
        for key in self._biases_of(module):
            vars(module).pop(key, None)

    def _biases_of(self, module: nn.Module) -> list[str]:
        return [key for holder, key in self._biases if holder is module]

"""`trace="module"`: the range of every module's output in every step, not only in a replay."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.comm.progress import Position
from hvtrain.trace.boundaries import has_range
from hvtrain.trace.readout import Readings
from hvtrain.tree import flatten

Defer = Callable[[Position, list[Tensor]], Readings]


class ModuleProbes:
    def __init__(self, model: nn.Module, position: Callable[[], Position], defer: Defer) -> None:
        self._model, self._position, self._defer = model, position, defer
        self._probes: list[tuple[str, Position, Readings]] = []
        self._latest: tuple[Tensor, int] | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(self._probe, name)))
            yield
        self._latest = None

    def first_nonfinite(self) -> dict[str, Any] | None:
        """-inf alone does not count, since masks hold it."""
        for name, position, readings in self._probes:
            if not all(high < math.inf for high in readings.values):
                return position._asdict() | {"module": name}
        return None

    def _probe(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if torch._C._current_autograd_node() is not None:
            return  # a recomputation
        position, highest = self._position(), []
        for tensor in [output] if isinstance(output, Tensor) else flatten(output)[0]:
            latest = self._latest
            handed_up = latest is not None and latest[0] is tensor and latest[1] == tensor._version
            if not handed_up and tensor.layout is torch.strided and has_range(tensor):
                highest.append(tensor.detach().amax())
                self._latest = tensor, tensor._version
        if highest:
            self._probes.append((name, position, self._defer(position, highest)))

"""`trace="module"`: the range of every module's output in every step, not only in a rerun."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.bits import has_range
from hvtrain.comm.progress import Position, Progress
from hvtrain.devices.worker import Worker
from hvtrain.internals import current_node, no_function_modes, version_of
from hvtrain.trace.readout import Readings, Readout
from hvtrain.tree import flatten


class ModuleProbes:
    def __init__(self, progress: Progress, workers: dict[int, Worker], readout: Readout) -> None:
        self._progress = progress
        self._workers = workers
        self._readout = readout
        self._probes: list[tuple[str, Position, Readings]] = []
        self._latest: tuple[Callable[[], Tensor | None], int] = lambda: None, 0

    @contextmanager
    def attached(self, model: nn.Module, *, unseen: bool) -> Iterator[None]:
        """`unseen` hides the probes from a mode that logs the model's calls."""
        self._unseen = unseen
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(self._probe, name)))
            yield

    def first_nonfinite(self) -> dict[str, Any] | None:
        """-inf alone does not count, since masks hold it."""
        for name, position, readings in self._probes:
            if not all(high < math.inf for high in readings):
                return position._asdict() | {"module": name}
        return None

    def _probe(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if current_node() is not None:
            return  # a recomputation
        position = self._progress.position
        highest = []
        with no_function_modes() if self._unseen else nullcontext():
            if isinstance(output, Tensor):  # which is quicker
                tensors = [output]
            else:
                tensors, _ = flatten(output)
            for tensor in tensors:
                latest, version = self._latest
                handed_up = latest() is tensor and version == version_of(tensor)
                has_values = tensor.layout is torch.strided and not tensor.is_meta
                if not handed_up and has_values and has_range(tensor):
                    highest.append(tensor.detach().amax())
                    self._latest = weakref.ref(tensor), version_of(tensor)
            if highest:
                device = self._workers[position.stage or 0].device
                self._probes.append((name, position, self._readout.add(device, highest)))

"""The size of this rank's gradients as they are computed, before DDP or Horovod reduces them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import unserializable_hook

from hvtrain.devices.choose import device_of
from hvtrain.internals import stored_values
from hvtrain.watching.passes import PASSES_KEPT
from hvtrain.watching.probes import Probe, unobserved
from hvtrain.weights.weight import is_sharded

# Each costs a kernel. A fault in the backward pass shows in every layer before it too.
_MOST_FOLLOWED = 64


class OwnGradients:
    def __init__(self, model: nn.Module) -> None:
        own = [(n, p) for n, p in model.named_parameters() if p.requires_grad and not is_lazy(p)]
        own = [(name, parameter) for name, parameter in own if not is_sharded(parameter)]
        self._followed = own[:: -(-len(own) // _MOST_FOLLOWED) or 1]
        self._probes: list[tuple[str, Probe]] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, parameter in self._followed:
                hook = unserializable_hook(partial(self._measure, name))
                hooks.enter_context(parameter.register_hook(hook))
            yield

    def take(self) -> list[tuple[str, Probe]]:
        """Those since the last call, in the order in which they were computed."""
        probes = self._probes
        self._probes = []
        return probes

    def _measure(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and len(self._probes) < _MOST_FOLLOWED * PASSES_KEPT:
            with unobserved():
                wide = torch.promote_types(gradient.dtype, torch.float32)
                norm = torch.linalg.vector_norm(stored_values(gradient), dtype=wide)
                self._probes.append((name, Probe.on(device_of(gradient), norm)))

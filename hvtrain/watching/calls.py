"""Notice each call of the model, and of any part of it that the loop calls directly."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from hvtrain.internals import current_node, inside_functorch, never_compiled
from hvtrain.watching.hooks import Hook, PartHook
from hvtrain.watching.rerunner import Rerunner


class Calls:
    """`begin(name, args, kwargs)` and `end(output)` are told of the outermost calls only."""

    def __init__(
        self,
        hooked: nn.Module,
        model: nn.Module,
        begin: Callable[..., None],
        end: Callable[[Any], None],
    ) -> None:
        self._hooked = hooked
        self._model = model
        self._begin = begin
        self._end = end
        self._forward = hooked.forward
        self._thread = _this_thread()
        self._hooks: dict[str, ExitStack] = {}
        self._open: list[str] = []
        self._inner: set[str] = set()
        self._outermost = {""}

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            parts = {}
            if self._hooked is self._model:
                parts = _parts(self._model)
            for name, module in (parts | {"": self._hooked}).items():
                hooks = self._hooks[name] = stack.enter_context(ExitStack())
                kind = Hook
                if name:
                    kind = PartHook
                enter = kind(partial(self._enter, name))
                leave = kind(partial(self._leave, name))
                hooks.enter_context(
                    module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def between_steps(self) -> None:
        """Hooks cost time, so a part that only other modules have called loses them."""
        for name in self._inner - self._outermost:
            self._hooks[name].close()
        self._inner = set()
        self._open = []
        self._forward = self._hooked.forward

    @never_compiled
    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        # To pass through DDP, Lightning swaps `forward` for `training_step` for one call. That
        # cannot be rerun, since it logs and may step the optimizer, but what it calls can.
        if self._ignores(name) or (not name and module.forward != self._forward):
            return
        if self._open:
            self._inner.add(name)
        else:
            self._outermost.add(name)
        self._open.append(name)
        if len(self._open) == 1:
            self._begin(name, args, kwargs)

    @never_compiled
    def _leave(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        if self._ignores(name) or name not in self._open:
            return
        while self._open.pop() != name:  # the compiler may have left out an inner part's hook
            pass
        if not self._open:
            self._end(output)

    def _ignores(self, name: str) -> bool:
        """Reruns, recomputation, and parts that a data loader or `vmap` borrows."""
        borrowed = bool(name) and (_this_thread() != self._thread or inside_functorch())
        return Rerunner.running or current_node() is not None or borrowed


def _parts(model: nn.Module) -> dict[str, nn.Module]:
    """All that can take a hook. Any hook in an encoder layer would turn its fused kernel off."""
    closed = (torch.jit.ScriptModule, nn.TransformerEncoderLayer)
    unfit = {part for m in model.modules() if isinstance(m, closed) for part in m.modules()}
    return {name: module for name, module in model.named_modules() if module not in unfit}


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()

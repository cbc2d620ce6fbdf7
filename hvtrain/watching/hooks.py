"""Hooks on the user's model that stay out of its copies, pickles and traced graphs."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch


class Hook:
    def __init__(self, handler: Callable[..., None]) -> None:
        self._handler = handler

    def __call__(self, *args: Any) -> None:
        if not torch.jit.is_tracing() and not torch.compiler.is_exporting():
            self._handler(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # The standard library's do-nothing method, so that a saved model loads without hvtrain.
        return getattr, (nullcontext(), "__exit__")


class PartHook(Hook):
    """It also stays out of compiled graphs, which it would break at every module."""

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            super().__call__(*args)

"""A stage must begin before any checkpoint of its first block, which keeps the block's inputs."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

from hvtrain.devices.patching import intercepted
from hvtrain.errors import InputError
from hvtrain.internals import CHECKPOINT_GENERATORS

_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"


@contextmanager
def before_checkpoints(begin: Callable[[list[nn.Module], Any], Any]) -> Iterator[None]:
    """`begin` gets the modules that make up a checkpointed function, and may change its inputs."""

    def handler(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = begin(_modules_in(function), (args, kwargs))
        return original(function, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(intercepted(checkpoint.CheckpointFunction, "apply", handler))
        # Programs import `checkpoint` by name, so what is wrapped is the first thing that it calls.
        for name in [name for name in CHECKPOINT_GENERATORS if hasattr(checkpoint, name)][:1]:
            stack.enter_context(intercepted(checkpoint, name, handler))
        yield


def require_outside_checkpoint(stage: int) -> None:
    """One that `before_checkpoints` is only announcing does not count."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    callers = list(takewhile(lambda file: file != checkpoint.__file__, files[1:]))
    if __file__ in callers:
        files = list(dropwhile(lambda file: file.startswith(_LIBRARIES), files))
    if checkpoint.__file__ in files:
        raise InputError(
            f"Stage {stage} would begin inside a function that torch.utils.checkpoint runs. "
            "Checkpoint whole blocks and split between them, or use recompute=True instead."
        )


def _modules_in(function: Any) -> list[nn.Module]:
    """Itself, the owner of a method, or what a partial or a closure holds."""
    if isinstance(function, partial):
        return _modules_in(function.func) + [a for a in function.args if isinstance(a, nn.Module)]
    held = [function, getattr(function, "__self__", None)]
    if not isinstance(function, nn.Module):
        held += map(_contents, getattr(function, "__closure__", None) or ())
    return [value for value in held if isinstance(value, nn.Module)]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None

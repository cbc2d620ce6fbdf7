"""A little of each module's output, to name the first module at which two runs part."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.bits import address_of
from hvtrain.internals import current_node, no_function_modes
from hvtrain.pipeline.proof.compare import distance
from hvtrain.tree import flatten

_ELEMENTS = 128
_PYTORCHS_OWN = set(vars(nn.Module()))

# For each micro-batch and module, in the order of their first return: the stage, and the first
# and the last elements of the output. It is JSON, so that ranks can share it.
Marks = dict[str, tuple[int, list[float], list[float]]]


class Marker:
    """`position` gives the stage and the micro-batch that are being computed."""

    def __init__(
        self, modules: dict[nn.Module, str], position: Callable[[], tuple[int, int]]
    ) -> None:
        self._modules = modules
        self._position = position
        self._found: dict[str, tuple[int, Tensor, Tensor]] = {}
        self.finished: set[nn.Module] = set()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module, name in self._modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(self._note, name)))
            yield

    def read(self) -> Marks:
        return {
            key: (stage, head.tolist(), tail.tolist())
            for key, (stage, head, tail) in self._found.items()
        }

    def _note(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        stage, microbatch = self._position()
        key = f"{microbatch} {name}"
        if key in self._found or current_node() is not None:
            return
        with no_function_modes():  # a mode that logs the model's calls must not see these
            for tensor in flatten(output)[0]:
                if address_of(tensor) and tensor.is_floating_point() and tensor.dim():
                    flat = tensor.detach().flatten()
                    self._found[key] = stage, flat[:_ELEMENTS].clone(), flat[-_ELEMENTS:].clone()
                    self.finished.add(module)
                    return


def first_apart(whole: Marks, split: list[Marks], tolerance: float) -> tuple[str, int] | None:
    """The module and its stage. `split` has each rank's marks for the same micro-batches."""
    for key, (_, head, tail) in whole.items():
        found = [marks[key] for marks in split if key in marks]
        if found:
            stage, own_head, own_tail = min(found, key=lambda mark: mark[0])
            if _differ(head + tail, own_head + own_tail, tolerance):
                return key.partition(" ")[2], stage
    return None


def first_apart_in_pieces(whole: Marks, pieces: Marks, last: int, tolerance: float) -> str | None:
    """The whole's output begins as its first piece's does, and ends as its last piece's does."""
    for key, (_, head, tail) in whole.items():
        name = key.partition(" ")[2]
        if key in pieces and f"{last} {name}" in pieces:
            begins = pieces[key][1]
            ends = pieces[f"{last} {name}"][2]
            if _differ(head[: len(begins)] + tail[-len(ends) :], begins + ends, tolerance):
                return name
    return None


def state_of(module: nn.Module) -> dict[str, str]:
    """What this rank has of its plain attributes, in a form that ranks can compare."""
    state = {}
    for key, value in vars(module).items():
        if key in _PYTORCHS_OWN:
            continue
        if isinstance(value, Tensor) and address_of(value):
            state[key] = digest_of(value)
        elif isinstance(value, int | float | str | None):
            state[key] = repr(value)
        elif isinstance(value, list | dict):
            state[key] = f"{len(value)} items"
    return state


def digest_of(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} {tensor.detach().to_dense().cpu().abs().double().sum():.12g}"


def _differ(first: list[float], second: list[float], tolerance: float) -> bool:
    tensors = (torch.tensor(values, device="cpu") for values in (first, second))
    return distance(*tensors) > tolerance

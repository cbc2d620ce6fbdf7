"""The largest modules that lie within one stage, and which of them are sealed.

A sealed block takes tensors, returns tensors, and leaves no other trace. So nothing needs to follow
its operations: it runs at full speed, may be compiled, and a later stage can skip it. A block is
examined, uncompiled, throughout the first pass of each kind, and is trusted after that.
"""

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain import internals
from hvtrain.internals import CALL_SLOT, no_function_modes, python_references
from hvtrain.pipeline.partition.split_points import blocks_within_stages
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.slots import tensors_of
from hvtrain.pipeline.unmodified.checkpoints import before_checkpoints
from hvtrain.pipeline.unmodified.python_state import surroundings
from hvtrain.tree import ATOMS, flatten

log = logging.getLogger("hvtrain")

# Calls that reach beyond a block: into the graph around it, or to memory that NumPy can edit.
GRAPH_CALLS = frozenset({"register_hook", "retain_grad", "grad", "backward"})
NUMPY_CALLS = frozenset({"numpy", "__array__"})
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Follower(Protocol):
    """Whatever runs the model's `forward` at the moment."""

    def enter(self, stage: int) -> None:
        """A module that belongs to this stage is about to be called."""

    def call_block(self, block: nn.Module, arguments: Arguments) -> Any: ...

    def bring(self, arguments: Arguments) -> Arguments:
        """Those of a call whose operands no mode will see, on the current stage."""


class Blocks:
    """With `self_contained`, a sealed block must also read no tensor but its own and its inputs."""

    def __init__(
        self, model: nn.Module, entries: dict[nn.Module, int], *, self_contained: bool
    ) -> None:
        self._entries, self._self_contained = entries, self_contained
        self.names = {module: name for name, module in model.named_modules()}
        self._parts = {b: list(b.modules()) for b in blocks_within_stages(model, list(entries))}
        inside = {part for parts in self._parts.values() for part in parts}
        self.glue = [module for module in self.names if module not in inside]
        self._calls: dict[nn.Module, Callable[..., Any]] = {}
        # The glue between blocks cannot be compiled, so its compiler goes to each of its blocks.
        self._compilers = {
            block: compiler
            for module in self.glue
            if (compiler := _compiler_of(module))
            for block in self._parts.keys() & set(module.modules())
        }
        own = {block for block, parts in self._parts.items() if any(map(_compiler_of, parts))}
        self.compiled = own | self._compilers.keys()
        self._compiled_calls: dict[nn.Module, Callable[..., Any]] = {}
        self._verdicts: dict[Any, dict[nn.Module, bool]] = {}
        self.follower: Follower | None = None
        self._stance: ExitStack | None = None

    @contextmanager
    def intercepted(self, current: Pass) -> Iterator[None]:
        """For one pass only, so that the model stays the user's to copy and save."""
        if self._stance is not None:  # by another stage of this rank
            yield
            return
        self._trusted = self._verdicts.setdefault(self._kind_of(current), {})
        self._found: dict[nn.Module, bool] = {}
        with ExitStack() as stack:
            self._stance = stack.enter_context(ExitStack())
            stack.callback(setattr, self, "_stance", None)
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            for module in self._parts.keys() | self._entries.keys():
                self._calls[module] = internals.inner_call(module)
                stack.callback(_put_back, module, vars(module).get(CALL_SLOT))
                vars(module)[CALL_SLOT] = partial(self._call, module)
            stack.enter_context(before_checkpoints(self._before_checkpoint))
            yield
        self._trusted.update(self._found)
        for block in self.compiled & {block for block, sealed in self._found.items() if not sealed}:
            log.warning(
                "'%s' runs uncompiled, because it takes, returns or keeps more than tensors",
                self.names[block],
            )

    @contextmanager
    def compiling(self) -> Iterator[None]:
        assert self._stance is not None
        self._stance.close()
        try:
            yield
        finally:
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))

    def enter(self, module: nn.Module) -> None:
        if self.follower is not None and module in self._entries:
            self.follower.enter(self._entries[module])

    def call(self, block: nn.Module, arguments: Arguments) -> Any:
        """As it is, under whatever mode follows its operations."""
        follower, self.follower = self.follower, None  # blocks within it are its own affair
        try:
            return self._calls[block](*arguments[0], **arguments[1])
        finally:
            self.follower = follower

    def run(self, block: nn.Module, arguments: Arguments, mode: Any) -> tuple[Any, bool]:
        """The result, and whether the call was sealed. If that is known, `mode` is off for it."""
        if block not in self._trusted:
            result, sealed = _Examiner(block, self._self_contained).examine(self.call, arguments)
            self._found[block] = sealed and self._found.get(block, True)
            return result, sealed
        can_seal = self._trusted[block] and _is_plain((*arguments[0], *arguments[1].values()))
        if not can_seal or internals.current_function_mode() is not mode:
            return self.call(block, arguments), False
        with internals.without_top_mode():
            return self._call_sealed(block, arguments), True

    def _before_checkpoint(self, modules: list[nn.Module], arguments: Arguments) -> Arguments:
        entries = [module for module in modules if module in self._entries]
        if self.follower is None or len(entries) != 1:
            return arguments
        self.enter(entries[0])
        return self.follower.bring(arguments)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.enter(module)
        if module not in self._parts:
            return self._calls[module](*args, **kwargs)
        if self.follower is not None:
            return self.follower.call_block(module, (args, kwargs))
        is_recomputed = self._trusted.get(module) and internals.current_node() is not None
        return (self._call_sealed if is_recomputed else self.call)(module, (args, kwargs))

    def _call_sealed(self, block: nn.Module, arguments: Arguments) -> Any:
        if block in self._compilers and block not in self._compiled_calls:
            self._compiled_calls[block] = self._compilers[block](_function_of(self._calls[block]))
        eager = self._calls[block]
        self._calls[block] = self._compiled_calls.get(block, eager)
        try:
            with self.compiling():
                return self.call(block, arguments)
        finally:
            self._calls[block] = eager

    def _kind_of(self, current: Pass) -> Any:
        """What may make a block leak where it did not before, such as `output_attentions=True`."""
        given = (part.inputs for part in current.microbatches if isinstance(part.inputs, Mapping))
        switches = {(key, value is True) for inputs in given for key, value in inputs.items()}
        hooks = sum(internals.count_hooks(part) for parts in self._parts.values() for part in parts)
        modes = tuple(block.training for block in self._parts)
        return current.training, frozenset(switches), hooks, modes


class _Examiner(TorchFunctionMode):
    def __init__(self, block: nn.Module, self_contained: bool) -> None:
        super().__init__()
        self._block, self._self_contained = block, self_contained
        self._made: dict[int, weakref.ref[Tensor]] = {}
        self._known = set(map(id, tensors_of([block])))
        self._is_open = False

    def examine(self, call: Callable[..., Any], arguments: Arguments) -> tuple[Any, bool]:
        with no_function_modes():
            inputs = [weakref.ref(tensor) for tensor in flatten(arguments)[0]]
            self._known |= {id(reference()) for reference in inputs}
            before = [*map(python_references, inputs)], surroundings(self._block)
        with self:
            result = call(self._block, arguments)
        with no_function_modes():
            is_plain = _is_plain((*arguments[0], *arguments[1].values(), result))
            returned = _ids_in(result) if is_plain else []

            def kept(reference: weakref.ref[Tensor]) -> int:
                return python_references(reference) - returned.count(id(reference()))

            same = before == ([*map(kept, inputs)], surroundings(self._block))
            leaks = any(map(kept, self._made.values()))
            return result, is_plain and same and not leaks and not self._is_open

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._is_open |= getattr(func, "__name__", "") in GRAPH_CALLS | NUMPY_CALLS
        if self._self_contained:
            operands = flatten((args, kwargs))[0]
            self._is_open |= any(
                id(t) not in self._known and id(t) not in self._made for t in operands
            )
        self._made |= {
            id(t): weakref.ref(t) for t in flatten(result)[0] if id(t) not in self._known
        }
        return result


def _is_plain(value: Any) -> bool:
    """Tensors, and nothing that a block could change."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return isinstance(value, Tensor | torch.device) or type(value) in ATOMS


def _ids_in(plain: Any) -> list[int]:
    return [i for item in plain for i in _ids_in(item)] if type(plain) is tuple else [id(plain)]


def _compiler_of(module: nn.Module) -> Callable[[Any], Any] | None:
    """For what `torch.compile(module)` returns, and for a module after `module.compile()`."""
    in_place = vars(module).get(CALL_SLOT)
    return vars(module).get("dynamo_ctx") or (torch.compile if in_place else None)


def _function_of(call: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler passes over PyTorch's own frames, unless it meets them within one of ours."""
    return lambda *args, **kwargs: call(*args, **kwargs)


def _put_back(module: nn.Module, own_call: Any) -> None:
    vars(module)[CALL_SLOT] = own_call
    if own_call is None:
        del vars(module)[CALL_SLOT]

"""The largest modules that lie within one stage, and which of them are sealed.

A sealed block takes tensors, returns tensors, and leaves no other trace. So nothing needs to follow
its operations: it runs at full speed, may be compiled, and a later stage can skip it. A block is
examined, uncompiled, throughout the first pass of each kind, and is trusted after that.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from hvtrain import internals
from hvtrain.internals import CALL_SLOT
from hvtrain.pipeline.partition.split_points import blocks_within_stages
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.unmodified.checkpoints import before_checkpoints
from hvtrain.pipeline.unmodified.examiner import Arguments, Examiner, Sealing, are_plain
from hvtrain.pipeline.unmodified.late_effects import Effects, LateEffects
from hvtrain.pipeline.unmodified.python_state import held_by, held_by_hooks, switches

log = logging.getLogger("hvtrain")


class Outcome(NamedTuple):
    result: Any
    verdict: Sealing
    effects: Effects = Effects({})


class Follower(Protocol):
    """Whatever runs the model's `forward` at the moment."""

    @property
    def reached(self) -> int:
        """The stage that `forward` has come to."""

    def enter(self, stage: int) -> None:
        """A module that belongs to this stage is about to be called."""

    def call_block(self, block: nn.Module, arguments: Arguments) -> Any: ...

    def bring(self, arguments: Arguments) -> Arguments:
        """Those of a call whose operands no mode will see, on the current stage."""


class Blocks:
    """With `self_contained`, a sealed block must also read no tensor but its own and its inputs."""

    def __init__(
        self, model: nn.Module, entries: dict[nn.Module, list[int]], *, self_contained: bool
    ) -> None:
        self._entries = entries
        self._self_contained = self_contained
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
        self._verdicts: dict[Any, dict[nn.Module, Sealing]] = {}
        self._hooks: dict[nn.Module, int] = {}  # how many each had when it was last examined
        self._late_effects: dict[nn.Module, LateEffects] = {}
        self.follower: Follower | None = None
        self._stance: ExitStack | None = None

    @contextmanager
    def intercepted(self, current: Pass) -> Iterator[None]:
        """For one pass only, so that the model stays the user's to copy and save."""
        if self._stance is not None:  # by another stage of this rank
            yield
            return
        self._trusted = self._verdicts.setdefault(self._kind_of(current), {})
        self._found: dict[nn.Module, Sealing] = {}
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
        unsealed = {block for block, found in self._found.items() if found is not Sealing.SEALED}
        for block in self.compiled & unsealed:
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
        if self.follower is None:
            return
        for stage in self._entries.get(module, ()):
            if stage >= self.follower.reached:
                self.follower.enter(stage)
                return

    def call(self, block: nn.Module, arguments: Arguments) -> Any:
        """As it is, under whatever mode follows its operations."""
        follower = self.follower
        self.follower = None  # blocks within it are its own affair
        try:
            return self._calls[block](*arguments[0], **arguments[1])
        finally:
            self.follower = follower

    def run(self, block: nn.Module, arguments: Arguments, mode: Any) -> Outcome:
        """If the block is known to be sealed, `mode` is off for it."""
        if (hooks := self._count_hooks(block)) != self._hooks.get(block):
            self._trusted.pop(block, None)  # forward() itself may have added one
            self._hooks[block] = hooks
        verdict = self._trusted.get(block)
        if verdict is None:
            return self._examine(block, arguments)
        if not are_plain(arguments) or internals.current_function_mode() is not mode:
            verdict = Sealing.OPEN
        if verdict is not Sealing.SEALED:
            return Outcome(self.call(block, arguments), verdict)
        if block not in self._late_effects:
            self._late_effects[block] = LateEffects(block)
        noted = self._late_effects[block].note()
        with internals.without_top_mode():
            result = self._call_sealed(block, arguments)
            effects = self._late_effects[block].found(noted)
        if effects.has_others:
            self._trusted[block] = Sealing.OPEN
        return Outcome(result, verdict, effects)

    def has_hooks(self, block: nn.Module) -> bool:
        """Other than hvtrain's own."""
        return bool(held_by_hooks(self._parts[block]))

    def _count_hooks(self, block: nn.Module) -> int:
        return sum(len(internals.hooks_of(part)) for part in self._parts[block])

    def _examine(self, block: nn.Module, arguments: Arguments) -> Outcome:
        examiner = Examiner(block, partial(self._held_elsewhere, block), self._self_contained)
        result, verdict = examiner.examine(self.call, arguments)
        earlier = self._found.get(block, verdict)
        self._found[block] = max(verdict, earlier, key=lambda found: found.value)
        self._late_effects.pop(block, None)
        return Outcome(result, verdict)

    def _held_elsewhere(self, block: nn.Module) -> list[Any]:
        """What its hooks may share with the rest of the forward pass."""
        if not self.has_hooks(block):
            return []
        own = set(self._parts[block])
        return held_by(self.glue) + held_by_hooks(m for m in self.names if m not in own)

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
        is_recomputed = internals.current_node() is not None
        if is_recomputed and self._trusted.get(module) is Sealing.SEALED:
            return self._call_sealed(module, (args, kwargs))
        return self.call(module, (args, kwargs))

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
        flags = {(key, _is_on(value)) for inputs in given for key, value in inputs.items()}
        hooks = sum(map(self._count_hooks, self._parts))
        modes = tuple(block.training for block in self._parts)
        return current.training, frozenset(flags), switches(self.glue), hooks, modes


def _is_on(value: Any) -> bool:
    return isinstance(value, int | list | tuple) and bool(value)


def _compiler_of(module: nn.Module) -> Callable[[Any], Any] | None:
    """For what `torch.compile(module)` returns, and for a module after `module.compile()`."""
    if compiler := vars(module).get("dynamo_ctx"):
        return compiler
    if vars(module).get(CALL_SLOT):
        return torch.compile
    return None


def _function_of(call: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler passes over PyTorch's own frames, unless it meets them within one of ours."""
    return lambda *args, **kwargs: call(*args, **kwargs)


def _put_back(module: nn.Module, own_call: Any) -> None:
    vars(module)[CALL_SLOT] = own_call
    if own_call is None:
        del vars(module)[CALL_SLOT]

"""The forward pass of an unmodified model, whose stages are all on this rank.

The model's own `forward` runs. Entering a split point makes the next stage current, and an
operand that lives on another stage is transferred when it is first used.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hvtrain.pipeline.batches import call
from hvtrain.pipeline.executor import Executor
from hvtrain.pipeline.relocation import Relocation
from hvtrain.pipeline.slots import buffer_slots, copies_of, substituted
from hvtrain.pipeline.stage_scope import Edits, StageScope, set_stage, stage_of
from hvtrain.trace.observer import Crossing
from hvtrain.tree import flatten, map_tensors, snapshot, unflatten


class ModelExecutor(Executor):
    whole_forwards = True
    _scope: StageScope | None = None
    _mode: Relocation
    _stream: ExitStack
    _inside_checkpoint = False

    def forward(self, stage: int, microbatch: int) -> None:
        if stage > 0:
            return  # issued together with stage 0
        placement, precision = self.placement, self.plan.precision
        self._scope = first = StageScope(self, 0, microbatch, Edits())
        self._mode = Relocation(first)
        self.seed(0, microbatch)
        try:
            with ExitStack() as self._stream:
                inputs = precision.cast_inputs(self.upload("inputs", 0, microbatch))
                first.adopt(flatten(inputs)[0])
                with precision.autocast(first.device.type), self._mode:
                    output = call(placement.model, inputs)
                self._conclude(microbatch, output)
        finally:
            self._scope = None
            del self._mode  # its scope leads back here, and the cycle would hold device memory

    def _conclude(self, microbatch: int, output: Any) -> None:
        last = self._advance(self.placement.stages - 1)
        target = self.upload("target", last.stage, microbatch)
        if not self.plan.training:
            output = map_tensors(last.localise, output)  # it outlives the pass
        with self._mode:
            loss = self.plan.conclude(microbatch, self.plan.precision.cast_outputs(output), target)
        if loss is not None:
            self.kept[last.stage, microbatch].loss = last.localise(loss)
        last.close()

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Hooks last for one pass only, so that the model stays the user's to copy and save."""
        placement = self.placement
        self._move_targets()
        with ExitStack() as hooks:
            for stage, module in enumerate(placement.split_modules, 1):
                enter = partial(self._enter_split_point, stage)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            for module in placement.custom_modules:
                hook = module.register_forward_pre_hook(self._localise_inputs, with_kwargs=True)
                hooks.enter_context(hook)
            for module in placement.blocks if self.plan.training else ():
                own = module.__dict__.get("forward")
                module.forward = partial(self._checkpointed, module, module.forward)
                hooks.callback(_restore_forward, module, own)
            yield
        self._bring_buffers_home()

    def _move_targets(self) -> None:
        """Later, a copy from the first stage's GPU would make that stage wait for the last."""
        last = self.placement.workers[self.placement.stages - 1]

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(last.device.torch_device) if tensor.is_cuda else tensor

        with last.active():
            self.microbatches = [
                part._replace(target=map_tensors(move, part.target)) for part in self.microbatches
            ]

    def _bring_buffers_home(self) -> None:
        """A module may have replaced its buffer with a tensor that another stage made."""
        for serial, (slot, home) in enumerate(self.placement.buffer_homes):
            made_on = stage_of(slot.tensor)
            if made_on is not None and made_on != home:
                crossing = Crossing(made_on, home, None, "forward", -1 - serial)
                slot.table[slot.key] = self.transfers.move(crossing, slot.tensor, slot.key)
                set_stage(slot.tensor, home)

    def _enter_split_point(self, stage: int, *_: Any) -> None:
        if self._scope is not None and not self._inside_checkpoint:
            with torch._C.DisableTorchFunction():
                self._advance(stage)

    def _advance(self, stage: int) -> StageScope:
        scope = self._scope
        assert scope is not None
        if stage > scope.stage:
            scope.close()
            self._stream.close()
            self._stream.enter_context(self.placement.workers[stage].active())
            self.progress.at("forward", stage, scope.microbatch)
            self.seed(stage, scope.microbatch)
            scope = StageScope(self, stage, scope.microbatch, scope.edits)
            self._scope = self._mode.destination = scope
        return scope

    def _localise_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The mode does not see the arguments of a custom autograd function."""
        if self._scope is None or self._scope.stage == 0:
            return None
        with torch._C.DisableTorchFunction():
            if all(map(self._scope.is_plainly_local, (*args, *kwargs.values()))):
                return None
            tensors, structure = flatten((args, kwargs))
            local = [self._scope.localise(tensor) for tensor in tensors]
            moved = any(new is not old for new, old in zip(local, tensors, strict=True))
            return unflatten(local, structure) if moved else None

    def _checkpointed(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        scope = self._scope
        if scope is None or self._inside_checkpoint or scope.stage not in self.placement.recomputed:
            return forward(*args, **kwargs)
        args, kwargs = self._localise_inputs(module, args, kwargs) or (args, kwargs)
        buffers = buffer_slots([module])
        # The second run gets buffers and caches as the first found them; its updates are dropped.
        stand_ins, first_arguments = copies_of(buffers), snapshot((args, kwargs))
        runs: list[tuple[Any, Any]] = [(args, kwargs)]

        def run(*_: Any) -> Any:
            again = not runs
            positional, keywords = snapshot(first_arguments) if again else runs.pop()
            with (
                substituted(buffers, stand_ins) if again else nullcontext(),
                Relocation(scope) if again else nullcontext(),
            ):
                return forward(*positional, **keywords)

        self._inside_checkpoint = True
        try:
            # The tensors tell `checkpoint` whose generator to save, and let it notice edits.
            return checkpoint(run, *flatten((args, kwargs))[0], use_reentrant=False)
        finally:
            self._inside_checkpoint = False


def _restore_forward(module: nn.Module, own: Any) -> None:
    del module.__dict__["forward"]
    if own is not None:
        module.forward = own

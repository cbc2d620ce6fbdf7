"""The forward pass of an unmodified model, which its first stage runs for all of them.

The model's own `forward` runs. Entering a split point makes the next stage current, and an
operand that lives on another stage is transferred when it is first used.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hvtrain.comm.progress import Progress
from hvtrain.internals import no_function_modes
from hvtrain.pipeline.batches import call
from hvtrain.pipeline.channels.router import Router
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.partition.split_points import recomputable_blocks
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.slots import buffer_slots, copies_of, substituted
from hvtrain.pipeline.stage import Stage
from hvtrain.pipeline.tied import TiedWeights
from hvtrain.pipeline.unmodified.relocation import Relocation
from hvtrain.pipeline.unmodified.scope import Forward, StageScope, set_stage, stage_of
from hvtrain.trace.observer import Crossing
from hvtrain.tree import flatten, map_tensors, snapshot, unflatten


def model_stages(
    placement: Placement, router: Router, tied: TiedWeights, progress: Progress
) -> dict[int, Stage]:
    workers = placement.layout.workers
    later = {index: Stage(index, workers[index], router, tied) for index in workers if index}
    return {0: FirstStage(placement, later, router, tied, progress), **later}


class FirstStage(Stage):
    _scope: StageScope | None = None
    _mode: Relocation
    _stream: ExitStack
    _inside_checkpoint = False

    def __init__(
        self,
        placement: Placement,
        later: dict[int, Stage],
        router: Router,
        tied: TiedWeights,
        progress: Progress,
    ) -> None:
        super().__init__(0, placement.layout.workers[0], router, tied)
        self._placement, self._later, self._progress = placement, later, progress
        self._last, self._recomputed = later[max(later)], placement.layout.recomputed
        self._homes = {id(tensor): stage for tensor, stage in placement.home.items()}
        model, self._split_modules = placement.model, placement.partition.split_modules
        # PyTorch's own modules apply no custom autograd function.
        self._custom_modules = [
            module
            for module in model.modules()
            if not type(module).__module__.startswith("torch.nn.") and module is not model
        ]
        self._blocks = recomputable_blocks(model, self._split_modules) if self._recomputed else []

    def forward(self, microbatch: int) -> None:
        precision = self.current.precision
        forward = Forward({0: self, **self._later}, self._homes, microbatch)
        self._scope = first = StageScope(self, forward)
        self._mode = Relocation(first)
        self.seed(microbatch)
        try:
            with ExitStack() as self._stream:
                inputs = precision.cast_inputs(self.upload("inputs", microbatch))
                first.adopt(flatten(inputs)[0])
                with precision.autocast(first.device.type), self._mode:
                    output = call(self._placement.model, inputs)
                self._compute_loss(microbatch, output)
        finally:
            self._scope = None
            del self._mode  # its scope leads back here, and the cycle would hold device memory

    def _compute_loss(self, microbatch: int, output: Any) -> None:
        scope = self._advance(self._last.index)
        target = self._last.upload("target", microbatch)
        if not self.current.training:
            output = map_tensors(scope.localise, output)  # it outlives the pass
        with self._mode:
            loss = self.current.loss(microbatch, output, target)
        if loss is not None:
            self._last.saved[microbatch].start_from(scope.localise(loss))
        scope.close()

    @contextmanager
    def running(self, current: Pass) -> Iterator[None]:
        """Hooks last for one pass only, so that the model stays the user's to copy and save."""
        self._move_targets(current)
        with super().running(current), ExitStack() as hooks:
            for stage, module in enumerate(self._split_modules, 1):
                enter = partial(self._enter_split_point, stage)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            for module in self._custom_modules:
                hook = module.register_forward_pre_hook(self._localise_inputs, with_kwargs=True)
                hooks.enter_context(hook)
            for module in self._blocks if current.training else ():
                own = module.__dict__.get("forward")
                module.forward = partial(self._checkpointed, module, module.forward)
                hooks.callback(_restore_forward, module, own)
            yield
        self._bring_buffers_home()

    def _move_targets(self, current: Pass) -> None:
        """Later, a copy from the first stage's GPU would make that stage wait for the last."""
        last = self._last.worker

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(last.device.torch_device) if tensor.is_cuda else tensor

        with last.active():
            current.microbatches = [
                part._replace(target=map_tensors(move, part.target))
                for part in current.microbatches
            ]

    def _bring_buffers_home(self) -> None:
        """A module may have replaced its buffer with a tensor that another stage made."""
        for serial, (slot, home) in enumerate(self._placement.buffer_homes):
            made_on = stage_of(slot.tensor)
            if made_on is not None and made_on != home:
                crossing = Crossing(made_on, home, None, "forward", -1 - serial)
                slot.table[slot.key] = self.router.move(crossing, slot.tensor, slot.key)
                set_stage(slot.tensor, home)

    def _enter_split_point(self, stage: int, *_: Any) -> None:
        if self._scope is not None and not self._inside_checkpoint:
            with no_function_modes():
                self._advance(stage)

    def _advance(self, index: int) -> StageScope:
        scope = self._scope
        assert scope is not None
        if index > scope.stage:
            stage, microbatch = self._later[index], scope.forward.microbatch
            scope.close()
            self._stream.close()
            self._stream.enter_context(stage.worker.active())
            self._progress.at("forward", index, microbatch)
            stage.seed(microbatch)
            self._scope = self._mode.destination = scope = StageScope(stage, scope.forward)
        return scope

    def _localise_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The mode does not see the arguments of a custom autograd function."""
        if self._scope is None or self._scope.stage == 0:
            return None
        with no_function_modes():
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
        if scope is None or self._inside_checkpoint or scope.stage not in self._recomputed:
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

"""All stages of an unmodified model on one rank. The first runs the forward pass for all of them.

The model's own `forward` runs. Entering a split point makes the next stage current, and an
operand that lives on another stage is transferred when it is first used.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hvtrain.comm.progress import Progress
from hvtrain.internals import no_function_modes
from hvtrain.pipeline.batches import call
from hvtrain.pipeline.channels.router import Router
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.stage import Stage
from hvtrain.pipeline.tied import TiedWeights
from hvtrain.pipeline.unmodified.blocks import Blocks
from hvtrain.pipeline.unmodified.caches import caches_off, configs_of
from hvtrain.pipeline.unmodified.checkpoints import require_outside_checkpoint
from hvtrain.pipeline.unmodified.examiner import Arguments
from hvtrain.pipeline.unmodified.relocation import Relocation
from hvtrain.pipeline.unmodified.scope import SharedForward, StageScope, set_stage, stage_of
from hvtrain.randomness import PYTHON_STREAMS, Randomness
from hvtrain.trace.observer import Crossing
from hvtrain.tree import flatten, map_tensors, snapshot
from hvtrain.weights.slots import all_slots, buffer_slots, copies_of, substituted


def one_rank_stages(
    placement: Placement, router: Router, tied: TiedWeights, progress: Progress
) -> dict[int, Stage]:
    workers = placement.layout.workers
    later = {index: Stage(index, workers[index], router, tied) for index in workers if index}
    return {0: FirstStage(placement, later, router, tied, progress), **later}


class FirstStage(Stage):
    _scope: StageScope | None = None
    _mode: Relocation
    _stream: ExitStack

    def __init__(
        self,
        placement: Placement,
        later: dict[int, Stage],
        router: Router,
        tied: TiedWeights,
        progress: Progress,
    ) -> None:
        super().__init__(0, placement.layout.workers[0], router, tied)
        self._placement = placement
        self._later = later
        self._progress = progress
        self._last = later[max(later)]
        self._recomputed = placement.layout.recomputed
        self._homes = {id(tensor): weight.stage for tensor, weight in placement.held.items()}
        model = placement.model
        self._blocks = Blocks(model, placement.partition.entries, self_contained=True)
        self._configs = configs_of(model)
        # PyTorch's own modules apply no custom autograd function.
        others = {model, *(inner for block in self._blocks.compiled for inner in block.modules())}
        self._custom_modules = [
            module
            for module in model.modules()
            if not type(module).__module__.startswith("torch.") and module not in others
        ]

    def forward(self, microbatch: int) -> None:
        precision = self.current.precision
        forward = SharedForward({0: self, **self._later}, self._homes, microbatch)
        self._scope = first = StageScope(self, forward)
        self._mode = Relocation(first)
        self.seed(microbatch)
        try:
            with ExitStack() as self._stream:
                inputs = precision.cast_inputs(self.upload("inputs", microbatch))
                first.adopt(flatten(inputs)[0])
                self._blocks.follower = self
                with precision.autocast(first.device.type), self._mode:
                    output = call(self._placement.model, inputs)
                self._blocks.follower = None
                self._compute_loss(microbatch, output)
        finally:
            self._scope = self._blocks.follower = None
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
        with super().running(current), self._blocks.intercepted(current), ExitStack() as hooks:
            hooks.enter_context(caches_off(self._configs))
            for module in self._custom_modules:
                hook = module.register_forward_pre_hook(self._localise_inputs, with_kwargs=True)
                hooks.enter_context(hook)
            yield
        self._bring_buffers_home()

    def _move_targets(self, current: Pass) -> None:
        """Later, a copy from the first stage's GPU would make that stage wait for the last."""
        last = self._last.worker

        def move(tensor: Tensor) -> Tensor:
            if tensor.is_cuda:
                return tensor.to(last.device.torch_device)
            return tensor

        with last.active():
            current.microbatches = [
                part._replace(target=map_tensors(move, part.target))
                for part in current.microbatches
            ]

    def _bring_buffers_home(self) -> None:
        """A module may have replaced its buffer with a tensor that another stage made."""
        for serial, (slot, buffer) in enumerate(self._placement.buffers):
            home = buffer.stage
            made_on = stage_of(slot.tensor)
            if made_on is not None and made_on != home:
                crossing = Crossing(made_on, home, None, "forward", -1 - serial)
                slot.table[slot.key] = self.router.move(crossing, slot.tensor, slot.key)
                set_stage(slot.tensor, home)

    @property
    def reached(self) -> int:
        assert self._scope is not None
        return self._scope.stage

    def enter(self, stage: int) -> None:
        with no_function_modes():
            self._advance(stage)

    def _advance(self, index: int) -> StageScope:
        scope = self._scope
        assert scope is not None
        if index > scope.stage:
            stage = self._later[index]
            microbatch = scope.forward.microbatch
            if not stage.worker.device.is_the_host():  # there, a second run could use any weight
                require_outside_checkpoint(index)
            scope.close()
            self._stream.close()
            self._stream.enter_context(stage.worker.active())
            self._progress.at("forward", index, microbatch)
            self.current.stopwatch.start(stage.worker, ("forward", index))
            stage.seed(microbatch)
            self._scope = self._mode.destination = scope = StageScope(stage, scope.forward)
        return scope

    def _localise_inputs(self, _: nn.Module, args: Any, kwargs: Any) -> Arguments:
        """The mode does not see the arguments of a custom autograd function."""
        return self.bring((args, kwargs))

    def bring(self, arguments: Arguments) -> Arguments:
        if self._scope is None or self._scope.stage == 0:
            return arguments
        with no_function_modes():
            return self._scope.localise_argument(arguments)

    def call_block(self, block: nn.Module, arguments: Arguments) -> Any:
        scope = self._scope
        assert scope is not None
        # A lone layer has nothing to recompute.
        recomputes = self.current.training and scope.stage in self._recomputed
        if not (recomputes and next(block.children(), None) is not None):
            return self._run_block(scope, block, arguments, self._mode)
        arguments = self.bring(arguments)
        buffers = buffer_slots([block])
        # The second run gets buffers and caches as the first found them; its updates are dropped.
        stand_ins = copies_of(buffers)
        as_first_found = snapshot(arguments)
        first = [arguments]
        randomness = Randomness(PYTHON_STREAMS)

        def run(*_: Any) -> Any:
            if first:
                return self._run_block(scope, block, first.pop(), self._mode)
            with (
                substituted(buffers, stand_ins),
                randomness.repeated(),
                Relocation(scope) as mode,
            ):
                return self._run_block(scope, block, snapshot(as_first_found), mode)

        # The tensors tell `checkpoint` whose generator to save, and let it notice edits.
        return checkpoint(run, *flatten(arguments)[0], use_reentrant=False)

    def _run_block(
        self, scope: StageScope, block: nn.Module, arguments: Arguments, mode: Any
    ) -> Any:
        if block not in self._blocks.compiled:
            return self._blocks.call(block, arguments)
        with no_function_modes():
            arguments = scope.localise_argument(arguments)
            slots = [s for s in all_slots([block]) if scope.localise(s.tensor) is not s.tensor]
            borrowed = [scope.localise(slot.tensor) for slot in slots]
        with substituted(slots, borrowed):
            result = self._blocks.run(block, arguments, mode).result
        with no_function_modes():
            scope.adopt(result)
        return result

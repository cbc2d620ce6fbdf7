"""Executes a schedule's instructions on this rank's stages."""

import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext

import torch

from hvtrain.comm.progress import Progress
from hvtrain.control.exceptions import Failure, ends_the_job, is_out_of_memory
from hvtrain.errors import InputError, is_shared
from hvtrain.pipeline.channels.router import Edge, Router
from hvtrain.pipeline.layers import LayerStage
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.schedule.lowering import (
    PASSES,
    Instruction,
    Op,
    lower,
    with_reductions_last,
    with_whole_forwards,
)
from hvtrain.pipeline.schedule.timeline import validate
from hvtrain.pipeline.stage import Stage
from hvtrain.pipeline.tied import TiedWeights
from hvtrain.pipeline.unmodified.one_rank import one_rank_stages
from hvtrain.pipeline.unmodified.replay import replay_stages
from hvtrain.randomness import randomness_kept, streams_of
from hvtrain.tensor_parallel.in_step import end_job_unless_alike

_SENDERS = {Op.EXPECT_ACTIVATIONS: -1, Op.EXPECT_GRADIENTS: 1}  # relative to the receiving stage


def _edges_to_expect(program: Iterable[Instruction]) -> Iterator[Edge]:
    for instruction in program:
        if instruction.op in _SENDERS:
            yield instruction.stage + _SENDERS[instruction.op], instruction.stage


class Runner:
    def __init__(self, placement: Placement, router: Router, progress: Progress) -> None:
        self._layout = placement.layout
        self._mesh = placement.mesh
        self._router = router
        self._progress = progress
        self._tied = tied = TiedWeights(placement, router)
        self._whole_forwards = not (placement.layers or self._layout.cuts_forward)
        self._stages: dict[int, Stage]
        if self._whole_forwards:
            self._stages = one_rank_stages(placement, router, tied, progress)
        elif placement.layers:
            self._stages = {s: LayerStage(s, placement, router, tied) for s in placement.layers}
        else:
            self._stages = replay_stages(placement, router, tied)
        self._programs: dict[tuple[int, int, bool, bool], list[Instruction]] = {}

    def run(self, current: Pass) -> Failure | None:
        """An exception is returned, not raised, once the peers have had all that they wait for."""
        progress = self._progress
        workers = self._layout.distinct_workers()
        program = self._program(current)
        count = len(current.microbatches)
        failure = None
        self._router.begin(current.observer, current.step, count, training=current.training)
        for worker in workers:
            worker.enter()  # the caller's stream wrote the weights and the batch
        try:
            if not current.abandoned:
                self._execute(program, current)
        except Exception as error:
            cut_off = progress.waiting_in is not None
            if cut_off or is_shared(error) or ends_the_job(error, progress.position):
                raise
            end_job_unless_alike(self._mesh, error)
            failure = Failure(self._explained(error), progress.position)
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # they hold the activations
        # After a failure the program still holds what was not done, and the peers wait for that.
        self._router.end(_edges_to_expect(program))
        # Nothing that was received can be trusted before this, and NCCL's allreduce must not
        # overlap the transfers.
        progress.at("device")
        self._router.wait_for_devices()
        if self._mesh.tensor_ranks > 1:
            self._mesh.open_tensor_group().confirm()
        progress.at("allreduce")
        if current.gradients is not None:
            current.gradients.finish()  # a rank that failed joins too, or its peers would hang
        for worker in workers:
            worker.leave()  # the caller's stream will read the gradients and outputs
        return failure

    def _explained(self, error: Exception) -> Exception:
        if self._layout.stages == 1 or "through the graph a second time" not in str(error):
            return error
        explained = InputError(
            "A tensor with a gradient went from one stage or micro-batch to another unseen: kept "
            "on a module or in a global, or given straight to a custom autograd function. Return "
            "it from its layer, or pass it as `x.view_as(x)`."
        )
        explained.__cause__ = error
        return explained

    def _execute(self, program: deque[Instruction], current: Pass) -> None:
        """An instruction leaves the program once it is done."""
        stages = self._stages
        devices = [stage.worker.device for stage in stages.values()]
        with ExitStack() as stack:
            stack.enter_context(randomness_kept(streams_of(devices)))
            stack.enter_context(torch.set_grad_enabled(current.training))
            stack.enter_context(self._tied.lending(current.training))
            for stage in stages.values():
                stack.enter_context(stage.running(current))
            while program:
                worker = stages[program[0].stage].worker
                with worker.active():  # switching streams is slow, so only where it must be
                    while program and stages[program[0].stage].worker is worker:
                        self._perform(program[0], current)
                        program.popleft()

    def _perform(self, instruction: Instruction, current: Pass) -> None:
        op, phase, index, microbatch = instruction
        stage = self._stages[index]
        position = self._progress.at(phase, index, microbatch)
        if op in PASSES:
            current.stopwatch.start(stage.worker, (phase, index))
        has_sums = self._mesh.tensor_ranks > 1 and (op in PASSES or op is Op.RECOMPUTE)
        with self._router.between_transfers() if has_sums else nullcontext():
            getattr(stage, op)(microbatch)
        if op in PASSES:
            current.stopwatch.stop()
            self._progress.position = position  # a whole forward pass has moved it on
            # The host runs ahead, so this event shows how far the device itself has got.
            self._progress.issued(stage.worker.stream.record_event())
        if op in PASSES or op is Op.SEND:
            self._router.poll()  # so that messages move on while this rank computes

    def _program(self, current: Pass) -> deque[Instruction]:
        overlaps = current.gradients is not None and self._router.can_follow_transfers
        # Horovod launches from its own thread, so on different cards its allreduce would come at
        # different places among the tensor ranks' sums, and NCCL could deadlock.
        overlaps = overlaps and self._mesh.tensor_ranks == 1
        program: deque[Instruction] = deque()
        first = 0
        for number, batch in enumerate(current.rounds, start=1):
            reduces = overlaps and number == len(current.rounds)
            key = (first, len(batch), current.training, reduces)
            if key not in self._programs:
                self._programs[key] = self._lower(first, len(batch), current.training, reduces)
            program += self._programs[key]
            first += len(batch)
        return program

    def _lower(self, first: int, count: int, training: bool, reduces: bool) -> list[Instruction]:
        layout = self._layout
        actions = layout.schedule.build(
            layout.worker_count, layout.stages, count, training=training
        )
        timeline = validate(actions, layout.stages, count)
        spans = timeline.spans
        if self._whole_forwards:
            spans = with_whole_forwards(timeline)
        own = [
            instruction._replace(microbatch=first + instruction.microbatch)
            for instruction in lower(spans, layout.stages, layout.recomputed, reduces=reduces)
            if instruction.stage in self._stages
        ]
        if reduces and self._router.sends_from_devices:
            return with_reductions_last(own)
        return own

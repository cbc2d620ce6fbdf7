"""Executes a schedule's instructions on this rank's stages."""

import traceback
from collections import deque
from contextlib import ExitStack

import torch

from hvtrain.comm.progress import Progress
from hvtrain.errors import InputError, is_shared
from hvtrain.faults.exceptions import Failure, ends_the_job, is_out_of_memory
from hvtrain.pipeline.channels.router import Router
from hvtrain.pipeline.layers import LayerStage
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.randomness import preserved_randomness
from hvtrain.pipeline.schedule.lowering import PASSES, Instruction, Op, lower, with_whole_forwards
from hvtrain.pipeline.schedule.timeline import validate
from hvtrain.pipeline.stage import Stage
from hvtrain.pipeline.tied import TiedWeights
from hvtrain.pipeline.unmodified.one_rank import one_rank_stages
from hvtrain.pipeline.unmodified.replay import replay_stages

_SENDERS = {Op.EXPECT_ACTIVATIONS: -1, Op.EXPECT_GRADIENTS: 1}  # relative to the receiving stage


class Runner:
    def __init__(self, placement: Placement, router: Router, progress: Progress) -> None:
        self._layout, self._router, self._progress = placement.layout, router, progress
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
        progress, workers, failure = self._progress, self._layout.distinct_workers(), None
        program, count = self._program(current), len(current.microbatches)
        self._router.begin(current.observer, current.step, count, training=current.training)
        for worker in workers:
            worker.enter()
        try:
            if not current.abandoned:
                self._execute(program, current)
        except Exception as error:
            cut_off = progress.waiting_in is not None
            if cut_off or is_shared(error) or ends_the_job(error, progress.position):
                raise
            failure = Failure(self._explained(error), progress.position)
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # they hold the activations
        self._router.end((s + _SENDERS[op], s) for op, _, s, _ in program if op in _SENDERS)
        progress.at("device")
        self._router.wait_for_devices()
        progress.at("allreduce")
        if current.gradients is not None:
            current.gradients.finish()
        for worker in workers:
            worker.leave()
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
        stages, progress = self._stages, self._progress
        with ExitStack() as stack:
            stack.enter_context(preserved_randomness(s.worker.device for s in stages.values()))
            stack.enter_context(torch.set_grad_enabled(current.training))
            stack.enter_context(self._tied.lending(current.training))
            for stage in stages.values():
                stack.enter_context(stage.running(current))
            while program:
                worker = stages[program[0].stage].worker
                with worker.active():  # switching streams is slow, so only where it must be
                    while program and stages[program[0].stage].worker is worker:
                        op, phase, index, microbatch = program[0]
                        position = progress.at(phase, index, microbatch)
                        if op in PASSES:
                            current.stopwatch.start(worker, (phase, index))
                        getattr(stages[index], op)(microbatch)
                        if op in PASSES:
                            current.stopwatch.stop()
                            progress.position = position  # a whole forward pass has moved it on
                            progress.issued(worker.stream.record_event())
                        if op in PASSES or op is Op.SEND:
                            self._router.poll()
                        program.popleft()

    def _program(self, current: Pass) -> deque[Instruction]:
        # NCCL's allreduce must not overlap its transfers, which are on other communicators.
        overlaps = current.gradients is not None and not self._router.sends_from_devices
        program: deque[Instruction] = deque()
        first = 0
        for number, batch in enumerate(current.rounds, start=1):
            key = first, len(batch), current.training, overlaps and number == len(current.rounds)
            if key not in self._programs:
                self._programs[key] = self._lower(*key)
            program += self._programs[key]
            first += len(batch)
        return program

    def _lower(self, first: int, count: int, training: bool, reduces: bool) -> list[Instruction]:
        layout = self._layout
        actions = layout.schedule.build(
            layout.worker_count, layout.stages, count, training=training
        )
        timeline = validate(actions, layout.stages, count)
        spans = with_whole_forwards(timeline) if self._whole_forwards else timeline.spans
        return [
            instruction._replace(microbatch=first + instruction.microbatch)
            for instruction in lower(spans, layout.stages, layout.recomputed, reduces=reduces)
            if instruction.stage in self._stages
        ]

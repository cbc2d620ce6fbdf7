"""What a run does when it is asked to stop.

One rank hears the request, and all must save at the same step. So a request waits for a collective
that the ranks make anyway, and all act on the result:

    the step's status             carries `is_asked`           then `after_step`
    the end of `on_step`          carries a `Stop`             then `after_step`
    a batch of an evaluation      carries `is_short_of_time`   then `interrupt`
    the end of `fit`              carries a `Stop`             in `after_fit`

Meanwhile SIGTERM is deferred. If no save comes in time, the watchdog ends the process.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from typing import NoReturn

import torch
from torch import Tensor

from hvtrain.checkpoint.contents import Checkpointer
from hvtrain.control.guard import start_watchdog
from hvtrain.control.stop import Stop, sigusr1
from hvtrain.errors import InputError
from hvtrain.pipeline.starting_weights import sample_of
from hvtrain.runs import EXIT_PREEMPTED, STOP_FILE
from hvtrain.training.saving import Saving
from hvtrain.training.step import Stepper, StepResult

log = logging.getLogger("hvtrain")

OnStep = Callable[[StepResult], None]

_PATIENCE = 0.2  # of the grace period
_SAMPLED_WEIGHTS = 3


class Stopping:
    """Every rank calls each method but `stop` and those that begin with `is`."""

    def __init__(self, checkpointer: Checkpointer, stepper: Stepper, saving: Saving) -> None:
        self._checkpointer = checkpointer
        self._stepper = stepper
        self._saving = saving
        self._mesh = checkpointer.model.mesh
        self._termination = start_watchdog(self._mesh).termination
        self._result: StepResult | None = None  # during `on_step`
        self._wish = Stop.NONE  # of this rank's latest `on_step`
        self._sample: list[Tensor] = []  # of the weights, as the latest step left them
        if checkpointer.optimizer:  # a Trainer that only evaluates leaves SIGTERM as it is
            self._termination.can_resume = saving.can_resume
            self._termination.defer(self._termination.deferred and saving.can_resume)

    @contextmanager
    def deferring_sigterm(self) -> Iterator[None]:
        """Around `fit`, which leaves nothing unsaved."""
        self._termination.defer(self._saving.can_resume)
        try:
            yield
        finally:
            # An error that has kept a pre-emption from saving must have time to be shown.
            is_failing = sys.exception() is not None
            self._termination.defer(is_failing and self.is_preempted())

    def before_step(self) -> None:
        """A loop over `trainer.step` has no known end, so SIGTERM stays deferred from now on."""
        if self._saving.can_resume and not self._termination.deferred:
            self._termination.defer(True)

    def is_preempted(self) -> bool:
        return self._saving.can_resume and self._termination.is_asked

    def is_asked(self) -> bool:
        """To save and exit, as far as this rank knows."""
        folder = self._saving.folder
        if folder is None:
            return False
        has_file = self._mesh.rank == 0 and (folder.path / STOP_FILE).exists()
        return self.is_preempted() or sigusr1.is_set() or has_file

    def call_back(self, on_step: OnStep | None, result: StepResult) -> Stop:
        """Run `on_step`. The ranks then meet, since `stop` must end `fit` at this very step."""
        self._mesh.progress.at("on_step")
        self.note_weights()
        self._result = result
        self._wish = Stop.NONE
        try:
            if on_step is not None:
                on_step(result)
        finally:
            self._result = self._checkpointer.calls.unfinished = None
        return self._agree(self._wish, "the end of on_step", agreed=True)

    def stop(self) -> None:
        if self._result is None:
            raise InputError("Call trainer.stop() from fit's on_step.")
        self._wish = Stop.CALLED

    def after_step(self, stop: Stop = Stop.NONE) -> None:
        """`stop` is what the ranks have agreed on since the step's status."""
        if stop is Stop.PREEMPTED or self._stepper.stop_requested:
            self._save_and_exit()

    def after_fit(self) -> None:
        """A pre-emption may have come during its last save."""
        if self._saving.folder and self._agree(Stop.NONE, "the end of fit") is Stop.PREEMPTED:
            self._save_and_exit()

    def note_weights(self) -> None:
        """After a step, for `may_interrupt`."""
        if self._saving.can_resume:
            self._sample = self._sample_weights()

    def may_interrupt(self) -> bool:
        """Whether an evaluation that begins now may be broken off for a save.

        Not if the program has put other weights in for it, such as their average.
        """
        if not self._saving.can_resume:
            return False
        is_at_rest = all(map(torch.equal, self._sample, self._sample_weights()))
        return all(self._mesh.world.gather(is_at_rest and self._termination.deferred))

    def is_short_of_time(self) -> bool:
        """Whether an evaluation should give way to a pre-emption's save."""
        # A resume repeats the whole of `on_step`, which may update those objects a second time.
        patience = _PATIENCE if self._checkpointer.has_state else 0.0
        return self.is_preempted() and self._termination.grace_used() >= patience

    def interrupt(self) -> NoReturn:
        """Save in the midst of `on_step`, or between steps, and exit."""
        if self._result is not None:
            self._checkpointer.calls.unfinished = asdict(self._result)
        self._save_and_exit()

    def _agree(self, own: Stop, call: str, *, agreed: bool = False) -> Stop:
        """The highest of all ranks' reasons. A pre-emption is one whenever it has come."""
        if self.is_preempted():
            own = Stop.PREEMPTED
        reasons = self._mesh.world.gather_bytes(bytes([own]), call, agreed=agreed)
        return max(Stop(reason) for [reason] in reasons)

    def _save_and_exit(self) -> NoReturn:
        assert self._saving.folder is not None
        self._saving.save_to_folder(must_succeed=True)
        sigusr1.clear()
        if self._mesh.rank == 0:
            (self._saving.folder.path / STOP_FILE).unlink(missing_ok=True)
        # Once more, since the status does not say why, and SIGTERM may have come during the save.
        preempted = self._agree(Stop.REQUESTED, "the end of a save") is Stop.PREEMPTED
        if self._mesh.rank == 0:
            how = "pre-empted" if preempted else "stopped on request"
            log.warning("%s after step %d, and saved", how, self._stepper.steps_done)
        if preempted:
            start_watchdog(self._mesh).retire()
        raise SystemExit(EXIT_PREEMPTED if preempted else 0)

    def _sample_weights(self) -> list[Tensor]:
        weights = (weight.tensor for weight in self._checkpointer.model.placement.parameters())
        trained = (weight for weight in weights if weight.requires_grad and weight.numel())
        return [sample_of(weight) for weight in islice(trained, _SAMPLED_WEIGHTS)]

"""The loop of `fit`: epochs, steps, `on_step` and the saves between them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

from hvtrain.checkpoint.calls import Calls
from hvtrain.checkpoint.data_position import DataPosition
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.progress import Position
from hvtrain.control.exceptions import Failure, is_device_error
from hvtrain.control.stop import Stop
from hvtrain.errors import InputError, shared
from hvtrain.training.batch import Loaded
from hvtrain.training.display import ProgressBar
from hvtrain.training.limits import Limits
from hvtrain.training.saving import Saving
from hvtrain.training.step import Stepper, StepResult
from hvtrain.training.stopping import OnStep, Stopping

log = logging.getLogger("hvtrain")

_NOTHING_TO_DO = (
    "fit({limits}) has nothing to do, since {steps} step(s) and {epochs} epoch(s) are done. Its "
    "limits count from the start of the run: raise them to train on, or make a Trainer with a new "
    "output_dir to start afresh."
)
_NO_DATA = (
    "The loader yielded no batch on any rank in epoch {epoch}. Check the data set's size against "
    "the batch size; a generator serves one epoch only, so pass an iterable that starts again."
)


class Loop:
    def __init__(
        self,
        mesh: Mesh,
        data: DataPosition,
        stepper: Stepper,
        saving: Saving,
        stopping: Stopping,
        calls: Calls,
        accumulate: int,
    ) -> None:
        self._mesh = mesh
        self._data = data
        self._stepper = stepper
        self._saving = saving
        self._stopping = stopping
        self._calls = calls
        self._stopped: Limits | None = None  # the latest call's, if `stop` has ended it
        self._accumulate = accumulate
        self._has_trained = False

    def run(
        self,
        loader: Iterable[object],
        limits: Limits,
        update: Callable[[Loaded], StepResult | None],
        on_step: OnStep | None,
        *,
        progress: bool,
        restart_epoch: bool,
    ) -> None:
        """`update` makes a step of some batches, or gives None if no rank has an example."""
        if self._has_reached(limits):
            self.pass_over(loader, limits)
        else:
            self._note_call(limits)
        total = limits.total_steps(loader, self._accumulate)
        wanted = progress and self._mesh.rank == 0
        bar = ProgressBar(self._stepper.steps_done, total, wanted=wanted)
        with closing(bar), self._stopping.deferring_sigterm(), self._saving.in_background():
            if not self._has_reached(limits):
                self._data.turn_to(loader, restart_epoch=restart_epoch)
                self._has_trained = True
            # If only some ranks have one, the others must still meet them after it.
            has_callback = any(self._mesh.world.gather(on_step is not None))
            for result in self._results(limits, update):
                stop = Stop.NONE
                if has_callback:
                    bar.hide()
                    stop = self._stopping.call_back(on_step, result)
                self._stopping.after_step(stop)  # which may save and exit
                self._saving.after_step()
                bar.show(result)
                if stop is Stop.CALLED:
                    self._stopped = limits
                    break
            self._saving.finish()
            self._stopping.after_fit()

    def _has_reached(self, limits: Limits) -> bool:
        return limits.are_reached(self._stepper.steps_done, self._data.epoch)

    def _note_call(self, limits: Limits) -> None:
        if self._stopped is not None:
            self._calls.stopped.append(self._stopped.as_list())
            self._stopped = None
        self._calls.current = limits.as_list()

    def pass_over(self, loader: Iterable[object], limits: Limits) -> None:
        """For a call that has no step to take, as an earlier one has after a restart."""
        steps = self._stepper.steps_done
        message = _NOTHING_TO_DO.format(limits=limits, steps=steps, epochs=self._data.epoch)
        if self._has_trained and not self._data.is_in(loader):
            raise InputError(message)
        if self._mesh.rank == 0 and steps:
            log.warning("%s", message)
        if steps == limits.steps or self._data.has_just_ended(limits.epochs):
            self._data.belongs_to(loader)

    def _results(
        self, limits: Limits, update: Callable[[Loaded], StepResult | None]
    ) -> Iterator[StepResult]:
        unfinished = self._saving.unfinished_result()
        if unfinished and not limits.are_reached(unfinished.step - 1, self._data.epoch):
            yield unfinished  # else it is for a later call
        empty_epochs = 0
        while not self._has_reached(limits):
            result = update(self._load())
            if result is not None:
                empty_epochs = 0
                yield result
            elif not self._stepper.was_loaded:  # else the batch was only empty
                empty_epochs += 1
                self._end_epoch(limits, is_second_in_vain=empty_epochs > 1)

    def _end_epoch(self, limits: Limits, *, is_second_in_vain: bool) -> None:
        """An empty epoch is an error, which would otherwise never end or go unnoticed."""
        was_empty_here = self._data.batches == 0
        self._data.next_epoch()
        is_last = self._data.epoch == limits.epochs
        if (is_last and all(self._mesh.world.gather(was_empty_here))) or is_second_in_vain:
            raise shared(InputError(_NO_DATA.format(epoch=self._data.epoch - 1)))

    def _load(self) -> Loaded:
        """An error is returned, for the step's status to tell the other ranks of."""
        progress = self._mesh.progress
        progress.step = self._stepper.steps_done + 1
        progress.at("loading")
        try:
            return self._data.take(self._accumulate)
        except Exception as error:
            if progress.waiting_in is not None or is_device_error(error):
                raise
            return Failure(error, Position("loading"))

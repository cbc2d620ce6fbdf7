"""When a run saves and resumes, and what it does when it is asked to stop."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from hvtrain.checkpoint.contents import Checkpointer
from hvtrain.checkpoint.files import Contents, Write
from hvtrain.checkpoint.reader import Checkpoint
from hvtrain.checkpoint.run_folder import RunFolder, find_checkpoint
from hvtrain.checkpoint.tensors import Snapshot
from hvtrain.control.watchdog import start_watchdog
from hvtrain.errors import TrainingFault
from hvtrain.pipeline.starting_weights import sample_of
from hvtrain.runs import EXIT_PREEMPTED
from hvtrain.training.step import Stepper, StepResult

log = logging.getLogger("hvtrain")

_PATIENCE = 0.2  # of the grace period
_SAMPLED_WEIGHTS = 3


class Saving:
    """Every rank calls each method but `wants_stop` and those that begin with `is`."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        stepper: Stepper,
        folder: RunFolder | None,
        every: int | None,
    ) -> None:
        self._checkpointer = checkpointer
        self._stepper = stepper
        self._folder = folder
        self._mesh = checkpointer.model.mesh
        self._every = every
        self._saved_step: int | None = None
        self._snapshot: Snapshot | None = None  # during `fit`
        self._result: StepResult | None = None  # during `on_step`
        self._writing: tuple[int, Write] | None = None
        self._watchdog = start_watchdog(self._mesh)
        self._can_resume = folder is not None and bool(checkpointer.optimizer)
        self._sample: list[Tensor] = []  # of the weights, as the latest step left them
        if self._can_resume:
            checkpointer.require_encodable()
        if checkpointer.optimizer:
            self._watchdog.termination.can_resume = self._can_resume
            self._watchdog.defer_sigterm(self._watchdog.termination.deferred and self._can_resume)

    def save(self, path: Path) -> None:
        self._await_write()
        write = Write(self._mesh, path, self._verified_contents())
        write.start()
        write.finish()

    def load(self, path: Path) -> None:
        self._await_write()
        found = Path(self._mesh.world.from_first(lambda: str(find_checkpoint(path))))
        self._checkpointer.load(found)
        self._saved_step = None
        if self._folder is not None:
            self._folder.go_on_from(found)

    def resume(self, check: Callable[[Checkpoint], None] | None = None) -> bool:
        self._await_write()
        load = partial(self._checkpointer.load, check=check)
        if self._folder is None or not self._folder.resume(load):
            return False
        is_whole = self._checkpointer.calls.unfinished is None
        self._saved_step = self._stepper.steps_done if is_whole else None
        return True

    def unfinished_result(self) -> StepResult | None:
        """That of the checkpoint's last step, if a pre-emption has cut its `on_step` short."""
        fields = self._checkpointer.calls.unfinished
        return None if fields is None else StepResult(**fields)

    @contextmanager
    def calling_back(self, result: StepResult) -> Iterator[None]:
        """Around `on_step`."""
        self.note_weights()
        self._result = result
        try:
            yield
        finally:
            self._result = self._checkpointer.calls.unfinished = None

    def note_weights(self) -> None:
        if self._can_resume:
            self._sample = self._sample_weights()

    def may_interrupt(self) -> bool:
        """Whether an evaluation that begins now may be broken off for a save.

        Not if the program has put other weights in for it, such as their average.
        """
        if not self._can_resume:
            return False
        is_at_rest = all(map(torch.equal, self._sample, self._sample_weights()))
        return all(self._mesh.world.gather(is_at_rest and self._watchdog.termination.deferred))

    def interrupt(self) -> NoReturn:
        """Save in the midst of `on_step`, or between steps, and exit."""
        if self._result is not None:
            self._checkpointer.calls.unfinished = asdict(self._result)
        self._save_and_exit()

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Only here is a save left to a thread, because only here will its end be awaited."""
        self._snapshot = Snapshot()
        self._watchdog.defer_sigterm(self._can_resume)
        try:
            yield
        except (Exception, SystemExit):
            if self._writing is not None:
                with suppress(TrainingFault):  # the job is ending, and there is no time
                    self._writing[1].wait_alone()
            raise
        finally:
            self._snapshot = None
            # An error that has kept a pre-emption from saving must have time to be shown.
            is_failing = sys.exception() is not None
            self._watchdog.defer_sigterm(is_failing and self.is_preempted())

    def before_step(self) -> None:
        self._checkpointer.before_step()
        self._checkpointer.calls.unfinished = None
        if self._can_resume and not self._watchdog.termination.deferred:
            self._watchdog.defer_sigterm(True)

    def is_preempted(self) -> bool:
        return self._can_resume and self._watchdog.termination.is_asked

    def is_short_of_time(self) -> bool:
        """Whether an evaluation should give way to a pre-emption's save."""
        # A resume repeats the whole of `on_step`, which may update those objects a second time.
        patience = _PATIENCE if self._checkpointer.has_state else 0.0
        return self.is_preempted() and self._watchdog.termination.grace_used() >= patience

    def wants_stop(self) -> bool:
        """This rank's own knowledge, for the step's status to share."""
        return self._folder is not None and (self.is_preempted() or self._folder.wants_stop())

    def after_step(self, *, preempted: bool = False) -> None:
        """`preempted`: all ranks have learnt so since the step's status."""
        if (preempted or self._stepper.stop_requested) and self._folder is not None:
            self._save_and_exit()
        if self._every and self._stepper.steps_done % self._every == 0:
            self._save_to_folder(must_succeed=False)

    def finish(self) -> None:
        """As `fit` returns."""
        if self._folder is not None:
            self._save_to_folder(must_succeed=True)
            if any(self._mesh.world.gather(self.is_preempted())):
                self._save_and_exit()
        else:
            self._stepper.verify()

    def _save_and_exit(self) -> NoReturn:
        assert self._folder is not None
        self._save_to_folder(must_succeed=True)
        self._folder.clear_stop()
        preempted = any(self._mesh.world.gather(self.is_preempted()))
        if self._mesh.rank == 0:
            how = "pre-empted" if preempted else "stopped on request"
            log.warning("%s after step %d, and saved", how, self._stepper.steps_done)
        if preempted:
            self._watchdog.retire()
        raise SystemExit(EXIT_PREEMPTED if preempted else 0)

    def _sample_weights(self) -> list[Tensor]:
        weights = (weight.tensor for weight in self._checkpointer.model.placement.parameters())
        trained = (weight for weight in weights if weight.requires_grad and weight.numel())
        return [sample_of(weight) for weight in islice(trained, _SAMPLED_WEIGHTS)]

    def _verified_contents(self) -> Contents:
        self._checkpointer.before_save()
        self._stepper.verify()
        return self._checkpointer.contents()

    def _await_write(self) -> None:
        if self._writing is not None:
            step, write = self._writing
            self._writing = None
            with suppress(OSError):  # the rank that met it has said so
                write.finish()
                self._saved_step = step

    def _save_to_folder(self, *, must_succeed: bool) -> None:
        step = self._stepper.steps_done
        snapshot = None if must_succeed else self._snapshot
        self._mesh.progress.at("saving")
        self._await_write()  # which also frees the snapshot
        if self._folder is None or self._saved_step == step:
            return
        try:
            write = self._folder.start_save(self._verified_contents(), step, snapshot)
            if snapshot is None:
                write.finish()
                self._saved_step = step
            else:
                self._writing = step, write
        except OSError as error:
            if must_succeed:
                raise
            if self._mesh.rank == 0:
                log.warning("could not save step %d; older checkpoints stay: %s", step, error)

"""When a run saves and resumes, and what it does when it is asked to stop."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvtrain.checkpoint.contents import Checkpointer
from hvtrain.checkpoint.files import Contents, Write
from hvtrain.checkpoint.run_folder import RunFolder, find_checkpoint
from hvtrain.checkpoint.tensors import Snapshot
from hvtrain.errors import TrainingFault
from hvtrain.faults.runs import EXIT_PREEMPTED
from hvtrain.faults.watchdog import start_watchdog
from hvtrain.training.step import Stepper

log = logging.getLogger("hvtrain")


class Saving:
    """Every rank calls each method but `wants_stop` and `is_preempted`."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        stepper: Stepper,
        folder: RunFolder | None,
        every: int | None,
    ) -> None:
        self._checkpointer, self._stepper, self._folder = checkpointer, stepper, folder
        self._mesh, self._every = checkpointer.model.mesh, every
        self._saved_step: int | None = None
        self._snapshot: Snapshot | None = None  # during `fit`
        self._writing: tuple[int, Write] | None = None
        self._watchdog = start_watchdog(self._mesh)
        if every and checkpointer.optimizer:
            checkpointer.require_encodable()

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

    def resume(self) -> bool:
        self._await_write()
        resumed = self._folder is not None and self._folder.resume(self._checkpointer)
        self._saved_step = self._stepper.steps_done if resumed else self._saved_step
        return resumed

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Only here is a save left to a thread, because only here will its end be awaited."""
        self._snapshot = Snapshot()
        self._watchdog.defer_sigterm(bool(self._every))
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
        if self._every and not self._watchdog.termination.deferred:
            self._watchdog.defer_sigterm(True)

    def is_preempted(self) -> bool:
        return bool(self._every) and self._watchdog.termination.is_asked

    def wants_stop(self) -> bool:
        """This rank's own knowledge, for the step's status to share."""
        return self._folder is not None and (self.is_preempted() or self._folder.wants_stop())

    def after_step(self, *, preempted: bool = False) -> None:
        """`preempted`: all ranks have learnt so since the step's status."""
        step = self._stepper.steps_done
        if (preempted or self._stepper.stop_requested) and self._folder is not None:
            self._save_to_folder(must_succeed=True)
            self._folder.clear_stop()
            preempted = any(self._mesh.world.gather(self.is_preempted()))
            if self._mesh.rank == 0:
                how = "pre-empted" if preempted else "stopped on request"
                log.warning("%s after step %d, and saved", how, step)
            if preempted:
                self._watchdog.retire()
            raise SystemExit(EXIT_PREEMPTED if preempted else 0)
        if self._every and step % self._every == 0:
            self._save_to_folder(must_succeed=False)

    def finish(self, *, stopped: bool) -> None:
        """As `fit` returns, at its end or because it was `stopped`."""
        if self._folder is not None and (self._every or stopped):
            self._save_to_folder(must_succeed=True)
            if any(self._mesh.world.gather(self.is_preempted())):
                self.after_step(preempted=True)
        else:
            self._stepper.verify()

    def _verified_contents(self) -> Contents:
        self._checkpointer.before_save()
        self._stepper.verify()
        return self._checkpointer.contents()

    def _await_write(self) -> None:
        if self._writing is not None:
            (step, write), self._writing = self._writing, None
            with suppress(OSError):  # the rank that met it has said so
                write.finish()
                self._saved_step = step

    def _save_to_folder(self, *, must_succeed: bool) -> None:
        step, snapshot = self._stepper.steps_done, None if must_succeed else self._snapshot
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

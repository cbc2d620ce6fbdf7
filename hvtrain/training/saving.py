"""When a run saves and resumes.

`Checkpointer.contents` says what is saved, `RunFolder.start_save` where, and `Write` how.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from hvtrain.checkpoint.contents import Checkpointer
from hvtrain.checkpoint.files import Contents, Write
from hvtrain.checkpoint.reader import Checkpoint
from hvtrain.checkpoint.run_folder import RunFolder, find_checkpoint
from hvtrain.checkpoint.tensors import Snapshot
from hvtrain.errors import TrainingFault
from hvtrain.training.step import Stepper, StepResult

log = logging.getLogger("hvtrain")


class Saving:
    """Every rank calls each method."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        stepper: Stepper,
        folder: RunFolder | None,
        every: int | None,
    ) -> None:
        self._checkpointer = checkpointer
        self._stepper = stepper
        self.folder = folder
        self._mesh = checkpointer.model.mesh
        self._every = every
        self._saved_step: int | None = None
        self._snapshot: Snapshot | None = None  # during `fit`
        self._writing: tuple[int, Write] | None = None
        self.can_resume = folder is not None and bool(checkpointer.optimizer)
        if self.can_resume:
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
        if self.folder is not None:
            self.folder.go_on_from(found)

    def resume(self, check: Callable[[Checkpoint], None] | None = None) -> bool:
        self._await_write()
        load = partial(self._checkpointer.load, check=check)
        if self.folder is None or not self.folder.resume(load):
            return False
        is_whole = self._checkpointer.calls.unfinished is None
        self._saved_step = self._stepper.steps_done if is_whole else None
        return True

    def unfinished_result(self) -> StepResult | None:
        """That of the checkpoint's last step, if a pre-emption has cut its `on_step` short."""
        fields = self._checkpointer.calls.unfinished
        return None if fields is None else StepResult(**fields)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Around `fit`. Only there is a save left to a thread, because its end will be awaited."""
        self._snapshot = Snapshot()
        try:
            yield
        except (Exception, SystemExit):
            if self._writing is not None:
                with suppress(TrainingFault):  # the job is ending, and there is no time
                    self._writing[1].wait_alone()
            raise
        finally:
            self._snapshot = None

    def before_step(self) -> None:
        self._checkpointer.before_step()
        self._checkpointer.calls.unfinished = None

    def after_step(self) -> None:
        if self._every and self._stepper.steps_done % self._every == 0:
            self.save_to_folder(must_succeed=False)

    def finish(self) -> None:
        """As `fit` returns."""
        if self.folder is not None:
            self.save_to_folder(must_succeed=True)
        else:
            self._stepper.verify()

    def save_to_folder(self, *, must_succeed: bool) -> None:
        """A save that need not succeed is left to a thread if possible, and only warns."""
        step = self._stepper.steps_done
        snapshot = None if must_succeed else self._snapshot
        self._mesh.progress.at("saving")
        self._await_write()  # which also frees the snapshot
        if self.folder is None or self._saved_step == step:
            return
        try:
            write = self.folder.start_save(self._verified_contents(), step, snapshot)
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

"""When a run saves and resumes, and what it does when it is asked to stop."""

import logging
from pathlib import Path

from hvtrain.checkpoint.contents import Checkpointer
from hvtrain.checkpoint.run_folder import RunFolder, find_checkpoint
from hvtrain.training.step import Stepper

log = logging.getLogger("hvtrain")


class Saving:
    """Every rank calls each method but `wants_stop`."""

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
        if every and checkpointer.optimizer:
            checkpointer.require_encodable()

    def save(self, path: Path) -> None:
        self._stepper.verify()
        self._checkpointer.save(path)

    def load(self, path: Path) -> None:
        found = self._mesh.world.from_first(lambda: str(find_checkpoint(path)))
        self._checkpointer.load(Path(found))
        self._saved_step = None

    def resume(self) -> bool:
        resumed = self._folder is not None and self._folder.resume(self._checkpointer)
        self._saved_step = self._stepper.steps_done if resumed else self._saved_step
        return resumed

    def wants_stop(self) -> bool:
        """This rank's own knowledge, for the step's status to share."""
        return self._folder is not None and self._folder.wants_stop()

    def after_step(self) -> None:
        step = self._stepper.steps_done
        if self._stepper.stop_requested and self._folder is not None:
            self._save_to_folder(must_succeed=True)
            self._folder.clear_stop()
            if self._mesh.rank == 0:
                log.warning("stopped on request after step %d, and saved", step)
            raise SystemExit(0)
        if self._every and step % self._every == 0:
            self._save_to_folder(must_succeed=False)

    def finish(self, *, stopped: bool) -> None:
        """As `fit` returns, at its end or because it was `stopped`."""
        if self._folder is not None and (self._every or stopped):
            self._save_to_folder(must_succeed=True)
        else:
            self._stepper.verify()

    def _save_to_folder(self, *, must_succeed: bool) -> None:
        step = self._stepper.steps_done
        if self._folder is None or self._saved_step == step:
            return
        self._mesh.progress.at("saving")
        self._stepper.verify()
        try:
            self._folder.save(self._checkpointer, step)
            self._saved_step = step
        except OSError as error:
            if must_succeed:
                raise
            if self._mesh.rank == 0:
                log.warning("could not save step %d; older checkpoints stay: %s", step, error)

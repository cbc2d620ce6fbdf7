"""How `fit` goes on from a checkpoint by itself, in a program that may call it several times."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from hvtrain.checkpoint.contents import Checkpointer
from hvtrain.checkpoint.data_position import DataPosition
from hvtrain.checkpoint.identity import Identity
from hvtrain.checkpoint.reader import Checkpoint
from hvtrain.randomness import capture_randomness, restore_randomness
from hvtrain.training.limits import Limits
from hvtrain.training.step import Stepper

Check = Callable[[Checkpoint], None]


class Resuming:
    """A restarted program repeats its earlier calls of `fit`, and the code between them.

    The first call loads the checkpoint, so that this code sees trained weights. The call that the
    checkpoint is from loads it again, which undoes whatever that code has done a second time.
    """

    def __init__(
        self, checkpointer: Checkpointer, identity: Identity, data: DataPosition, stepper: Stepper
    ) -> None:
        self._checkpointer = checkpointer
        self._calls = checkpointer.calls
        self._identity = identity
        self._data = data
        self._stepper = stepper
        self._is_catching_up = False

    def reaches(
        self, loader: Iterable[Any], limits: Limits, resume: Callable[[Check | None], bool]
    ) -> bool:
        """Whether the run goes on with this call, as against with a later one. All ranks ask."""
        if self._stepper.steps_done == 0:
            randomness = capture_randomness()
            if resume(partial(self._require_same_run, loader, limits)) and self._is_over(limits):
                self._checkpointer.require_no_override()  # a second load could no longer tell
                restore_randomness(randomness)  # the code between the calls draws as it did
                self._is_catching_up = True
                return False
        elif self._is_catching_up:
            if self._is_over(limits):
                return False
            saved = self._calls.current
            if saved and (saved == limits.as_list() or not self._is_reached(Limits(*saved))):
                resume(None)
        self._is_catching_up = False
        return True

    def cancel(self) -> None:
        """The program has taken over, with a step or a load of its own."""
        self._is_catching_up = False

    def _is_over(self, limits: Limits) -> bool:
        """Whether this call came before the checkpoint's."""
        if limits.as_list() in self._calls.stopped:
            self._calls.stopped.remove(limits.as_list())  # the second load brings it back
            return True
        return limits.as_list() != self._calls.current and self._is_reached(limits)

    def _is_reached(self, limits: Limits) -> bool:
        return limits.are_reached(self._stepper.steps_done, self._data.epoch)

    def _require_same_run(self, loader: Iterable[Any], limits: Limits, saved: Checkpoint) -> None:
        data = saved.part(saved.twin, "data")
        goes_on = not limits.are_reached(saved.summary["steps_done"], data["epoch"])
        difference = self._data.difference_from(data, loader, goes_on=goes_on)
        self._identity.require_same(saved, difference)

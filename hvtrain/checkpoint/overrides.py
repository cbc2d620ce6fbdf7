"""Keeps a resume from undoing, unseen, a change of the optimizer's or scheduler's settings."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.checkpoint.reader import Checkpoint
from hvtrain.comm.mesh import Mesh
from hvtrain.errors import InputError, shared
from hvtrain.optim.several import Optimizers, Schedulers

log = logging.getLogger("hvtrain")

Settings = dict[str, Any]
NOT_SETTINGS = ("params", "param_names")


class _Overridden(NamedTuple):
    """What a load has done to the settings. It is kept until the next step."""

    folder: Path
    summary: str  # of those that the program had changed; empty if there are none
    after: list[Settings]
    asked: dict[tuple[int, int], Settings]
    asked_of_schedulers: list[Settings]


class Overrides:
    def __init__(self, mesh: Mesh, optimizers: Optimizers, schedulers: Schedulers) -> None:
        self._mesh = mesh
        self._optimizers = optimizers
        self._schedulers = schedulers
        self._overridden: _Overridden | None = None
        self.note_start()

    def note_start(self) -> None:
        """What the program asks for, as against what training makes of it."""
        groups = numbered_groups(self._optimizers)
        self.asked = {(n, index): comparable(group) for n, index, group in groups}
        self.asked_of_schedulers = self._of_schedulers()

    def note_load(
        self,
        saved: Checkpoint,
        overridden: list[str],
        asked: dict[tuple[int, int], Settings],
        asked_of_schedulers: list[Settings],
    ) -> None:
        """The last two are as they were before the load."""
        self._overridden = None
        summary = "; ".join(dict.fromkeys(overridden))
        if saved.part(saved.twin, "origins") is not None:
            self._overridden = _Overridden(
                saved.folder, summary, self._current(), asked, asked_of_schedulers
            )
        elif summary and self._mesh.here.replica == 0:
            # The first version cannot tell a change of the program from one that the run made.
            log.warning("%s overrides settings of this program's: %s.", saved.folder, summary)

    def require_none(self) -> None:
        """All ranks call this before a step. A program that has set anything since has chosen."""
        if (overridden := self._overridden) is None:
            return
        has_chosen = self._current()[: len(overridden.after)] != overridden.after
        answers = self._mesh.world.gather([overridden.summary, has_chosen])
        summary = next((summary for summary, _ in answers if summary), None)
        if summary and not any(chosen for _, chosen in answers):
            raise shared(
                InputError(
                    f"{overridden.folder} would override settings that this program has changed: "
                    f"{summary}. Change them back; or call trainer.resume(), set them in "
                    "optimizer.param_groups or on the scheduler (whose base_lrs give the rate), "
                    "and then train."
                )
            )
        if summary:  # so that the next resume does not ask again
            self.asked |= overridden.asked
            self.asked_of_schedulers = overridden.asked_of_schedulers
        self._overridden = None

    def _of_schedulers(self) -> list[Settings]:
        return [comparable(getattr(own, "state_dict", dict)()) for own in self._schedulers]

    def _current(self) -> list[Settings]:
        return [*self._of_schedulers(), *map(comparable, self._optimizers.param_groups)]


def numbered_groups(optimizers: Optimizers) -> list[tuple[int, int, Settings]]:
    """Each with the number of its optimizer, and its place there."""
    numbered = enumerate(optimizers)
    return [(n, i, group) for n, own in numbered for i, group in enumerate(own.param_groups)]


def settings_of(group: Settings) -> Settings:
    return {key: value for key, value in group.items() if key not in NOT_SETTINGS}


def comparable(settings: Any) -> Settings:
    """Those that can be compared and shown."""

    def simple(value: Any) -> Any:
        if isinstance(value, list | tuple):
            if None in (items := [*map(simple, value)]):
                return None
            return items
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
            return value.item()
        if isinstance(value, int | float | str):
            return value
        return None

    if not isinstance(settings, dict):
        return {}
    pairs = settings_of(settings).items()
    return {k: v for k, value in pairs if (v := simple(value)) is not None and str(k)[:1] != "_"}


def differences(mine: Settings, asked: Settings, now: Settings) -> list[str]:
    changed = (key for key in mine if key in now and mine[key] not in (asked.get(key), now[key]))
    return [f"{key} is {now[key]}, not {mine[key]}" for key in changed]

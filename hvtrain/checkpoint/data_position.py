"""Where this replica is in its data, so that a resumed run goes on from there."""

import logging
from contextlib import suppress
from typing import Any

from hvtrain.checkpoint.cursors import (
    Cursor,
    JobCursor,
    MisfitError,
    Pair,
    State,
    StatefulCursor,
    has_state,
    knows_its_position,
)
from hvtrain.checkpoint.reader import Checkpoint
from hvtrain.checkpoint.rereading import RereadingCursor
from hvtrain.comm.mesh import Mesh
from hvtrain.data.loader import Loader
from hvtrain.errors import InputError, shared

log = logging.getLogger("hvtrain")

_MISFIT = (
    "The checkpoint is in the middle of epoch {epoch}, and this loader would repeat or miss "
    "examples from there: {cause}. Use the data as it was, or pass restart_epoch=True to fit, to "
    "begin that epoch again. For a new run, choose another output_dir. job.loader resumes under "
    "any batch size and number of replicas."
)


class DataPosition:
    def __init__(self, mesh: Mesh) -> None:
        self.epoch = 0
        self._mesh = mesh
        self._cursor: Cursor | None = None
        self._beginning: State | None = None  # of the run's data, if that is known
        self._is_new_run = True
        self._parked: list[State] = []  # where each `job.loader` was left for another loader
        self._resumed: State | None = None  # until a loader has gone on from it
        self._is_claimed = False  # whether that position is the cursor's, and no other loader's

    @property
    def batches(self) -> int:
        """Taken in this epoch."""
        return 0 if self._cursor is None else self._cursor.batches

    def is_in(self, loader: Any) -> bool:
        return self._cursor is not None and self._cursor.adopt(loader)

    def turn_to(self, loader: Any, *, restart_epoch: bool) -> None:
        """Make ready to read it, from the resumed position if there is one. All ranks call this."""
        if self._is_claimed and not self.is_in(loader):
            self._park(self._resumed)
            self._resumed = None
        elif (
            self._resumed is None and isinstance(self._cursor, JobCursor) and not self.is_in(loader)
        ):
            self._park(self._cursor.state_dict())
        cursor = self._cursor_for(loader, self._resumed)
        if isinstance(cursor, JobCursor) and self._resumed is None:
            self._unpark(cursor)
        if cause := self._resume(cursor):
            cursor.rewind()
            if not restart_epoch:
                raise shared(InputError(_MISFIT.format(epoch=self.epoch, cause=cause)))
            if self._mesh.rank == 0:
                log.warning("Beginning epoch %d again, since %s.", self.epoch, cause)
        self._resumed = None
        self._is_claimed = False

    def take(self, count: int) -> list[Pair]:
        """Fewer than `count` at the end of this replica's share of the epoch."""
        assert self._cursor is not None
        pairs = self._cursor.take(self.epoch, count)
        if self._is_new_run:
            self._is_new_run = False
            self._beginning = self._cursor.beginning()
        return pairs

    def next_epoch(self) -> None:
        assert self._cursor is not None
        self.epoch += 1
        self._cursor.rewind()

    def belongs_to(self, loader: Any) -> None:
        """A resumed position is this loader's, and says nothing of the next one."""
        if self._resumed is not None:
            self._cursor_for(loader, self._resumed)
            self._is_claimed = True

    def has_just_ended(self, epochs: int | None) -> bool:
        return self.epoch == epochs and self._resumed is not None and not self._resumed["batches"]

    def difference_from(self, saved: State, loader: Any, *, goes_on: bool) -> str | None:
        """Between this loader and the one with which the saved run began."""
        if saved.get("beginning") is None:
            return None
        cursor = self._cursor_for(loader, saved)
        # Reading ahead could move a generator that the resume needs, and the resume verifies too.
        will_be_verified = goes_on and saved["batches"] and not saved.get("complete")
        return cursor.difference_from(saved["beginning"], may_read=not will_be_verified)

    def forget_beginning(self) -> None:
        """The program has chosen to go on from a checkpoint, perhaps with other data."""
        self._beginning = None

    def state_dict(self) -> State:
        if self._resumed is not None:
            return self._resumed | {"beginning": self._beginning}
        state = {
            "epoch": self.epoch,
            "replicas": self._mesh.replicas,
            "beginning": self._beginning,
            "parked": self._parked,
            "batches": 0,
            "exhausted": False,
        }
        return state if self._cursor is None else state | self._cursor.state_dict()

    def load(self, saved: Checkpoint) -> None:
        state = {"replicas": saved.replicas} | saved.part(saved.twin, "data")
        if state["replicas"] == saved.replicas != self._mesh.replicas:
            firsts = saved.grid.select(stage=0)
            state |= _of_all_replicas([saved.part(rank, "data") for rank in firsts])
        self.epoch = state["epoch"]
        self._resumed = state
        self._beginning = state.get("beginning")
        self._parked = list(state.get("parked", []))
        self._is_new_run = self._is_claimed = False
        if self._cursor is not None:
            self._cursor.rewind()

    def _park(self, state: State | None) -> None:
        if state is not None and state["batches"] and "place" in state:
            self._parked.append({key: state[key] for key in ("batches", "place", "identity")})

    def _unpark(self, cursor: JobCursor) -> None:
        for state in self._parked:
            if state["identity"] == cursor.loader.identity:
                self._parked.remove(state)
                with suppress(MisfitError):  # its order has changed, so the epoch begins anew
                    cursor.resume(state)
                return

    def _cursor_for(self, loader: Any, saved: State | None) -> Cursor:
        if self._cursor is not None and self._cursor.adopt(loader):
            return self._cursor
        has_saved_itself = saved is not None and saved.get("loader") is not None
        if isinstance(loader, Loader):
            self._cursor = JobCursor(loader, self._mesh)
        elif knows_its_position(loader, self._mesh) or (has_saved_itself and has_state(loader)):
            self._cursor = StatefulCursor(loader, self._mesh)
        else:
            self._cursor = RereadingCursor(loader, self._mesh)
        return self._cursor

    def _resume(self, cursor: Cursor) -> str | None:
        """Why some rank cannot go on from its position, if any cannot."""
        mesh = self._mesh
        saved = self._resumed
        cause = passed = None
        try:
            if saved is not None:
                passed = cursor.resume(saved)
        except MisfitError as error:
            cause = str(error)
        totals = mesh.world.gather(passed)
        if saved is not None and passed is not None:
            own_stage = mesh.copies.ranks
            if sum(totals[rank] or 0 for rank in own_stage) != saved["trail"]["total"]:
                cause = f"it was divided among {saved['replicas']} replica(s)"
        if cause and saved is not None and saved.get("complete", saved["exhausted"]):
            cursor.skip_rest()
            cause = None
        return next(filter(None, mesh.world.gather(cause)), None)


def _of_all_replicas(states: list[State]) -> State:
    """For a job with another number of them."""
    merged = {
        "batches": max(state["batches"] for state in states),
        "complete": all(state.get("complete", state["exhausted"]) for state in states),
        "exhausted": False,
        # A loader's own generator may be seeded by its replica, which no other may repeat.
        "memory": None,
        "epoch_memory": None,
        "trail": None,
    }
    if all(state.get("trail") for state in states):
        merged["trail"] = {"total": sum(state["trail"]["total"] for state in states)}
    return merged

"""Where the devices of a stalled rank are stuck, which its training thread cannot say.

A host runs ahead of its device until a queue of kernels is full, and then blocks inside a launch.
So a rank that seems to compute may be waiting for a peer, and one that seems to wait for a peer may
have a hung card. The first piece of work that its devices have not finished tells which.
"""

import threading
from typing import Any

from hvtrain.comm.progress import Issued, Progress
from hvtrain.devices.cuda import is_pending


class Lookout:
    """It asks from a thread of its own, because a question to a hung card may hang too."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._thread: threading.Thread | None = None
        self._found: tuple[int, Issued] | None = None  # with the rank's moves at that time

    def look(self) -> None:
        if self._progress.backlog() and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._find, name="hvtrain-lookout", daemon=True)
            self._thread.start()

    def corrections(self) -> dict[str, Any]:
        """To the rank's status, from the latest look."""
        found = self._found
        if found is None or found[0] != self._progress.moves:
            return {}
        position, _, waiting = found[1]
        return position._asdict() | {
            "unfinished": position,
            "waiting_in": waiting and waiting.call,
            "waiting_for": waiting and waiting.ranks,
        }

    def _find(self) -> None:
        moves = self._progress.moves
        for work in self._progress.backlog():
            self._found = moves, work  # before the question, in case it never returns
            if is_pending(work.event):
                return
        self._found = None

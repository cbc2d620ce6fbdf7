"""The reasons to stop before a run's limits, and the signals that give them.

SIGTERM ends a rank at once, unless a Trainer is there to save first (`training/stopping.py`).
"""

import math
import os
import signal
import threading
import time
import traceback
from enum import IntEnum
from typing import Any

from hvtrain.control.processes import exit_now
from hvtrain.errors import InputError

_GRACE_SECONDS = 120.0
_ECHO_SECONDS = 2.0  # a scheduler and a launcher may each pass the same signal on

sigusr1 = threading.Event()  # from its arrival until the save


class Stop(IntEnum):
    """Why a run stops. Of several reasons, on one rank or on many, the highest holds."""

    NONE = 0
    CALLED = 1  # `trainer.stop()`: save, and `fit` returns
    REQUESTED = 2  # SIGUSR1 or the STOP file: save, and exit with 0
    PREEMPTED = 3  # SIGTERM or the launcher's death: save, and exit with 75


def listen_for_sigusr1() -> None:
    if _is_unhandled(signal.SIGUSR1):
        signal.signal(signal.SIGUSR1, lambda *_: sigusr1.set())


class Termination:
    """What this process knows of SIGTERM. The watchdog ends the process once that `is_due`."""

    def __init__(self, bell: int, grace: float, *, alone: bool) -> None:
        """`bell` is a descriptor that wakes the watchdog. `grace` is the seconds for a save."""
        self._bell = bell
        self._grace = grace
        self._alone = alone
        self.deferred = False  # while a Trainer will save
        self.can_resume = False  # whether the same command would go on from a checkpoint
        self.has_saved = False  # for a pre-emption, after which no way of ending is a fault
        self._asked_at: float | None = None
        self._signalled_at: float | None = None  # later, if a peer's request came first
        self.is_asked_again = False

    @property
    def is_asked(self) -> bool:
        return self._asked_at is not None

    @property
    def is_listening(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self.ask

    def defer(self, deferred: bool) -> None:
        """Say whether a Trainer will save before the job ends."""
        self.deferred = deferred or self.has_saved
        if self.deferred or self.can_resume or not self._alone:
            self._listen()
        else:  # with nothing to save or to tell, the signal has its usual effect
            self.stop_listening()
            if self.is_asked:
                exit_now(128 + signal.SIGTERM)

    def is_due(self, *, is_job_whole: bool) -> bool:
        """Whether to end now. A job that has lost a rank cannot save, so it does not wait."""
        if self._asked_at is None:
            return False
        is_late = self.is_asked_again or self.grace_used() > 1
        return is_late or not (self.deferred and (is_job_whole or self.has_saved))

    def grace_used(self) -> float:
        """As a part of the whole."""
        if self._asked_at is None:
            return 0.0
        return (time.monotonic() - self._asked_at) / self._grace if self._grace else math.inf

    def ask(self, *_: Any) -> None:
        self._asked_at = self._asked_at or time.monotonic()

    def _listen(self) -> None:
        """Through a wake-up descriptor too, because a handler waits for the main thread."""
        if _is_unhandled(signal.SIGTERM):
            signal.signal(signal.SIGTERM, self.ask)
            if (taken := signal.set_wakeup_fd(self._bell, warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(taken)

    def stop_listening(self) -> None:
        if _on_main_thread() and self.is_listening:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if (taken := signal.set_wakeup_fd(-1)) != self._bell:
                signal.set_wakeup_fd(taken)

    def hear(self, signals: bytes) -> None:
        """What the wake-up descriptor has received."""
        if signal.SIGTERM in signals and self.is_listening:
            self._signalled_at = self._signalled_at or time.monotonic()
            self.is_asked_again |= time.monotonic() - self._signalled_at > _ECHO_SECONDS
            self.ask()


def is_forked_by_a_data_loader() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(("torch.utils.data.", "torchdata.")) for module in modules)


def obey_only_the_parent() -> None:
    """In a loader's new worker. Schedulers signal it too, and its death would fail the last step.

    PyTorch replaces a worker's handlers, so the signal is blocked and a thread takes it.
    """

    def wait(parent: int) -> None:
        while os.getppid() == parent:
            heard = signal.sigtimedwait([signal.SIGTERM], 1)
            if heard is not None and heard.si_pid == parent:
                break
        os._exit(0)

    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait, args=[os.getppid()], daemon=True).start()


def _is_unhandled(number: int) -> bool:
    """Whether a handler may be set. A program keeps its own."""
    return _on_main_thread() and signal.getsignal(number) is signal.SIG_DFL


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def grace_seconds() -> float:
    text = os.environ.get("HVTRAIN_GRACE_SECONDS") or str(_GRACE_SECONDS)
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"HVTRAIN_GRACE_SECONDS={text!r} must be a number of seconds.")
    return float(text)

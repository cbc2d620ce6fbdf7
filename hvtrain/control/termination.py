"""SIGTERM. It ends a rank at once, unless a Trainer is there to save first."""

import math
import os
import signal
import threading
import time
import traceback
from typing import Any

from hvtrain.errors import InputError

_GRACE_SECONDS = 120.0
_ECHO_SECONDS = 2.0  # a scheduler and a launcher may each pass the same signal on


class Termination:
    def __init__(self) -> None:
        self.deferred = False  # while a Trainer will save
        self.can_resume = False  # whether the same command would go on from a checkpoint
        self._asked_at: float | None = None
        self._signalled_at: float | None = None  # later, if a peer's request came first
        self.is_asked_again = False
        self._grace = grace_seconds()

    @property
    def is_asked(self) -> bool:
        return self._asked_at is not None

    @property
    def is_listening(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self.ask

    def is_due(self, *, can_save: bool) -> bool:
        if self._asked_at is None:
            return False
        is_late = self.is_asked_again or self.grace_used() > 1
        return is_late or not (self.deferred and can_save)

    def grace_used(self) -> float:
        """As a part of the whole."""
        if self._asked_at is None:
            return 0.0
        return (time.monotonic() - self._asked_at) / self._grace if self._grace else math.inf

    def ask(self, *_: Any) -> None:
        self._asked_at = self._asked_at or time.monotonic()

    def listen(self, bell: int) -> None:
        """Through a wake-up descriptor too, because a handler waits for the main thread."""
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self.ask)
            if (taken := signal.set_wakeup_fd(bell, warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(taken)

    def stop_listening(self, bell: int) -> None:
        if _on_main_thread() and self.is_listening:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if (taken := signal.set_wakeup_fd(-1)) != bell:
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


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def grace_seconds() -> float:
    text = os.environ.get("HVTRAIN_GRACE_SECONDS") or str(_GRACE_SECONDS)
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"HVTRAIN_GRACE_SECONDS={text!r} must be a number of seconds.")
    return float(text)

"""The exceptions that hvtrain raises on purpose, and the common checks of arguments."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any, TypeVar

_Error = TypeVar("_Error", bound=BaseException)


class InputError(ValueError):
    """An argument, file or set-up that cannot work. The message gives the remedy."""


class DamagedCheckpointError(InputError):
    pass


class PeerAbortedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("Another rank gave this pass up; its log has the cause.")


class TrainingFault(RuntimeError):
    """Training went wrong. `report` says where; docs/faults.md lists its fields."""

    def __init__(self, report: dict[str, Any]) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        text = f"{self.report['kind']}: {self.report['message']}"
        if self.report["advice"]:
            text += f"\n  What to do: {self.report['advice']}"
        return text


def shared(error: _Error) -> _Error:
    """Mark an error that all ranks raise together, so that none takes it for a peer's failure."""
    vars(error)["_on_every_rank"] = True
    return error


def is_shared(error: BaseException) -> bool:
    return isinstance(error, TrainingFault) or "_on_every_rank" in vars(error)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if isinstance(value, str) and value in choices:
        return
    close = get_close_matches(str(value), list(choices), n=1)
    message = f"{name}={value!r} is not one of {', '.join(map(repr, choices))}."
    if close:
        message += f" Did you mean {close[0]!r}?"
    raise InputError(message)


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise InputError(f"{name}={value!r} must be a whole number, {minimum} or more.")


def require_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 1):
        raise InputError(f"timeout={timeout!r} must be a number of seconds, 1 or more.")

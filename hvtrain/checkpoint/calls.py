"""Which call of `fit` a checkpoint is from. A restarted program makes the earlier ones again."""

from typing import Any


class Calls:
    """A call is known by its limits, as `[steps, epochs]`."""

    def __init__(self) -> None:
        self.current: list[int | None] | None = None
        self.stopped: list[list[int | None]] = []  # earlier ones, which `stop` has ended
        # The result of the latest step, if a pre-emption has cut its `on_step` short.
        self.unfinished: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"current": self.current, "stopped": self.stopped, "unfinished": self.unfinished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Versions 1 and 2 give an empty one."""
        self.current = state.get("current")
        self.stopped = state.get("stopped", [])
        self.unfinished = state.get("unfinished")

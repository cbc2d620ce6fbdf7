"""What the callbacks of different trainers share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any

from hvtrain.watching.loop import Watch, watch


class Watching:
    """Raises `TrainingFault` where a fault is born. It changes no result.

    Args:
        output_dir: For fault reports; by default the trainer's own folder.
        timeout, compare_replicas, check_streams, on_finding: As for `hvtrain.watch`.
    """

    def __init__(
        self,
        output_dir: str | PathLike[str] | None = None,
        timeout: float | None = None,
        *,
        compare_replicas: bool = True,
        check_streams: bool | None = None,
        on_finding: Mapping[str, str] | None = None,
    ) -> None:
        self._output_dir = output_dir
        self._watches = list[Watch]()
        self._options: dict[str, Any] = {"timeout": timeout, "compare_replicas": compare_replicas}
        self._options |= {"check_streams": check_streams, "on_finding": on_finding}

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The reports so far of faults that did not stop training."""
        return [finding for own in self._watches for finding in own.findings]

    @contextmanager
    def _watching(self, model: Any, optimizer: Any, trainers_folder: str) -> Iterator[None]:
        with watch(model, optimizer, self._output_dir or trainers_folder, **self._options) as own:
            self._watches.append(own)
            yield

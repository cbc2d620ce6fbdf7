"""How long each kind of work keeps a device busy, without the waits in between."""

from collections import defaultdict
from typing import Any

from hvtrain.devices.worker import Worker

Work = tuple[str, int | None]  # a phase and a stage


class Stopwatch:
    """It never waits for a device."""

    def __init__(self) -> None:
        self._running: tuple[Work, Worker, Any] | None = None
        self._laps: list[tuple[Work, Worker, Any, Any]] = []

    def start(self, worker: Worker, work: Work) -> None:
        self.stop()
        self._running = work, worker, worker.device.timestamp(worker.stream)

    def stop(self) -> None:
        if self._running is not None:
            work, worker, began = self._running
            ended = worker.device.timestamp(worker.stream)
            self._laps.append((work, worker, began, ended))
            self._running = None

    def seconds(self) -> dict[Work, float]:
        """Once the devices have finished."""
        totals: dict[Work, float] = defaultdict(float)
        for work, worker, began, ended in self._laps:
            totals[work] += worker.device.seconds_between(began, ended)
        return totals

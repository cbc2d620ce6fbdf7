"""A training run's output folder, laid out as the original's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvtrain.files import read_settings, write_json
from hvtrain.monitoring.record import RecordedFolder, changed_settings
from hvtrain.uniter.config.options import Runtime
from hvtrain.uniter.tasks.base import Task

_MAY_CHANGE = {*Runtime.known_keys(), "output_dir", "model_config"}


class RunFolder(RecordedFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.ckpt = path / "ckpt"
        self.results = path / "results"

    def require_usable(self, task: Task[Any]) -> None:
        """It must be new, empty, or this same run's."""
        earlier = self.earlier_settings()
        if earlier is None:
            return
        changes = changed_settings(earlier, task.options.as_json(), _MAY_CHANGE)
        architecture = self.log / "model.json"
        if architecture.is_file() and read_settings(architecture) != task.architecture.as_json():
            changes.append("model_config describes another architecture")
        self.refuse_changes(changes)

    def start(self, task: Task[Any], layout: Mapping[str, Any]) -> None:
        self.lock()
        self.require_usable(task)  # again, since another job may have begun in the meantime
        self.write_settings(task.options.as_json() | {"rank": 0})
        write_json(self.log / "model.json", task.architecture.as_json(), indent=2)
        task.write_run_files(self.ckpt)
        self.update(**layout)

    def best_before(self, step: int, scalar: str) -> float:
        validations = self.record()["validations"].items()
        return max((found[scalar] for at, found in validations if int(at) < step), default=-1.0)

"""A training run's output folder, laid out as the original's."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvtrain.checkpoint.run_folder import LOCK_FILE, claim
from hvtrain.errors import InputError
from hvtrain.files import read_json, read_settings, write_json
from hvtrain.uniter.config.options import Runtime
from hvtrain.uniter.tasks.base import Task

FORMAT_VERSION = 1
_MAY_CHANGE = {*Runtime.known_keys(), "output_dir", "model_config", "rank"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "log"
        self.ckpt = path / "ckpt"
        self.results = path / "results"

    def require_usable(self, task: Task[Any]) -> None:
        """It must be new, empty, or this same run's."""
        try:
            is_new = not self.path.exists() or all(p.name == LOCK_FILE for p in self.path.iterdir())
        except OSError as error:
            raise InputError(f"output_dir {self.path} is unusable: {error.strerror}.") from None
        if is_new:
            return
        settings = self.log / "hps.json"
        earlier = {}
        if settings.is_file():
            earlier = read_settings(settings)
        if earlier.get("hvtrain_format") != FORMAT_VERSION:
            raise InputError(
                f"output_dir {self.path} is not empty, and is not a run that this version of "
                "hvtrain can resume. Choose another with --output_dir."
            )
        now = _settings(task)
        changed = [
            f"{key} was {earlier.get(key)!r}, now {value!r}"
            for key, value in now.items()
            if key not in _MAY_CHANGE and _comparable(value) != _comparable(earlier.get(key))
        ]
        architecture = self.log / "model.json"
        if architecture.is_file() and read_settings(architecture) != task.architecture.as_json():
            changed.append("model_config describes another architecture")
        if changed:
            raise InputError(
                f"output_dir {self.path} holds another run: {'; '.join(changed[:5])}. "
                "Restore those settings to resume it, or choose another --output_dir."
            )

    def start(self, task: Task[Any], layout: Mapping[str, Any]) -> None:
        self._lock = claim(self.path)
        self.require_usable(task)  # again, since another job may have begun in the meantime
        write_json(self.log / "hps.json", _settings(task), indent=2)
        write_json(self.log / "model.json", task.architecture.as_json(), indent=2)
        task.write_run_files(self.ckpt)
        self._update(**layout)

    def record(self) -> dict[str, Any]:
        """log/run.json: the layout of the job, each validation's scalars, and `finished`."""
        path = self.log / "run.json"
        blank = {"version": FORMAT_VERSION, "finished": False, "validations": {}}
        if not path.is_file():
            return blank
        return blank | read_json(path)

    def add_validation(self, step: int, scalars: Mapping[str, float]) -> None:
        validations = self.record()["validations"]
        self._update(
            validations=validations | {str(step): validations.get(str(step), {}) | scalars}
        )

    def best_before(self, step: int, scalar: str) -> float:
        validations = self.record()["validations"].items()
        return max((found[scalar] for at, found in validations if int(at) < step), default=-1.0)

    def finish(self) -> None:
        self._update(finished=True)

    def _update(self, **changes: Any) -> None:
        write_json(self.log / "run.json", self.record() | changes, indent=2)


def _settings(task: Task[Any]) -> dict[str, Any]:
    return dict(task.options.as_json()) | {"rank": 0, "hvtrain_format": FORMAT_VERSION}


def _comparable(value: Any) -> Any:
    """Two spellings of one path are the same setting."""
    if isinstance(value, dict):
        return {key: _comparable(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_comparable(child) for child in value]
    if isinstance(value, str):
        return os.path.realpath(value)
    return value

"""The part of an output folder that says which run it holds, and how far that has come."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hvtrain.checkpoint.run_folder import LOCK_FILE, claim
from hvtrain.errors import InputError
from hvtrain.files import read_json, read_settings, write_json

FORMAT_VERSION = 1


class RecordedFolder:
    """Its log/hps.json holds the settings, and its log/run.json the progress."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "log"

    def earlier_settings(self) -> dict[str, Any] | None:
        """None if the folder is new or empty. One that holds anything but a run is refused."""
        try:
            is_new = not self.path.exists() or all(p.name == LOCK_FILE for p in self.path.iterdir())
        except OSError as error:
            raise InputError(f"output_dir {self.path} is unusable: {error.strerror}.") from None
        if is_new:
            return None
        settings = self.log / "hps.json"
        earlier = {}
        if settings.is_file():
            earlier = read_settings(settings)
        if earlier.get("hvtrain_format") != FORMAT_VERSION:
            raise InputError(
                f"output_dir {self.path} is not empty, and is not a run that this version of "
                "hvtrain can resume. Choose another with --output_dir."
            )
        return earlier

    def refuse_changes(self, changes: list[str]) -> None:
        if changes:
            raise InputError(
                f"output_dir {self.path} holds another run: {'; '.join(changes[:5])}. "
                "Restore those settings to resume it, or choose another --output_dir."
            )

    def lock(self) -> None:
        self._lock = claim(self.path)

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        write_json(self.log / "hps.json", {**settings, "hvtrain_format": FORMAT_VERSION}, indent=2)

    def record(self) -> dict[str, Any]:
        """log/run.json: the layout of the job, each validation's scalars, and `finished`."""
        path = self.log / "run.json"
        blank = {"version": FORMAT_VERSION, "finished": False, "validations": {}}
        if not path.is_file():
            return blank
        return blank | read_json(path)

    def add_validation(self, step: int, scalars: Mapping[str, float]) -> None:
        validations = self.record()["validations"]
        self.update(validations=validations | {str(step): validations.get(str(step), {}) | scalars})

    def finish(self) -> None:
        self.update(finished=True)

    def update(self, **changes: Any) -> None:
        write_json(self.log / "run.json", self.record() | changes, indent=2)


def changed_settings(
    earlier: Mapping[str, Any], now: Mapping[str, Any], may_change: Collection[str]
) -> list[str]:
    return [
        f"{key} was {earlier.get(key)!r}, now {value!r}"
        for key, value in now.items()
        if key not in may_change and _comparable(value) != _comparable(earlier.get(key))
    ]


def _comparable(value: Any) -> Any:
    """Two spellings of one path are the same setting."""
    if isinstance(value, dict):
        return {key: _comparable(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_comparable(child) for child in value]
    if isinstance(value, str):
        return os.path.realpath(value)
    return value

"""A checkpoint's list of its files, by which damage is found before anything is loaded."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hvtrain.errors import DamagedCheckpointError, InputError

CHECKPOINT_VERSION = 3
MANIFEST = "manifest.json"


def make_manifest(contents: dict[str, Any]) -> dict[str, Any]:
    return {"version": CHECKPOINT_VERSION, "sha256": _digest(contents), "contents": contents}


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["version"]
        newer = version > CHECKPOINT_VERSION
        intact = newer or manifest["sha256"] == _digest(manifest["contents"])
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        intact = False
    if not intact:
        raise DamagedCheckpointError(f"{path} is missing or damaged")
    if newer:
        raise InputError(
            f"{folder} has format version {version}, and this hvtrain reads up to "
            f"{CHECKPOINT_VERSION}. Upgrade hvtrain."
        )
    return manifest["contents"]


def verify_files(folder: Path, entries: Iterable[tuple[str, Any]]) -> None:
    for name, entry in entries:
        if not (folder / name).is_file() or _checksum(folder / name) != entry["sha256"]:
            raise DamagedCheckpointError(f"{folder / name} is missing, or fails its checksum")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()

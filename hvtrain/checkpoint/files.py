"""A checkpoint on disk: written by all ranks, whole or not at all, and checked before use."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

from hvtrain.comm.mesh import Mesh
from hvtrain.errors import DamagedCheckpointError, InputError

CHECKPOINT_VERSION = 1
MANIFEST = "manifest.json"
_OWN_NAME = re.compile(
    r"manifest\.json|model(/stage-\d+\.safetensors)?|rank-\d+\.(json|safetensors)"
)

Files = dict[str, Any]  # relative path -> tensors by name for .safetensors, else a JSON value


def write_checkpoint(mesh: Mesh, folder: Path, files: Files, summary: dict[str, Any]) -> None:
    """If any rank cannot write, all raise OSError, and what was there before is intact."""
    world, partial = mesh.world, folder.with_name(f"{folder.name}.partial")
    try:
        world.from_first(lambda: _begin(folder, partial))
        with world.together():
            written = {name: _write(partial / name, contents) for name, contents in files.items()}
        listing = {name: entry for own in world.gather(written) for name, entry in own.items()}
        world.from_first(lambda: _commit(partial, folder, summary | {"files": listing}))
    except OSError:
        if mesh.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        raise


def read_manifest(mesh: Mesh, folder: Path) -> dict[str, Any]:
    """Every file is checked, each by one rank."""
    with mesh.world.together():
        contents = _parse_manifest(folder)
        _verify(folder, list(contents["files"].items())[mesh.rank :: mesh.size])
    return contents


def replaced_copy(folder: Path) -> Path:
    """Where the checkpoint that is being replaced stands for a moment."""
    return folder.with_name(f"{folder.name}.replaced")


def _begin(folder: Path, partial: Path) -> None:
    if folder.exists() and not _is_replaceable(folder):
        raise InputError(
            f"{folder} exists and is not a checkpoint, or holds other files too, which saving "
            "would delete. Save to another path."
        )
    shutil.rmtree(partial, ignore_errors=True)
    (partial / "model").mkdir(parents=True)


def _is_replaceable(folder: Path) -> bool:
    names: set[str] = set()
    for path in folder.rglob("*"):
        names.add(name := path.relative_to(folder).as_posix())
        if not _OWN_NAME.fullmatch(name):
            return False
    return folder.is_dir() and (not names or names >= {MANIFEST, "model"})


def _write(path: Path, contents: Any) -> dict[str, Any]:
    if not path.parent.is_dir():
        raise InputError(
            f"{path.parent}, which rank 0 has just made, is not on this host. Checkpoints need a "
            "file system that all hosts share."
        )
    if path.suffix == ".safetensors":
        _save_tensors(contents, path)
    else:
        path.write_text(json.dumps(contents), encoding="utf-8")
    _sync(path)
    return _measure(path)


def _save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    from safetensors import SafetensorError  # not on a bare PyTorch image
    from safetensors.torch import save_file

    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def _commit(partial: Path, folder: Path, contents: dict[str, Any]) -> None:
    manifest = {"version": CHECKPOINT_VERSION, "sha256": _digest(contents), "contents": contents}
    _write(partial / MANIFEST, manifest)
    _sync(partial / "model")
    _sync(partial)
    if folder.exists():
        shutil.rmtree(replaced_copy(folder), ignore_errors=True)
        folder.rename(replaced_copy(folder))
    partial.rename(folder)
    _sync(folder.parent)
    shutil.rmtree(replaced_copy(folder), ignore_errors=True)


def _parse_manifest(folder: Path) -> dict[str, Any]:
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


def _verify(folder: Path, entries: list[tuple[str, Any]]) -> None:
    for name, entry in entries:
        if not (folder / name).is_file() or _measure(folder / name) != entry:
            raise DamagedCheckpointError(f"{folder / name} is missing, or fails its checksum")


def _measure(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}


def _digest(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

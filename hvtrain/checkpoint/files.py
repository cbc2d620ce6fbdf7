"""A checkpoint on its way to disk: written by all ranks, whole or not at all."""

import hashlib
import json
import logging
import os
import re
import secrets
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from hvtrain.checkpoint.tensors import Snapshot, Tensors, file_pieces, fingerprint, values_of
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.polling import raise_if_ended
from hvtrain.control.guard import start_watchdog
from hvtrain.errors import DamagedCheckpointError, InputError
from hvtrain.manifest import MANIFEST, make_manifest, read_manifest

log = logging.getLogger("hvtrain")

_OWN_NAME = re.compile(
    r"manifest\.json|model|rank-\d+\.json"
    r"|(model/stage|model/frozen|rank|optimizer)-\d+(\.\d+)?\.safetensors"
)
_POLL_SECONDS = 0.02
_PEERS_SECONDS = 60.0  # how long a rank that is leaving waits for the others' files

Listing = dict[str, dict[str, Any]]


@dataclass
class Contents:
    """One rank's part, by relative path."""

    summary: dict[str, Any]  # for the manifest
    texts: dict[str, Any]
    files: dict[str, Tensors]
    frozen_file: str  # an earlier checkpoint may have it already
    frozen: Tensors  # the first replica writes these, and the others may have to help make them


class Write:
    """All ranks call `start` and `finish`. Its thread uses no collective.

    Each rank writes its files into `<folder>.partial`, and sends their listing on the control line.
    When rank 0's thread has them all, it adds the manifest and renames the folder. So a checkpoint
    is completed whatever the training threads are doing.
    """

    def __init__(
        self,
        mesh: Mesh,
        folder: Path,
        contents: Contents,
        around_commit: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._mesh = mesh
        self._folder = folder
        self._contents = contents
        self._partial = folder.with_name(f"{folder.name}.partial")
        self._around_commit = around_commit
        self._listing: Listing = {}
        self._line = start_watchdog(mesh).line
        self._error: OSError | InputError | None = None
        self._written = threading.Event()  # this rank's files are, or have failed
        self._ended = threading.Event()  # its thread has nothing more to do
        self._cancelled = threading.Event()

    def start(self, earlier: Path | None = None, snapshot: Snapshot | None = None) -> None:
        """With a `snapshot`, this returns as soon as that is taken."""
        world = self._mesh.world
        contents = self._contents
        self._topic = world.from_first(self._begin)
        with world.together():
            is_linked = self._link_frozen(earlier)
        # If the first replica could link the frozen weights' file, no replica has to make them.
        if world.gather(is_linked)[self._mesh.select(stage=self._mesh.here.stage)[0]]:
            contents.frozen = {}
        with self._mesh.progress.busy():
            files = contents.files
            if self._mesh.here.replica:
                deque(values_of(contents.frozen), maxlen=0)  # only to help the first make them
            elif contents.frozen:
                files = {contents.frozen_file: contents.frozen} | files
            if self._mesh.here.tensor_rank:  # it only gives its slices to the first, in their order
                deque(chain.from_iterable(map(values_of, files.values())), maxlen=0)
                files = {}
                contents.texts = {}
            contents.files = {}
            contents.frozen = {}
            self._in_background = snapshot is not None
            copies = None
            with suppress(OSError):  # with no room for a snapshot, this rank writes now
                copies = snapshot and snapshot.take(files)
            if copies is None:
                self._write(files)
        self._thread = threading.Thread(
            target=self._run, args=[copies], name="hvtrain-save", daemon=True
        )
        self._thread.start()

    def finish(self) -> None:
        """If any rank could not write, all raise OSError, and what was there before is intact."""
        try:
            self._await(self._written)  # or rank 0 would wait for the listing of one that failed
            self._await(self._ended)  # rank 0 has committed the folder
        except (OSError, InputError):
            self._cancelled.set()
            self._thread.join()
            if self._mesh.rank == 0:
                shutil.rmtree(self._partial, ignore_errors=True)
            raise
        self._thread.join()  # one that frees a tensor as Python exits aborts the process

    def wait_alone(self) -> None:
        """For a rank that may be about to exit, upon which a launcher would kill the others."""
        with self._mesh.progress.busy():
            _wait(self._written.is_set)
            deadline = time.monotonic() + _PEERS_SECONDS
            _wait(lambda: self._is_over() or time.monotonic() > deadline)
        if not self._ended.is_set():
            self._cancelled.set()
        self._thread.join(_PEERS_SECONDS)

    def _is_over(self) -> bool:
        """The partial folder goes when rank 0 commits it."""
        return self._ended.is_set() and (self._error is not None or not self._partial.exists())

    def _await(self, event: threading.Event) -> None:
        """Until it is set on every rank. Any rank's error is raised on all."""
        with self._mesh.world.together():
            _wait(event.is_set, event.wait)
            if self._error is not None:
                raise self._error

    def _begin(self) -> str:
        """Returns a new topic, so that the listings of a try that failed cannot count."""
        if self._folder.exists() and not _is_replaceable(self._folder):
            raise InputError(
                f"{self._folder} exists and is not a checkpoint, or holds other files too, which "
                "saving would delete. Save to another path."
            )
        shutil.rmtree(self._partial, ignore_errors=True)
        (self._partial / "model").mkdir(parents=True)
        return f"listing-{secrets.token_hex(8)}"

    def _link_frozen(self, earlier: Path | None) -> bool:
        """By their bits, because a frozen weight may yet be changed, as a teacher's is."""
        name = self._contents.frozen_file
        frozen = self._contents.frozen
        self._fingerprint = fingerprint(frozen)
        if not self._partial.is_dir():
            raise InputError(
                f"{self._partial}, which rank 0 has just made, is not on this host. Checkpoints "
                "need a file system that all hosts share."
            )
        here = self._mesh.here
        if earlier is not None and frozen and here.replica == here.tensor_rank == 0:
            with suppress(OSError, KeyError, DamagedCheckpointError):
                entry = read_manifest(earlier)["files"][name]
                if entry == entry | self._marks(earlier / name):
                    os.link(earlier / name, self._partial / name)
                    self._listing[name] = entry
        return name in self._listing

    def _marks(self, path: Path) -> dict[str, Any]:
        found = path.stat()
        marks = {"bytes": found.st_size, "modified": found.st_mtime_ns}
        return marks | {"fingerprint": self._fingerprint}

    def _write(self, files: dict[str, Tensors]) -> None:
        values = chain.from_iterable(map(values_of, files.values()))
        try:
            for name, tensors in files.items():
                self._listing[name] = _write_file(
                    self._partial / name, file_pieces(tensors, values)
                )
                if name == self._contents.frozen_file:
                    self._listing[name] |= self._marks(self._partial / name)
            for name, value in self._contents.texts.items():
                self._listing[name] = _write_json(self._partial / name, value)
        except (OSError, InputError) as error:
            self._error = error
        deque(values, maxlen=0)  # other replicas may be waiting for help with theirs

    def _run(self, copies: dict[str, Tensors] | None) -> None:
        try:
            if copies is not None:
                self._write(copies)
                copies.clear()
            if self._error is None and self._mesh.rank != 0:
                self._line.send(self._topic, self._listing)
            self._written.set()
            if self._error is None and self._mesh.rank == 0:
                self._commit()
        except Exception as error:
            self._error = error if isinstance(error, OSError) else OSError(repr(error))
        if self._in_background and self._error is not None and not self._cancelled.is_set():
            log.warning("could not save %s; older ones stay: %s", self._folder, self._error)
        self._written.set()
        self._ended.set()

    def _commit(self) -> None:
        partial = self._partial
        folder = self._folder
        listings = {0: self._listing} | self._line.take(self._topic)
        while len(listings) < self._mesh.size:
            if self._cancelled.wait(_POLL_SECONDS):
                raise OSError(f"some ranks did not write their part of {folder}")
            listings |= self._line.take(self._topic)
        files = dict(sorted(pair for listing in listings.values() for pair in listing.items()))
        _write_json(partial / MANIFEST, make_manifest(self._contents.summary | {"files": files}))
        _sync(partial / "model")
        _sync(partial)
        with self._around_commit():
            if folder.exists():
                shutil.rmtree(replaced_copy(folder), ignore_errors=True)
                folder.rename(replaced_copy(folder))
            partial.rename(folder)
            _sync(folder.parent)
            shutil.rmtree(replaced_copy(folder), ignore_errors=True)


def replaced_copy(folder: Path) -> Path:
    """Where the checkpoint that is being replaced stands for a moment."""
    return folder.with_name(f"{folder.name}.replaced")


def _wait(is_done: Callable[[], bool], pause: Callable[[float], Any] = time.sleep) -> None:
    while not is_done():
        raise_if_ended()
        pause(_POLL_SECONDS)


def _is_replaceable(folder: Path) -> bool:
    names: set[str] = set()
    for path in folder.rglob("*"):
        names.add(name := path.relative_to(folder).as_posix())
        if not _OWN_NAME.fullmatch(name):
            return False
    return folder.is_dir() and (not names or names >= {MANIFEST, "model"})


def _write_json(path: Path, value: Any) -> dict[str, Any]:
    return _write_file(path, [json.dumps(value).encode()])


def _write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> dict[str, Any]:
    digest = hashlib.sha256()
    with path.open("xb") as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
        return {"sha256": digest.hexdigest(), "bytes": file.tell()}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""The output folder: who owns it, and its checkpoints."""

import errno
import logging
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from hvtrain.checkpoint.files import Contents, Write, replaced_copy
from hvtrain.checkpoint.tensors import Snapshot
from hvtrain.comm.mesh import Mesh
from hvtrain.control.guard import start_watchdog
from hvtrain.control.stop import listen_for_sigusr1
from hvtrain.errors import DamagedCheckpointError, InputError, shared
from hvtrain.manifest import MANIFEST
from hvtrain.runs import begin_run

log = logging.getLogger("hvtrain")

LOCK_FILE = ".lock"
_LOCK_PATIENCE_SECONDS = 5.0  # the ranks of a job that was just killed take a moment to go
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class RunFolder:
    def __init__(self, mesh: Mesh, path: Path, keep: int) -> None:
        self._mesh = mesh
        self.path = path
        self._keep = keep
        self._own_until = -1  # checkpoints up to this step are this run's past; rank 0 knows

    def open(self) -> None:
        """Every rank calls this."""
        self._mesh.world.from_first(self._claim)
        listen_for_sigusr1()  # now that there is a place to save in

    def require_shared(self) -> None:
        """Before training, so that the first save does not find out. Every rank calls this."""
        world = self._mesh.world
        if world.size == 1:
            return
        mark = self.path / world.from_first(self._leave_mark)
        is_seen = world.gather(mark.exists())
        if self._mesh.rank == 0:
            mark.unlink()
        if not all(is_seen):
            raise shared(
                InputError(
                    f"Rank {is_seen.index(False)} does not see rank 0's {self.path}. Checkpoints "
                    "need an output_dir on a file system that all hosts share."
                )
            )

    def _leave_mark(self) -> str:
        """Under a new name, of which no host's cache can know."""
        name = f".shared-{secrets.token_hex(8)}"
        (self.path / name).touch()
        return name

    def start_save(self, contents: Contents, step: int, snapshot: Snapshot | None) -> Write:
        earlier = self._mesh.world.from_first(lambda: [str(p) for p in list_checkpoints(self.path)])
        folder = self.path / "checkpoints" / f"step-{step:08d}"
        write = Write(self._mesh, folder, contents, partial(self._committing, step))
        write.start(Path(earlier[-1]) if earlier else None, snapshot)
        return write

    def go_on_from(self, folder: Path) -> None:
        own = (p for p in list_checkpoints(self.path) if p.resolve() == folder.resolve())
        self._own_until = next(map(_step_of, own), -1)

    def resume(self, load: Callable[[Path], None]) -> bool:
        world = self._mesh.world
        names = world.from_first(lambda: [p.name for p in list_checkpoints(self.path)])
        damaged: list[tuple[Path, Exception]] = []
        for folder in (self.path / "checkpoints" / name for name in reversed(names)):
            try:
                load(folder)
            except DamagedCheckpointError as error:
                damaged.append((folder, error))
                continue
            self.go_on_from(folder)
            world.from_first(partial(_announce, folder, damaged))
            return True
        if damaged:
            raise shared(
                InputError(
                    f"No checkpoint in {self.path} is intact: {damaged[0][1]}. Restore one from a "
                    "copy, or move the `checkpoints` folder away to start again."
                )
            )
        return False

    def _claim(self) -> None:
        self._lock = claim(self.path)
        begin_run(self.path, start_watchdog(self._mesh).identities)

    @contextmanager
    def _committing(self, step: int) -> Iterator[None]:
        """A restart takes the highest step, so those of another branch must make way."""
        others = [p for p in list_checkpoints(self.path) if _step_of(p) > self._own_until]
        stamp = time.time_ns()
        for folder in reversed(others):
            folder.rename(folder.with_name(f"{folder.name}.superseded-{stamp}"))
        if others:
            log.warning(
                "This run did not come from %s, so they are now named *.superseded-%d, and are "
                "kept until you delete them. To go on from a folder's newest, call "
                "trainer.resume() first.",
                *(", ".join(map(str, others)), stamp),
            )
        yield
        self._own_until = step
        self._prune(step)

    def _prune(self, step: int) -> None:
        earlier = [p for p in list_checkpoints(self.path) if _step_of(p) <= step]
        for folder in earlier[: -self._keep]:
            # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
            doomed = folder.with_name(f"{folder.name}.partial")
            shutil.rmtree(doomed, ignore_errors=True)
            folder.rename(doomed)
        for leftover in (self.path / "checkpoints").glob("step-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)


def claim(path: Path) -> object:
    """Keep other processes out of the folder for as long as the result is kept."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        file = path.resolve() / LOCK_FILE
        # A lock that is only a file's existence would outlive a killed job, and stop its restart.
        lock = FileLock(file, thread_local=False, is_singleton=True, fallback_to_soft=False)
        lock.acquire(_LOCK_PATIENCE_SECONDS)
        file.write_text(f"process {os.getpid()} on {socket.gethostname()}")
    except Timeout:
        owner = file.read_text(errors="replace")[:200]
        raise InputError(
            f"Another job ({owner}) is using {path}. Stop it, or choose another output_dir."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise InputError(f"Cannot use output_dir {path}: {error}.") from None
        log.warning("this file system has no locks (%s); start only one job here", error)
        return None
    return lock


def find_checkpoint(path: Path) -> Path:
    """`path` is a checkpoint, or an output folder, which stands for its newest."""
    for folder in (path, replaced_copy(path)):
        if (folder / MANIFEST).is_file():
            return folder
    if checkpoints := list_checkpoints(path):
        return checkpoints[-1]
    raise InputError(
        f"{path} holds no checkpoint. Name a folder that Trainer.save wrote, or an output_dir; "
        "for bare weights, use pipe.load_state_dict."
    )


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = (run / "checkpoints").glob("step-*")
    return sorted((p for p in found if re.fullmatch(r"step-\d+", p.name)), key=_step_of)


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _announce(folder: Path, damaged: list[tuple[Path, Exception]]) -> None:
    for path, error in damaged:
        aside = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
        path.rename(aside)
        log.warning("%s. Moved it to %s, and fell back to an earlier one.", error, aside.name)
    log.info("resumed from %s", folder)

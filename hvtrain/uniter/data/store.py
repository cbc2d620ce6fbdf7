"""One read-only LMDB, opened once per process."""

from collections.abc import Iterable
from pathlib import Path
from weakref import WeakValueDictionary

import lmdb

from hvtrain.errors import InputError

_COPY_AGAIN = "Copy or download it again."


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        data = folder / "data.mdb"
        try:
            # No lock file, because databases are mounted read-only. No read-ahead, because
            # access is random and they outgrow memory.
            self._environment = lmdb.open(
                str(folder), readonly=True, lock=False, readahead=False, create=False
            )
            pages = self._environment.info()["last_pgno"] + 1
            summary = self._environment.stat()
        except lmdb.Error as error:
            raise InputError(f"{data} is not a readable LMDB ({error}). {_COPY_AGAIN}") from None
        # Touching a mapped page past the end of the file would kill the process with SIGBUS.
        size = data.stat().st_size
        expected = pages * summary["psize"]
        if size < expected:
            raise InputError(f"{data} is truncated: {size:,} of {expected:,} bytes. {_COPY_AGAIN}")
        self.entries: int = summary["entries"]

    def __reduce__(self) -> tuple[object, ...]:
        return open_store, (self.folder,)  # a loader's worker opens it for itself

    def read(self, key: str) -> bytes:
        try:
            with self._environment.begin() as transaction:
                value: bytes | None = transaction.get(key.encode())
        except lmdb.Error as error:
            raise self.damaged(key, error) from None
        if value is None:
            raise InputError(f"{self.folder} has no entry {key!r}. Is it the right database?")
        return value

    def missing(self, keys: Iterable[str]) -> list[str]:
        try:
            with self._environment.begin() as transaction:
                cursor = transaction.cursor()  # finds a key without paging its value in
                return [key for key in keys if not cursor.set_key(key.encode())]
        except lmdb.Error as error:
            raise InputError(f"{self.folder} is damaged ({error}). {_COPY_AGAIN}") from None

    def damaged(self, key: str, error: Exception) -> InputError:
        return InputError(f"Entry {key!r} of {self.folder} is damaged ({error!r}). {_COPY_AGAIN}")


# Configs repeat paths, and py-lmdb refuses to open one twice.
_OPEN: WeakValueDictionary[Path, Store] = WeakValueDictionary()


def open_store(folder: Path) -> Store:
    require_folder(folder)
    if not (folder / "data.mdb").is_file():
        raise InputError(f"{folder} has no data.mdb, so it is not a database. Check the path.")
    store = _OPEN.get(folder.resolve())
    if store is None:
        store = _OPEN[folder.resolve()] = Store(folder)
    return store


def require_folder(folder: Path) -> None:
    try:
        next(folder.iterdir(), None)
    except OSError as error:
        raise InputError(
            f"Cannot open the database {folder}: {error.strerror}. Correct the path, or map "
            "a container path to a local folder with --mount, as in --mount /txt=DIR."
        ) from None

"""Write a command's output file, replacing only what that command wrote before."""

from pathlib import Path

from hvtrain.errors import InputError
from hvtrain.files import replacing

_MARK_WITHIN_BYTES = 512


def write_own_file(path: Path, text: str, mark: str, flag: str) -> None:
    """`mark` is near the start of every file of this kind. `flag` chooses another path."""
    try:
        is_free = not path.exists() or (path.is_file() and _is_marked(path, mark))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Use {flag}.") from None
    if not is_free:
        raise InputError(f"{path} exists, and hvtrain did not write it. Name another with {flag}.")
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def _is_marked(path: Path, mark: str) -> bool:
    with path.open("rb") as file:
        head = file.read(_MARK_WITHIN_BYTES)
    return not head or mark.encode() in head

"""Read JSON however it was saved, and write files that are either whole or absent."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path
from typing import Any

from hvtrain.errors import InputError

MAX_SETTINGS_BYTES = 2**20
MAX_INDEX_BYTES = 2**32
MAX_SETTINGS_DEPTH = 16
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte-order marks
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_json(path: Path, expected: type = dict, max_bytes: int = MAX_INDEX_BYTES) -> Any:
    text = read_text(path, max_bytes)
    try:
        value = json.loads(text, object_pairs_hook=refuse_repeated_keys)
    except json.JSONDecodeError as error:
        line = text.split("\n", error.lineno)[error.lineno - 1]
        near = line[max(error.colno - 30, 0) : error.colno + 30].strip()
        raise InputError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}, "
            f"near {near!r}. JSON has straight double quotes, no comments and no trailing commas."
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Is it the right file?") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(value, expected):
        shape = "object, {...}" if expected is dict else "list, [...]"
        raise InputError(f"{path} must hold one JSON {shape}.")
    return value


def read_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Those of a JSON Lines file, of a JSON list or of a JSON document, each after its place."""
    text = read_text(path, MAX_INDEX_BYTES)
    line_end = "\n" if "\n" in text else "\r"
    decoder = json.JSONDecoder(object_pairs_hook=refuse_repeated_keys)
    line = 1
    start = 0
    end = 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count(line_end, start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line += text.count(line_end, start, error.pos)
            near = text[max(error.pos - 30, 0) : error.pos + 30]
            raise InputError(
                f"{path}, line {line}, is not valid JSON: {error.msg}, near {near!r}. Was it cut "
                "short? JSON has straight double quotes, no comments and no trailing commas."
            ) from None
        except RecursionError:
            raise InputError(f"{path}, line {line}, is nested too deeply. Check it.") from None
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        if isinstance(value, list):
            yield from (as_object(f"{path}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield as_object(f"{path}, line {line}", value)


def as_object(place: str, value: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(value, dict):
        raise InputError(f"{place} is {value!r:.60}. It must be a JSON object, {{...}}.")
    return place, value


def read_settings(path: Path) -> dict[str, Any]:
    """A small JSON object that a person wrote."""
    settings = read_json(path, max_bytes=MAX_SETTINGS_BYTES)
    if is_nested_past(settings, MAX_SETTINGS_DEPTH):
        raise InputError(f"{path} is nested past the limit of {MAX_SETTINGS_DEPTH} levels.")
    return settings


def is_nested_past(root: Any, depth: int) -> bool:
    level = [root]
    for _ in range(depth):
        level = [child for value in level for child in _children(value)]
        if not level:
            return False
    return True


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return ()


def read_text(path: Path, max_bytes: int) -> str:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            data = b""
            if size <= max_bytes:  # a pipe reports no size, so the read is bounded too
                data = file.read(max(size, MAX_SETTINGS_BYTES) + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Is it the right file?") from None
    if max(size, len(data)) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes:,} bytes. Is it the right file?")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is neither UTF-8 nor UTF-16 text (byte {error.start}). Save it as UTF-8."
        ) from None


def refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once. Keep one.")
    return result


def squash(name: str) -> str:
    """What Soft_Labels, soft-labels and softLabels have in common."""
    return re.sub(r"[\W_]", "", name).lower()


def refuse_misnamed(
    place: object, key: str, given: Iterable[str], other_names: str = "", typos: bool = True
) -> None:
    """Unknown keys are skipped, so an optional one under another name would be lost unnoticed.

    `other_names` is a regular expression for squashed names.
    """
    for name in given:
        if name != key and _stands_for(name, key, other_names, typos):
            raise InputError(
                f"{place}: the key {name!r:.60} is not read. Did you mean {key!r}? "
                "Rename it, or remove it if it means nothing here."
            )


@lru_cache(1024)  # every line of a file asks the same
def _stands_for(name: str, key: str, other_names: str, typos: bool) -> bool:
    name = squash(name)
    key = squash(key)
    if name == key or (other_names and re.fullmatch(other_names, name)):
        return True
    # A short key is one letter away from too many words.
    return typos and len(key) > 3 and SequenceMatcher(None, name, key).ratio() >= 0.8


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once the block has finished writing it."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a writable folder with free space."
        ) from None


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        for row in rows:
            # The writer quotes a carriage return only if its own lines end with one.
            line = io.StringIO()
            csv.writer(line, lineterminator="\r\n").writerow(map(as_text, row))
            file.write(line.getvalue().removesuffix("\r\n") + "\n")


def as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a user's text as a formula."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell

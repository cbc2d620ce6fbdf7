"""The records of a data file, each with its place, so that a refusal can point at it.

`datasets` reads only Parquet. In JSON it rewrites text that looks like a date, in CSV it shifts a
row that has a cell too many, and it names no line when it fails.
"""

import csv
import glob
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvtrain.errors import InputError
from hvtrain.files import MAX_INDEX_BYTES, read_objects, read_text

MAX_ROW_CHARACTERS = 2_000_000
_SEPARATORS = ",;\t|"

Record = tuple[str, dict[str, Any]]


def read_records(path: Path) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(
            f"There is no file {path}. Correct the path; a relative one starts from {Path.cwd()}."
        )
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_objects(path)
    if suffix in (".csv", ".tsv"):
        return _read_csv(path)
    if suffix == ".parquet":
        return _read_parquet(path)
    raise InputError(
        f"{path} must end in .jsonl, .json, .csv, .tsv or .parquet. Save it as one of those."
    )


def _read_csv(path: Path) -> Iterator[Record]:
    lines = _read_cells(path)
    _, header = next(lines, ("", []))
    repeated = [name for name, count in Counter(header).items() if name.strip() and count > 1]
    if repeated:
        raise InputError(f"{path} has two columns named {repeated[0]!r:.60}. Rename one.")
    # A spreadsheet pads all lines to one length, so empty cells may follow the named ones.
    named = max((number for number, name in enumerate(header, 1) if name.strip()), default=0)
    width = 0
    for place, cells in lines:
        width = width or max(len(header), len(cells))
        if len(cells) > width or any(cell.strip() for cell in cells[named:]):
            raise InputError(
                f"{place} has more cells than the first line has names: {header[:named]!r:.100}. "
                "The first line must name every column, and a text that holds the separator must "
                'be in "double quotes".'
            )
        padded = cells + [""] * (named - len(cells))
        yield place, dict(zip(header[:named], padded, strict=False))


def _read_cells(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Those of each line that is not empty."""
    file = io.StringIO(read_text(path, MAX_INDEX_BYTES), newline=None)
    header = next((line for line in file if line.strip()), "")
    file.seek(0)
    separator = max(_SEPARATORS, key=header.count)  # names hold none, whatever the texts do
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    is_spaced = f"{separator} " in header
    reader = csv.reader(file, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    place = f"{path}, line 1"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield place, cells
            place = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(
            f"{place} is not valid CSV: {error}. A text that holds a quote must be in quotes, with "
            f'its own doubled: "say ""hi""". A row may have {MAX_ROW_CHARACTERS:,} characters.'
        ) from None


def _read_parquet(path: Path) -> Iterator[Record]:
    import datasets  # slow, and only this format needs it
    import pyarrow

    try:
        table = datasets.IterableDataset.from_parquet(glob.escape(str(path.absolute())))
        for number, fields in enumerate(table.decode(False), 1):
            yield f"{path}, row {number}", fields
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(
            f"Cannot read {path} as Parquet: {error!s:.200} Copy or write it again."
        ) from None

"""Which columns of a file are read, and what they hold in each row. No torch here."""

from pathlib import Path
from typing import Any

from hvtrain.errors import InputError
from hvtrain.files import is_nested_past, squash
from hvtrain.finetune.data.tables import MAX_ROW_CHARACTERS, Record, read_records
from hvtrain.finetune.options import FinetuneOptions

MAX_ROW_DEPTH = 64

# The first that a file has is taken. Preferences may hold their prompt at the start of each chat.
_COLUMNS_OF_FORM = {
    "preferences": ("chosen", "rejected"),
    "chats": ("messages",),
    "completions": ("prompt", "completion"),
    "texts": ("text",),
}
_OPTIONAL_COLUMNS = {
    "preferences": ("prompt", "system", "tools"),
    "chats": ("system", "tools"),
    "completions": ("system", "tools"),
    "texts": (),
}
_WANTED = {
    None: "text, or messages, or prompt and completion, or prompt, chosen and rejected",
    "sft": "text, or messages, or prompt and completion",
    "dpo": "prompt, chosen and rejected",
}


class Columns:
    """Those of one file, as its first row shows them."""

    def __init__(self, first: Record, options: FinetuneOptions) -> None:
        place, fields = first
        self._own_names = {squash(own): name for name, own in options.columns.items()}
        self._renamed = set[str](options.columns)
        found = {self._name_of(key) for key in fields}
        for name, own in options.columns.items():
            if name not in found:
                raise InputError(
                    f"{place} has no column {own!r}, only {list(fields)!r:.200}. Correct the "
                    "config's `columns`."
                )
        form = _form_of(found, options.task)
        if form is None:
            raise InputError(
                f"{place} has the columns {list(fields)!r:.200}, and needs "
                f"{_WANTED[options.task]}. Rename them, or name yours in the config, as in "
                '"columns": {"prompt": "question", "completion": "answer"}. The first line of a '
                "CSV file must name the columns."
            )
        self.form = form
        self._wanted = {*_COLUMNS_OF_FORM[form], *_OPTIONAL_COLUMNS[form]}
        self.ignored = [key for key in fields if self._name_of(key) not in self._wanted]

    @property
    def task(self) -> str:
        if self.form == "preferences":
            return "dpo"
        return "sft"

    def read(self, record: Record) -> dict[str, Any]:
        """The values under the usual names. An empty one is left out."""
        place, fields = record
        row: dict[str, Any] = {}
        for key, value in fields.items():
            name = self._name_of(key)
            if name not in self._wanted:
                continue
            if name in row:
                raise InputError(f"{place} has two columns that stand for {name}. Keep one.")
            row[name] = value
        if is_nested_past(row, MAX_ROW_DEPTH):
            raise InputError(f"{place} is nested past the limit of {MAX_ROW_DEPTH} levels.")
        if sum(len(str(value)) for value in row.values()) > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{place} is over the limit of {MAX_ROW_CHARACTERS:,} characters. Divide it."
            )
        for name in _COLUMNS_OF_FORM[self.form]:
            if name not in row:
                raise InputError(
                    f"{place} has no {name!r}, only {list(fields)!r:.200}. Every row needs the "
                    "columns of the first."
                )
            # A corpus has empty lines. They are counted among the rows with nothing to learn.
            if _is_empty(row[name]) and self.form != "texts":
                raise InputError(f"{place}: {name} is empty. Fill it in, or remove the row.")
        return {name: value for name, value in row.items() if not _is_empty(value)}

    def _name_of(self, key: str) -> str | None:
        name = squash(key)
        if name in self._own_names:
            return self._own_names[name]
        if name in self._renamed:  # another column has taken its place
            return None
        return name


def with_task(options: FinetuneOptions) -> FinetuneOptions:
    """Where the config names no task, that of train_file's first row."""
    if options.task is not None or options.train_file is None:
        return options
    path = Path(options.train_file)
    first = next(read_records(path), None)
    if first is None:
        raise InputError(f"{path} has no rows. Is it the right file?")
    return options.model_copy(update={"task": Columns(first, options).task})


def _form_of(found: set[str | None], task: str | None) -> str | None:
    forms = [form for form in _COLUMNS_OF_FORM if form != "preferences"]
    # Half of a pair is a misspelling, and no reason to train on some other column.
    if task == "dpo" or (task is None and found & {"chosen", "rejected"}):
        forms = ["preferences"]
    return next((form for form in forms if found.issuperset(_COLUMNS_OF_FORM[form])), None)


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == []

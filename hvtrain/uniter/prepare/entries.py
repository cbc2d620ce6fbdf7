"""The objects of an annotation file. Each knows its place, so a refusal can point at it."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hvtrain.errors import InputError
from hvtrain.files import as_object, read_objects, refuse_misnamed

MAX_TEXT_CHARACTERS = 10_000
_SURROGATE = re.compile("[\ud800-\udfff]")
_WHOLE_NUMBER = re.compile(r"[0-9]{1,18}")
_WITH_ZERO_FRACTION = re.compile(r"([0-9]+)[.,]0{1,2}|([0-9]+)\.0{4,}")  # 1.000 may be 1000
_FORMATTED_NUMBER = re.compile(r"\d([.,]\d+e[+-]?|e\+)\d+|\d{1,3}([.,'\s]\d{3})+", re.IGNORECASE)
T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    place: str
    fields: dict[str, Any]

    def has(self, key: str, other_names: str = "") -> bool:
        """A key may be left out, but may not be there under another name."""
        if self.fields.get(key) is not None:
            return True
        given = (name for name, value in self.fields.items() if value is not None)
        # Without other names the key is required, and `question_id` is no typo of `question`.
        refuse_misnamed(self.place, key, given, other_names, typos=bool(other_names))
        return False

    def text(self, key: str) -> str:
        value = self._value(key)
        if not isinstance(value, str) or not value.strip() or _SURROGATE.search(value):
            raise self.refusal(key, "some text")
        if len(value) > MAX_TEXT_CHARACTERS:
            raise self.refusal(key, f"within the limit of {MAX_TEXT_CHARACTERS:,} characters")
        return value.strip()

    def sentence(self, key: str) -> str:
        return tidy(self.text(key))

    def name(self, key: str) -> str:
        """An id or an answer, which people save as text or as a number."""
        value = self._value(key)
        # Tables turn whole numbers into floats, which are exact only up to 2**53.
        is_exact = type(value) is float and value.is_integer() and abs(value) < 2**53
        if type(value) is int or is_exact:
            return str(int(value))
        if not isinstance(value, str):
            raise self.refusal(key, "text or a whole number")
        return self.text(key)

    def id(self, key: str) -> str:
        """The same, whether or not it went through a table's column of numbers."""
        name = self.name(key)
        if whole := _WITH_ZERO_FRACTION.fullmatch(name):
            return whole[1] or whole[2]
        if _FORMATTED_NUMBER.fullmatch(name):
            raise self.refusal(key, "written in full, without separators or an exponent")
        return name

    def number(self, key: str) -> int:
        if not _WHOLE_NUMBER.fullmatch(name := self.id(key)):
            raise self.refusal(key, "a whole number, 0 or more")
        return int(name)

    def choice(self, key: str, meanings: Mapping[str, T]) -> T:
        word = str(self._value(key)).strip().lower()
        if word not in meanings:
            raise self.refusal(key, f"one of {', '.join(meanings)}")
        return meanings[word]

    def children(self, key: str) -> Iterator["Entry"]:
        values = self._value(key)
        if not isinstance(values, list):
            raise self.refusal(key, "a list")
        found = (as_object(f"{self.place}, {key}[{n}]", value) for n, value in enumerate(values))
        return (Entry(place, fields) for place, fields in found)

    def refusal(self, key: str, wanted: str) -> InputError:
        return InputError(f"{self.place}: {key} is {self.fields[key]!r:.60}. It must be {wanted}.")

    def _value(self, key: str) -> Any:
        if not self.has(key) and key not in self.fields:
            raise InputError(
                f"{self.place} has no {key!r}, only {list(self.fields)!r:.200}. "
                "Is it the right file? docs/prepare.md gives each format."
            )
        return self.fields[key]


def tidy(words: str) -> str:
    """One spelling for what looks alike: macOS, for one, saves an accent apart from its letter."""
    return " ".join(unicodedata.normalize("NFC", words).split())


def read_entries(path: Path) -> Iterator[Entry]:
    return (Entry(place, fields) for place, fields in read_objects(path))


def read_document(path: Path) -> Entry:
    entries = read_entries(path)
    document = next(entries, None)
    if document is None or next(entries, None) is not None:
        raise InputError(f"{path} must hold one JSON object. docs/prepare.md gives the format.")
    return Entry(str(path), document.fields)

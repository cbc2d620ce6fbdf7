"""Turn `--key value ...` words into config keys. Which keys exist depends on the task."""

from collections.abc import Sequence
from typing import Any

from hvtrain.config.schema import Mounts
from hvtrain.errors import InputError

_TAKES_A_LIST = {
    "betas",
    "train_txt_dbs",
    "train_img_dbs",
    "pipeline_split",
    "lora_targets",
    "columns",
}


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """A bare flag is true. Values stay text, for the settings classes to convert."""
    given: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words:
        if word.startswith("--"):
            key, has_value, value = word[2:].partition("=")
            values = [value] if has_value else []
            given[key.replace("-", "_")] = values  # the words that follow are added to it
        elif values is None:
            raise InputError(f"{word!r} follows no flag. Write it as --KEY {word}.")
        else:
            values.append(word)
    return {key: _value_of(key, values) for key, values in given.items()}


def _value_of(key: str, words: list[str]) -> Any:
    if key in _TAKES_A_LIST:
        return words
    if len(words) > 1:
        raise InputError(f"--{key} takes one value, not {words}. Quote a value that has spaces.")
    if not words:
        return True
    if words[0] == "null":
        return None
    return words[0]


def parse_mounts(mounts: Sequence[str]) -> Mounts:
    table = {}
    for mount in mounts:
        prefix, _, folder = mount.partition("=")
        if not prefix or not folder:
            raise InputError(f"--mount {mount!r} must be PREFIX=FOLDER, such as /txt=data/txt_db.")
        table[prefix] = folder
    return table

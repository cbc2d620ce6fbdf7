"""A text database: tokenised records, with JSON indexes beside them."""

from functools import cached_property
from pathlib import Path
from typing import Any

import lz4.frame
import msgpack

from hvtrain.config.schema import Natural, Settings
from hvtrain.errors import InputError
from hvtrain.files import read_json, read_settings
from hvtrain.uniter.data.store import open_store

MAX_RECORD_BYTES = 2**20
FORMAT_VERSION = 1


class Vocabulary(Settings):
    """The part of meta.json that training needs."""

    CLS: Natural
    SEP: Natural
    MASK: Natural
    v_range: tuple[Natural, Natural]


class TextDb:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.store = open_store(folder)
        path = folder / "meta.json"
        meta = read_settings(path)
        if meta.get("hvtrain_format", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer hvtrain. Upgrade to read it.")
        needed = {key: meta[key] for key in Vocabulary.known_keys() if key in meta}
        self.vocabulary = Vocabulary.parse(needed, path)
        self.tokenizer = meta.get("bert") or meta.get("toker") or meta.get("tokenizer")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "images_of"}

    def lengths(self, index: str = "id2len") -> dict[str, int]:
        """Token counts by id, in the order of the examples."""
        path = self.folder / f"{index}.json"
        lengths: dict[str, int] = read_json(path)
        for text_id, length in lengths.items():
            if type(length) is not int or not 0 <= length <= MAX_RECORD_BYTES:
                raise InputError(f"{path}: {length!r:.40}, for {text_id!r}, is not a token count.")
        if len(lengths) > self.store.entries:
            raise InputError(
                f"{path} lists {len(lengths):,} texts, but the database holds only "
                f"{self.store.entries:,}. Build or copy it again."
            )
        return lengths

    @cached_property
    def images_of(self) -> dict[str, Any]:
        """By id: one image key, or two for NLVR2 and VCR."""
        return dict(read_json(self.folder / "txt2img.json"))

    def record(self, text_id: str) -> dict[str, Any]:
        compressed = self.store.read(text_id)
        try:
            packed, _, finished = lz4.frame.decompress_chunk(
                lz4.frame.create_decompression_context(),
                compressed,
                max_length=min(MAX_RECORD_BYTES, 256 * len(compressed)),  # LZ4's best ratio
            )
            if not finished:
                raise ValueError(f"cut short, or over the limit of {MAX_RECORD_BYTES:,} bytes")
            return dict(msgpack.unpackb(packed, strict_map_key=False))
        except (RuntimeError, ValueError, TypeError) as error:
            raise self.store.damaged(text_id, error) from None

    def enclose(self, tokens: list[int]) -> list[int]:
        return [self.vocabulary.CLS, *tokens, self.vocabulary.SEP]

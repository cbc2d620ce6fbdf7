"""One replica's share of a text database, matched to its images."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvtrain.errors import InputError
from hvtrain.uniter.data.image_db import ImageDb, RegionRule, Regions
from hvtrain.uniter.data.text_db import TextDb


class Shard(NamedTuple):
    replica: int = 0
    replicas: int = 1


class Corpus:
    """`image_dbs` has a slot for each image key of a text; an empty slot is skipped."""

    def __init__(
        self,
        texts: TextDb,
        image_dbs: Sequence[ImageDb | None],
        lengths: Mapping[str, int],
        images_of: Mapping[str, Any],
        shard: Shard,
        max_length: int = -1,
        even_shards: bool = False,
    ) -> None:
        self.texts = texts
        self.image_dbs = image_dbs
        self._images_of = images_of
        kept = [i for i, length in lengths.items() if max_length == -1 or length <= max_length]
        self.size = len(kept)
        self.dropped = len(lengths) - len(kept)
        if even_shards and kept:
            kept += [kept[i % len(kept)] for i in range(-len(kept) % shard.replicas)]
        self.ids = kept[shard.replica :: shard.replicas]
        self.text_lengths = np.array([lengths[text_id] for text_id in self.ids], np.int64)
        self._require_images()

    def __getstate__(self) -> dict[str, Any]:
        """Every worker of the loader holds a copy, so it gets only this share of the index."""
        return vars(self) | {"_images_of": {i: self._images_of[i] for i in self.ids}}

    def image_keys(self, text_id: str) -> Sequence[str]:
        keys = self._images_of.get(text_id)
        if isinstance(keys, str):
            keys = [keys]
        if not isinstance(keys, list) or len(keys) != len(self.image_dbs):
            raise InputError(
                f"{self.texts.folder / 'txt2img.json'} gives {keys!r:.80} for {text_id!r}, but "
                f"this task needs {len(self.image_dbs)} image(s) a text. Check the path and --task."
            )
        return keys

    def regions(self, text_id: str, with_labels: bool = False) -> list[Regions]:
        slots = zip(self.image_dbs, self.image_keys(text_id), strict=True)
        return [db.regions(key, with_labels) for db, key in slots if db]

    @cached_property
    def region_counts(self) -> np.ndarray:
        counts = np.zeros(len(self.ids), np.int64)
        for slot, db in enumerate(self.image_dbs):
            if db:
                counts += np.array([db.count(self.image_keys(i)[slot]) for i in self.ids], np.int64)
        return counts

    def _require_images(self) -> None:
        for slot, db in enumerate(self.image_dbs):
            keys = list(dict.fromkeys(str(self.image_keys(i)[slot]) for i in self.ids))
            if db and (missing := db.missing(keys)):
                raise InputError(
                    f"{db.folder} lacks {len(missing):,} of the {len(keys):,} images that "
                    f"{self.texts.folder} refers to, such as {missing[0]!r}. "
                    "Pair the texts with the database of their own images."
                )


class Databases:
    """Opens each database once for a run, and remembers what it opened."""

    def __init__(self, rule: RegionRule, shard: Shard) -> None:
        self.rule = rule
        self.shard = shard
        self.corpora: dict[Any, Corpus] = {}
        self._texts: dict[Path, TextDb] = {}
        self._images: dict[tuple[Path, RegionRule], ImageDb] = {}

    def texts(self, location: str) -> TextDb:
        folder = Path(location)
        if folder not in self._texts:
            opened = TextDb(folder)
            for other in self._texts.values():
                if opened.tokenizer and other.tokenizer and opened.tokenizer != other.tokenizer:
                    raise InputError(
                        f"{folder} was tokenised with {opened.tokenizer!r}, but {other.folder} "
                        f"with {other.tokenizer!r}. Build them with one tokenizer."
                    )
            self._texts[folder] = opened
        return self._texts[folder]

    def images(self, location: str, ground_truth: bool = False) -> ImageDb:
        folder = Path(location)
        rule = self.rule.for_ground_truth() if ground_truth else self.rule
        key = (folder, rule)
        if key not in self._images:
            self._images[key] = ImageDb(folder, rule)
        return self._images[key]

    def corpus(
        self,
        txt_db: str,
        image_dbs: Sequence[ImageDb | None],
        max_length: int = -1,
        index: str = "id2len",
    ) -> Corpus:
        texts = self.texts(txt_db)
        key = (texts, *image_dbs, max_length, index)
        if key not in self.corpora:
            lengths = texts.lengths(index)
            self.corpora[key] = Corpus(
                texts, image_dbs, lengths, texts.images_of, self.shard, max_length
            )
        return self.corpora[key]

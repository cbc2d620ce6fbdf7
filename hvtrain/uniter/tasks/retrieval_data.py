"""The pairs of text and image that retrieval trains on and ranks."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from hvtrain.errors import InputError
from hvtrain.files import read_json
from hvtrain.uniter.data.batch import Example, Row
from hvtrain.uniter.data.corpus import Corpus
from hvtrain.uniter.data.examples import Examples
from hvtrain.uniter.data.image_db import ImageDb

Pair = tuple[str, str]  # a text's id and an image's key


class Pairs(Examples):
    def __init__(self, corpus: Corpus, image_db: ImageDb) -> None:
        super().__init__(corpus)
        self.image_db = image_db
        self.name = f"{corpus.texts.folder} on {image_db.folder}"

    def image_of(self, text_id: str) -> str:
        return self.corpus.image_keys(text_id)[0]

    def rows(self, pairs: Iterable[Pair]) -> list[Row]:
        pairs = list(pairs)
        texts = {text for text, _ in pairs}
        images = {image for _, image in pairs}
        text_db = self.corpus.texts
        tokens = {text: text_db.enclose(text_db.record(text)["input_ids"]) for text in texts}
        regions = {image: self.image_db.regions(image) for image in images}
        return [Row(tokens[text], regions[image]) for text, image in pairs]


class Contrasts(Pairs):
    """A true pair, then `negatives` wrong images, then as many wrong texts, all from this shard."""

    def __init__(self, corpus: Corpus, image_db: ImageDb, negatives: int) -> None:
        super().__init__(corpus, image_db)
        self._negatives = negatives
        numbers: dict[str, int] = {}
        own = [numbers.setdefault(self.image_of(text), len(numbers)) for text in corpus.ids]
        self._image_numbers = np.array(own, np.int64)
        self._images = list(numbers)
        self._texts_per_image = np.bincount(self._image_numbers)
        if len(numbers) <= negatives:
            raise InputError(
                f"negative_size={negatives} needs more images than that in each replica's share "
                f"of {corpus.texts.folder}, but one has {len(numbers)}. Lower negative_size."
            )

    def wrong_images(self, key: int, rng: np.random.Generator) -> list[Pair]:
        drawn = rng.choice(len(self._images) - 1, self._negatives, replace=False)
        drawn += drawn >= self._image_numbers[key]
        return [(self.corpus.ids[key], self._images[number]) for number in drawn]

    def wrong_texts(self, key: int, rng: np.random.Generator) -> list[Pair]:
        own = self._image_numbers[key]
        enough = self._negatives + self._texts_per_image[own]
        drawn = rng.choice(len(self.corpus.ids), enough, replace=False)
        wrong = drawn[self._image_numbers[drawn] != own][: self._negatives]
        return [(self.corpus.ids[number], self._images[own]) for number in wrong]

    def true_pair(self, key: int) -> Pair:
        return self.corpus.ids[key], self._images[self._image_numbers[key]]

    def load(self, key: int, rng: np.random.Generator) -> Example:
        pairs = [self.true_pair(key), *self.wrong_images(key, rng), *self.wrong_texts(key, rng)]
        return Example(self.corpus.ids[key], self.rows(pairs))


class Gallery(Pairs):
    """Each text against `width` images: its own and those that follow, or all of them in turns."""

    def __init__(self, corpus: Corpus, image_db: ImageDb, width: int, is_full: bool) -> None:
        super().__init__(corpus, image_db)
        self.is_full = is_full
        index = corpus.texts.folder / "img2txts.json"
        self.images = list(read_json(index))
        self.number_of = {image: number for number, image in enumerate(self.images)}
        for text_id in corpus.ids:
            if self.image_of(text_id) not in self.number_of:
                raise InputError(f"{index} lacks the image of text {text_id!r}. Build it again.")
        if missing := image_db.missing(self.images):
            raise InputError(f"{image_db.folder} lacks {missing[0]!r}, which {index} lists.")
        self._width = max(min(width, len(self.images)), 1)
        self._turns = 1
        if is_full:
            self._turns = math.ceil(len(self.images) / self._width)

    def epoch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.repeat(self.corpus.text_lengths, self._turns)
        return np.arange(len(lengths)), lengths

    def load(self, key: int, rng: np.random.Generator) -> Example:
        number, turn = divmod(key, self._turns)
        text_id = self.corpus.ids[number]
        if self.is_full:
            images = self.images[turn * self._width : (turn + 1) * self._width]
        else:
            own = self.number_of[self.image_of(text_id)]
            images = [self.images[(own + n) % len(self.images)] for n in range(self._width)]
        return Example(f"{turn}:{text_id}", self.rows((text_id, image) for image in images))

    def score_matrix(self, predictions: Mapping[str, np.ndarray]) -> tuple[np.ndarray, list[str]]:
        """Every replica's scores as texts by candidates, and the ids of those texts."""
        texts = [key.removeprefix("0:") for key in predictions if key.startswith("0:")]
        columns = len(self.images) if self.is_full else self._width
        scores = np.empty((len(texts), columns), np.float32)
        for row, text_id in zip(scores, texts, strict=True):
            np.concatenate([predictions[f"{n}:{text_id}"] for n in range(self._turns)], out=row)
        return scores, texts

"""Captioned images, corrupted in the ways that pre-training learns to undo."""

from collections.abc import Callable

import numpy as np

from hvtrain.errors import InputError
from hvtrain.uniter.data.batch import Example, Row
from hvtrain.uniter.data.corpus import Corpus
from hvtrain.uniter.data.examples import Examples
from hvtrain.uniter.data.image_db import ImageDb, join_regions
from hvtrain.uniter.data.text_db import Vocabulary
from hvtrain.uniter.tasks.classification import NO_LABEL

_PICKED_WORDS = 0.15
_MASKED_SHARE = 0.8
_REPLACED_SHARE = 0.1

# A text's segments, each with its token type. Each is followed by a separator of that type.
Segmenter = Callable[[Corpus, str], list[tuple[list[int], int]]]


def one_segment(corpus: Corpus, text_id: str) -> list[tuple[list[int], int]]:
    return [(corpus.texts.record(text_id)["input_ids"], 0)]


def mask_words(
    words: list[int], vocabulary: Vocabulary, rng: np.random.Generator
) -> tuple[list[int], list[int]]:
    """The corrupted words, and the original of each picked one."""
    original = np.array(words, np.int64)
    fate = rng.random(len(words)) / _PICKED_WORDS
    if not (fate < 1).any():
        fate[:1] = 0
    random_words = rng.integers(*vocabulary.v_range, len(words))
    corrupted = np.where(fate < _MASKED_SHARE + _REPLACED_SHARE, random_words, original)
    corrupted[fate < _MASKED_SHARE] = vocabulary.MASK
    return corrupted.tolist(), np.where(fate < 1, original, NO_LABEL).tolist()


class Captions(Examples):
    def __init__(self, corpus: Corpus, segmenter: Segmenter) -> None:
        super().__init__(corpus)
        self._segmenter = segmenter

    def segments(self, key: int) -> list[tuple[list[int], int]]:
        return self._segmenter(self.corpus, self.corpus.ids[key])

    def row(
        self, key: int, segments: list[tuple[list[int], int]], with_labels: bool = False
    ) -> Row:
        vocabulary = self.corpus.texts.vocabulary
        tokens = [vocabulary.CLS]
        types = [0]
        for words, kind in segments:
            tokens += [*words, vocabulary.SEP]
            types += [kind] * (len(words) + 1)
        images = self.corpus.regions(self.corpus.ids[key], with_labels)
        if len(images) == 1:
            return Row(tokens, images[0], types)
        return Row(tokens, join_regions(images), types)


class MaskedWords(Captions):
    """The label has an entry for each token: the original word, or NO_LABEL."""

    def load(self, key: int, rng: np.random.Generator) -> Example:
        segments = []
        labels = [NO_LABEL]
        for words, kind in self.segments(key):
            corrupted, originals = mask_words(words, self.corpus.texts.vocabulary, rng)
            segments.append((corrupted, kind))
            labels += [*originals, NO_LABEL]
        return Example(self.corpus.ids[key], [self.row(key, segments)], labels)


class MaskedRegions(Captions):
    """The label is true for each region to hide."""

    def __init__(
        self, corpus: Corpus, segmenter: Segmenter, probability: float, with_labels: bool
    ) -> None:
        super().__init__(corpus, segmenter)
        self._probability = probability
        self._with_labels = with_labels

    def load(self, key: int, rng: np.random.Generator) -> Example:
        row = self.row(key, self.segments(key), self._with_labels)
        hidden = rng.random(len(row.regions.boxes)) < self._probability
        if not hidden.any():
            hidden[rng.integers(len(hidden))] = True
        return Example(self.corpus.ids[key], [row], hidden)


class SwappedImages(Examples):
    """The label is 1 for a caption with its own image. A key names a caption and an image."""

    def __init__(self, corpus: Corpus, image_db: ImageDb, probability: float) -> None:
        super().__init__(corpus)
        self._image_db = image_db
        self._probability = probability
        own = np.array([corpus.image_keys(text_id)[0] for text_id in corpus.ids])
        images, self._own = np.unique(own, return_inverse=True)
        self.images: list[str] = images.tolist()
        self._region_counts = np.array([image_db.count(image) for image in self.images], np.int64)
        if len(self.images) == 1:
            raise InputError(
                f"The itm task needs two images or more in each replica's share of "
                f"{corpus.texts.folder}. Add data, or use fewer replicas."
            )

    def epoch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        # Drawn before the batches are cut, because the other image changes the example's length.
        captions = len(self._own)
        images = max(len(self.images), 2)
        is_swapped = rng.random(captions) < self._probability
        shown = (self._own + is_swapped * rng.integers(1, images, captions)) % images
        lengths = self.corpus.text_lengths + self._region_counts[shown]
        return np.arange(captions) * images + shown, lengths

    def load(self, key: int, rng: np.random.Generator) -> Example:
        caption, shown = divmod(key, len(self.images))
        texts = self.corpus.texts
        text_id = self.corpus.ids[caption]
        tokens = texts.enclose(texts.record(text_id)["input_ids"])
        row = Row(tokens, self._image_db.regions(self.images[shown]))
        return Example(text_id, [row], int(shown == self._own[caption]))

"""A task's view of a corpus, as numbered examples."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from hvtrain.errors import InputError
from hvtrain.uniter.data.batch import Example
from hvtrain.uniter.data.corpus import Corpus


class Examples(ABC):
    """All randomness comes from the generator passed in, so any batch can be made again."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus

    def epoch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The keys that `load` takes, and the length that the sampler charges for each."""
        lengths = self.corpus.text_lengths + self.corpus.region_counts
        return np.arange(len(lengths)), lengths

    @abstractmethod
    def load(self, key: int, rng: np.random.Generator) -> Example: ...


class Concatenation:
    """Several databases as one. A key's remainder by their number says which it is from."""

    def __init__(self, parts: Sequence[Examples]) -> None:
        self.parts = parts

    def epoch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        epochs = [part.epoch(rng) for part in self.parts]
        keys = [own * len(self.parts) + number for number, (own, _) in enumerate(epochs)]
        return np.concatenate(keys), np.concatenate([lengths for _, lengths in epochs])

    def load(self, key: int, rng: np.random.Generator) -> Example:
        own_key, number = divmod(key, len(self.parts))
        part = self.parts[number]
        return part.load(own_key, rng)._replace(database=str(part.corpus.texts.folder))

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(str(part.corpus.texts.folder) for part in self.parts))


def unlabelled(corpus: Corpus, text_id: str) -> InputError:
    return InputError(
        f"Example {text_id!r} in {corpus.texts.folder} has no label, so it cannot be trained on. "
        "Use this database with `hvtrain infer`."
    )

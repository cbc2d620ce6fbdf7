"""Retrieval that trains on the wrong pairs that the model currently scores highest."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from hvtrain.uniter.config.options import HardNegativeOptions
from hvtrain.uniter.data.batch import Example, Microbatch
from hvtrain.uniter.data.examples import Concatenation
from hvtrain.uniter.data.source import Source
from hvtrain.uniter.tasks.base import Scorer
from hvtrain.uniter.tasks.retrieval import Ranking, Retrieval
from hvtrain.uniter.tasks.retrieval_data import Contrasts


class Anchors(Contrasts):
    """Even keys hold a text against wrong images; odd keys hold its image against wrong texts."""

    def epoch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.repeat(self.corpus.text_lengths, 2)
        return np.arange(len(lengths)), lengths

    def load(self, key: int, rng: np.random.Generator) -> Example:
        number, is_image_anchor = divmod(key, 2)
        draw = self.wrong_texts if is_image_anchor else self.wrong_images
        pairs = [self.true_pair(number), *draw(number, rng)]
        return Example(self.corpus.ids[number], self.rows(pairs), (self.name, pairs))


def _one_anchor_of_each_kind(lengths: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    texts = len(lengths) // 2
    return list(np.column_stack([2 * rng.permutation(texts), 2 * rng.permutation(texts) + 1]))


class Candidates(Ranking):
    def collate(self, examples: Sequence[Example]) -> Microbatch:
        microbatch = super().collate(examples)
        microbatch.target["candidates"] = examples[0].label  # when scored, an anchor is alone
        return microbatch


class HardNegatives(Retrieval[HardNegativeOptions]):
    batch_unit = "anchors of each kind"
    saves_final_copy = True
    selects = True

    def training_sources(self) -> list[Source]:
        examples = Concatenation(self._parts)
        return [Source("", examples, Candidates(self.options.margin), _one_anchor_of_each_kind)]

    @cached_property
    def _parts(self) -> list[Contrasts]:
        return self.training_parts(Anchors)

    @property
    def accumulation(self) -> tuple[int, float]:
        # A batch's loss is the mean of its two anchors', and the original adds them.
        return self.options.train_batch_size, 2 / self.options.train_batch_size

    def select(self, microbatches: list[Microbatch], score: Scorer) -> list[list[Example]]:
        scores = score(microbatches).view(len(microbatches), -1)
        hardest = scores[:, 1:].topk(self.options.hard_neg_size).indices + 1
        parts = {part.name: part for part in self._parts}
        chosen = []
        for microbatch, numbers in zip(microbatches, hardest.tolist(), strict=True):
            part_name, pairs = microbatch.target["candidates"]
            part = parts[part_name]
            [text_id] = microbatch.target["ids"]
            rows = part.rows(pairs[number] for number in [0, *numbers])
            chosen.append(Example(text_id, rows, database=str(part.corpus.texts.folder)))
        return [chosen[start : start + 2] for start in range(0, len(chosen), 2)]

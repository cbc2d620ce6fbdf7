"""A second stage of pre-training, on VCR's questions with their true answers and rationales."""

from torch import Tensor

from hvtrain.uniter.data.corpus import Corpus
from hvtrain.uniter.data.examples import unlabelled
from hvtrain.uniter.tasks import vcr
from hvtrain.uniter.tasks.pretrain import Pretraining
from hvtrain.uniter.tasks.pretrain_data import Segmenter

_WORD_HEAD = "cls.predictions."


def _true_story(corpus: Corpus, text_id: str) -> list[tuple[list[int], int]]:
    record = corpus.texts.record(text_id)
    if (truth := vcr.true_choices(record)) is None:
        raise unlabelled(corpus, text_id)
    return [
        (record["input_ids"], vcr.QUESTION),
        (record["input_ids_as"][truth[0]], vcr.ANSWER),
        (record["input_ids_rs"][truth[1]], vcr.RATIONALE),
    ]


class VcrPretraining(Pretraining):
    extra_words = vcr.OBJECT_WORDS
    token_types = vcr.TOKEN_TYPES

    def corpus(self, txt_db: str, img_db: str, max_length: int) -> Corpus:
        return vcr.open_scenes(self.databases, txt_db, img_db, "id2len_qar", max_length)

    @property
    def segmenter(self) -> Segmenter:
        return _true_story

    def read_checkpoint(self, location: str, for_training: bool) -> dict[str, Tensor]:
        weights = super().read_checkpoint(location, for_training)
        if len(weights.get(f"{_WORD_HEAD}bias", ())) == self.sizes.vocab_size:
            return weights
        # The word head starts afresh for the larger vocabulary, but the tied table carries over.
        if (tied := weights.get(f"{_WORD_HEAD}decoder.weight")) is not None:
            weights["uniter.embeddings.word_embeddings.weight"] = tied
        return {name: value for name, value in weights.items() if not name.startswith(_WORD_HEAD)}

"""NLVR2: is a statement true of a pair of images?"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hvtrain.files import write_csv
from hvtrain.uniter.config.inference import Inference
from hvtrain.uniter.config.options import Nlvr2Options
from hvtrain.uniter.data.batch import Example, Microbatch, Packing, Row
from hvtrain.uniter.data.corpus import Corpus
from hvtrain.uniter.data.examples import Examples, unlabelled
from hvtrain.uniter.data.image_db import join_regions
from hvtrain.uniter.data.source import Objective, Source, Target
from hvtrain.uniter.model.attention import pad
from hvtrain.uniter.model.encoder import Encoding
from hvtrain.uniter.model.network import Backbone, Head, PooledHead
from hvtrain.uniter.tasks.base import Outcome, Task
from hvtrain.uniter.tasks.classification import class_labels, measure_classes


class Statements(Examples):
    def __init__(self, corpus: Corpus, options: Nlvr2Options, for_training: bool) -> None:
        super().__init__(corpus)
        self._is_one_row = options.model == "triplet"
        self._image_types = (1, 2) if options.use_img_type else (1, 1)
        self._for_training = for_training

    def epoch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        keys, lengths = super().epoch(rng)
        if self._is_one_row:
            return keys, lengths
        return keys, lengths + self.corpus.text_lengths  # each image's row has the text

    def load(self, key: int, rng: np.random.Generator) -> Example:
        corpus = self.corpus
        text_id = self.corpus.ids[key]
        record = corpus.texts.record(text_id)
        label = record.get("target")
        if label is None and self._for_training:
            raise unlabelled(corpus, text_id)
        if label not in (None, 0, 1):
            raise ValueError(f"the target of {text_id} is {label}")
        tokens = corpus.texts.enclose(record["input_ids"])
        images = corpus.regions(text_id)
        types = [np.full(len(i.boxes), t) for i, t in zip(images, self._image_types, strict=True)]
        if self._is_one_row:
            rows = [Row(tokens, join_regions(images), region_types=np.concatenate(types))]
        else:
            rows = [Row(tokens, i, region_types=t) for i, t in zip(images, types, strict=True)]
        return Example(text_id, rows, label)


class Verdicts(Objective):
    def __init__(self, reads_all_positions: bool) -> None:
        self._reads_all_positions = reads_all_positions

    def collate(self, examples: Sequence[Example]) -> Microbatch:
        packing = Packing(examples)
        inputs = packing.inputs(None if self._reads_all_positions else packing.first_tokens)
        return Microbatch(inputs, {"labels": class_labels(examples)})

    def losses(self, output: Tensor, target: Target) -> Tensor:
        return functional.cross_entropy(output, target["labels"], reduction="none")

    def measure(self, output: Tensor, target: Target) -> dict[str, Tensor | int]:
        return measure_classes(output, target["labels"])

    def predict(self, output: Tensor, target: Target) -> Tensor:
        return output.argmax(1, keepdim=True).cpu()


class AttentionPool(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(width, 1), nn.ReLU())
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, is_padding: Tensor) -> Tensor:
        scores = self.fc(states).squeeze(2).masked_fill(is_padding, -torch.inf)
        return (self.dropout(scores.softmax(1))[:, None] @ states).squeeze(1)


class CrossAttentionHead(Head):
    """Each image's row attends to the other's."""

    def __init__(self, backbone: Backbone, dropout: float) -> None:
        super().__init__(backbone)
        sizes = backbone.sizes
        width = sizes.hidden_size
        heads = sizes.num_attention_heads
        # The config's `dropout` does not reach these two in the original either.
        own_dropout = sizes.attention_probs_dropout_prob
        self.attn1 = nn.MultiheadAttention(width, heads, own_dropout, batch_first=True)
        self.attn2 = nn.MultiheadAttention(width, heads, own_dropout, batch_first=True)
        self.fc = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Dropout(dropout))
        self.attn_pool = AttentionPool(width, dropout)
        self.nlvr2_output = nn.Linear(2 * width, 2)

    def forward(self, encoding: Encoding) -> Tensor:
        packed, layout = encoding
        states = pad(packed, layout["mask"], layout["slots"]).unflatten(0, (-1, 2)).unbind(1)
        is_padding = (~layout["mask"]).unflatten(0, (-1, 2)).unbind(1)
        summaries = []
        for attend, own, other in ((self.attn1, 0, 1), (self.attn2, 1, 0)):
            attended, _ = attend(
                states[own], states[other], states[other], is_padding[other], need_weights=False
            )
            mixed = self.fc(torch.cat([attended, states[own]], 2))
            summaries.append(self.attn_pool(mixed, is_padding[own]))
        return self.nlvr2_output(torch.cat(summaries, 1))


class Nlvr2(Task[Nlvr2Options]):
    token_types = 3
    new_types_copy = 1

    def head(self, backbone: Backbone) -> Head:
        if self.options.model == "paired-attn":
            return CrossAttentionHead(backbone, self.options.dropout)
        rows = 1 if self.options.model == "triplet" else 2
        scorer = nn.Linear(rows * self.sizes.hidden_size, 2)
        return PooledHead(backbone, "nlvr2_output", scorer, rows)

    @property
    def _objective(self) -> Verdicts:
        return Verdicts(reads_all_positions=self.options.model == "paired-attn")

    def _statements(self, txt_db: str, img_db: str, for_training: bool = False) -> Statements:
        max_length = self.options.max_txt_len if for_training else -1
        corpus = self.databases.corpus(txt_db, [self.databases.images(img_db)] * 2, max_length)
        return Statements(corpus, self.options, for_training)

    def training_sources(self) -> list[Source]:
        options = self.options
        statements = self._statements(options.train_txt_db, options.train_img_db, for_training=True)
        return [self.bucketed_training([statements], self._objective)]

    def validation_sources(self) -> list[Source]:
        return [
            self.bucketed_validation([self._statements(txt_db, img_db)], self._objective, split)
            for split, (txt_db, img_db) in self.options.splits.items()
        ]

    def write_results(self, outcome: Outcome, folder: Path, step: int) -> None:
        for replica, predictions in enumerate(outcome.by_replica):
            name = f"{outcome.source.name}_results_{step}_rank{replica}.csv"
            _write_verdicts(folder / name, predictions)

    def inference_sources(self, inference: Inference) -> list[Source]:
        statements = self._statements(inference.request.txt_db, inference.request.img_db)
        return [self.bucketed_inference(statements, self._objective, inference)]

    def write_inference(self, outcome: Outcome, inference: Inference) -> Path:
        path = inference.output_dir / "results.csv"
        _write_verdicts(path, outcome.predictions)
        return path


def _write_verdicts(path: Path, predictions: Mapping[str, np.ndarray]) -> None:
    write_csv(path, ((key, bool(label)) for key, [label] in predictions.items()))

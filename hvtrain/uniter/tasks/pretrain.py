"""Pre-training: each update draws one task on one data set."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hvtrain.uniter.config.options import PretrainingData, PretrainOptions
from hvtrain.uniter.data.corpus import Corpus
from hvtrain.uniter.data.examples import Examples
from hvtrain.uniter.data.source import Objective, Source
from hvtrain.uniter.model.encoder import ActivatedDense, Encoding, activation_of, layer_norm
from hvtrain.uniter.model.network import Backbone, Head, two_layer_scorer
from hvtrain.uniter.tasks import pretrain_data, pretrain_objectives
from hvtrain.uniter.tasks.base import Outcome, Task


class WordTransform(ActivatedDense):
    def __init__(self, backbone: Backbone) -> None:
        width = backbone.sizes.hidden_size
        super().__init__(width, width, activation_of(backbone.sizes))
        self.LayerNorm = layer_norm(width)

    def forward(self, states: Tensor) -> Tensor:
        return self.LayerNorm(super().forward(states))


class WordDecoder(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        words = backbone.embeddings.word_embeddings.weight
        self.bias = nn.Parameter(torch.zeros(len(words)))
        self.transform = WordTransform(backbone)
        self.decoder = nn.Linear(words.shape[1], len(words), bias=False, device="meta")
        self.decoder.weight = words

    def forward(self, states: Tensor) -> Tensor:
        return functional.linear(self.transform(states), self.decoder.weight, self.bias)


class FeatureDecoder(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        width = backbone.sizes.hidden_size
        self.net = nn.Sequential(nn.Linear(width, width), nn.GELU(), layer_norm(width))
        self.weight = backbone.img_embeddings.img_linear.weight
        self.bias = nn.Parameter(torch.zeros(backbone.sizes.img_dim))

    def forward(self, states: Tensor) -> Tensor:
        return functional.linear(self.net(states), self.weight.t(), self.bias)


class PretrainingHeads(Head):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        width = backbone.sizes.hidden_size
        classes = backbone.sizes.img_label_dim
        self.cls = nn.ModuleDict({"predictions": WordDecoder(backbone)})
        self.feat_regress = FeatureDecoder(backbone)
        self.region_classifier = nn.ModuleDict({"net": two_layer_scorer(width, width, classes)})
        self.itm_output = nn.Linear(width, 2)

    def forward(self, encoding: Encoding) -> Any:
        states, layout = encoding
        if layout["head"] == "match":
            rows = len(layout["mask"])
            return self.itm_output(self.pooler(states[:rows])), states[rows:]
        heads = {
            "words": self.cls["predictions"],
            "features": self.feat_regress,
            "classes": self.region_classifier["net"],
        }
        return heads[layout["head"]](states)


class Pretraining(Task[PretrainOptions]):
    def head(self, backbone: Backbone) -> Head:
        return PretrainingHeads(backbone)

    def corpus(self, txt_db: str, img_db: str, max_length: int) -> Corpus:
        return self.databases.corpus(txt_db, [self.databases.images(img_db)], max_length)

    @property
    def segmenter(self) -> pretrain_data.Segmenter:
        return pretrain_data.one_segment

    def _examples(self, kind: str, txt_db: str, img_db: str, max_length: int) -> Examples:
        corpus = self.corpus(txt_db, img_db, max_length)
        options = self.options
        if kind == "mlm":
            return pretrain_data.MaskedWords(corpus, self.segmenter)
        if kind == "itm":
            images = self.databases.images(img_db)
            return pretrain_data.SwappedImages(corpus, images, options.itm_neg_prob)
        return pretrain_data.MaskedRegions(corpus, self.segmenter, options.mrm_prob, kind != "mrfr")

    def _parts(self, kind: str, data: PretrainingData, max_length: int) -> Sequence[Examples]:
        pairs = zip(data.db, data.img, strict=True)
        return [self._examples(kind, txt_db, img_db, max_length) for txt_db, img_db in pairs]

    def _objective(self, kind: str) -> Objective:
        return {
            "mlm": pretrain_objectives.WordPrediction(),
            "mrfr": pretrain_objectives.FeatureRegression(),
            "mrc": pretrain_objectives.RegionClassification(self.sizes.img_label_dim),
            "mrckl": pretrain_objectives.RegionDistribution(self.sizes.img_label_dim),
            "itm": pretrain_objectives.Matching(self.options.itm_ot_lambda),
        }[kind]

    def training_sources(self) -> list[Source]:
        sources = []
        for data in self.options.train_datasets:
            shares = data.mix_ratio or [1] * len(data.tasks)
            for kind, share in zip(data.tasks, shares, strict=True):
                parts = self._parts(kind, data, self.options.max_txt_len)
                name = f"{kind}_{data.name}"
                sources.append(self.bucketed_training(parts, self._objective(kind), name, share))
        return sources

    def validation_sources(self) -> list[Source]:
        sources = []
        for data in self.options.val_datasets:
            for kind in data.tasks:
                parts = self._parts(kind, data, max_length=-1)
                name = f"{kind}_{data.name}"
                sources.append(self.bucketed_validation(parts, self._objective(kind), name))
        return sources

    def scalars(self, outcome: Outcome) -> dict[str, float]:
        name = outcome.source.name
        prefix = f"valid_{name}/{name}_"
        if name.startswith("itm_"):
            prefix += "valid/"
        return {prefix + key: value for key, value in outcome.means.items()}

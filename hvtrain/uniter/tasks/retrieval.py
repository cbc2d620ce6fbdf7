"""Image-text retrieval (the original's ITM fine-tuning)."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from torch import Tensor, nn

from hvtrain.errors import InputError
from hvtrain.files import replacing, write_json
from hvtrain.uniter.config.inference import Inference
from hvtrain.uniter.config.options import ItmOptions
from hvtrain.uniter.data.batch import Example, Microbatch, pooled_inputs
from hvtrain.uniter.data.examples import Concatenation
from hvtrain.uniter.data.sampler import FixedSize
from hvtrain.uniter.data.source import Objective, Source, Target
from hvtrain.uniter.model.network import Backbone, Head, PooledHead, UniterModel
from hvtrain.uniter.tasks.base import Outcome, Task
from hvtrain.uniter.tasks.recall import recalls, retrieval_metrics
from hvtrain.uniter.tasks.retrieval_data import Contrasts, Gallery

RetrievalOptionsT = TypeVar("RetrievalOptionsT", bound=ItmOptions)


class Ranking(Objective):
    """The first row of an example should score above its other rows."""

    def __init__(self, margin: float) -> None:
        self._margin = margin

    def collate(self, examples: Sequence[Example]) -> Microbatch:
        rows = [len(example.rows) for example in examples]
        return Microbatch(pooled_inputs(examples), {"rows": rows})

    def losses(self, output: Tensor, target: Target) -> Tensor:
        scores = output.sigmoid().view(len(target["rows"]), -1)
        return (self._margin + scores[:, 1:] - scores[:, :1]).clamp(min=0).mean(1)

    def measure(self, output: Tensor, target: Target) -> dict[str, Tensor | int]:
        return {"count": len(target["rows"])}  # recall needs the scores of all replicas

    def predict(self, output: Tensor, target: Target) -> Sequence[Tensor]:
        return output.flatten().cpu().split(target["rows"])


class Retrieval(Task[RetrievalOptionsT]):
    batch_unit = "true pairs"

    def head(self, backbone: Backbone) -> Head:
        head = PooledHead(backbone, "rank_output", nn.Linear(self.sizes.hidden_size, 1))
        head.itm_output = nn.Linear(self.sizes.hidden_size, 2)  # kept for the original's loader
        return head

    def read_checkpoint(self, location: str, for_training: bool) -> dict[str, Tensor]:
        weights = super().read_checkpoint(location, for_training)
        # A pre-trained model has no ranker, and retrieves with its matching head.
        return _ranker_from_matcher(weights) | weights

    def build_model(self, for_training: bool = True) -> UniterModel:
        model = super().build_model(for_training)
        if for_training:
            model.load_state_dict(_ranker_from_matcher(model.state_dict()), strict=False)
        return model

    def training_parts(self, kind: type[Contrasts]) -> list[Contrasts]:
        parts = []
        for txt_db, img_db in self.options.training_databases:
            images = self.databases.images(img_db)
            corpus = self.databases.corpus(txt_db, [images], self.options.max_txt_len)
            parts.append(kind(corpus, images, self.options.negative_size))
        return parts

    def training_sources(self) -> list[Source]:
        examples = Concatenation(self.training_parts(Contrasts))
        batching = FixedSize(self.options.train_batch_size, shuffle=True, drop_last=True)
        return [Source("", examples, Ranking(self.options.margin), batching)]

    def _gallery(self, name: str, txt_db: str, img_db: str, width: int, is_full: bool) -> Source:
        images = self.databases.images(img_db)
        gallery = Gallery(self.databases.corpus(txt_db, [images]), images, width, is_full)
        return Source(name, Concatenation([gallery]), Ranking(self.options.margin), FixedSize(1))

    def validation_sources(self) -> list[Source]:
        options = self.options
        width = options.inf_minibatch_size
        txt_db, img_db = options.splits["val"]
        return [self._gallery("", txt_db, img_db, width, options.full_val)]

    def final_sources(self) -> list[Source]:
        return [
            self._gallery(split, txt_db, img_db, self.options.inf_minibatch_size, is_full=True)
            for split, (txt_db, img_db) in self.options.splits.items()
        ]

    def scalars(self, outcome: Outcome) -> dict[str, float]:
        prefix = f"eval/{outcome.source.name}_" if outcome.source.name else "valid/"
        return {prefix + name: value for name, value in _metrics(outcome).items()}

    def headline(self, outcome: Outcome, scalars: dict[str, float]) -> str:
        shown = {name.split("/")[1]: value for name, value in scalars.items()}
        return ", ".join(f"{name}: {100 * value:.2f}" for name, value in shown.items())

    def inference_sources(self, inference: Inference) -> list[Source]:
        request = inference.request
        folder = inference.output_dir
        if (folder / "config.json").exists() and not (folder / "results.bin").exists():
            raise InputError(
                f"The results include a config.json, which would replace the one in {folder}. "
                "Choose another --output_dir."
            )
        width = request.batch_size or self.options.inf_minibatch_size
        return [self._gallery("", request.txt_db, request.img_db, width, is_full=True)]

    def write_inference(self, outcome: Outcome, inference: Inference) -> Path:
        folder = inference.output_dir
        gallery = _gallery_of(outcome)
        scores, texts = gallery.score_matrix(outcome.predictions)
        with replacing(folder / "results.bin") as scratch, scratch.open("wb") as file:
            pickle.dump((scores.astype(np.float16), texts, gallery.images), file, protocol=4)
        write_json(folder / "config.json", self.options.as_json() | inference.request.as_json(), 2)
        write_json(folder / "scores.json", _metrics(outcome), indent=2)
        return folder / "scores.json"


def _ranker_from_matcher(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"rank_output.{part}": weights[f"itm_output.{part}"][1:]
        for part in ("weight", "bias")
        if f"itm_output.{part}" in weights
    }


def _gallery_of(outcome: Outcome) -> Gallery:
    [gallery] = outcome.source.examples.parts
    assert isinstance(gallery, Gallery)
    return gallery


def _metrics(outcome: Outcome) -> dict[str, float]:
    gallery = _gallery_of(outcome)
    scores, texts = gallery.score_matrix(outcome.predictions)
    if gallery.is_full:
        true_images = np.array([gallery.number_of[gallery.image_of(text)] for text in texts])
        return retrieval_metrics(scores, true_images)
    is_first = np.broadcast_to(np.arange(scores.shape[1]) == 0, scores.shape)
    return {f"recall_{k}": value for k, value in recalls(scores, is_first).items()}

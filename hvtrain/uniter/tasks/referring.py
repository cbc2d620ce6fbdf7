"""Referring expressions (RefCOCO and its kin): which region does a phrase mean?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hvtrain.errors import InputError
from hvtrain.files import as_text, read_json, write_json
from hvtrain.uniter.config.inference import Inference
from hvtrain.uniter.config.options import ReOptions
from hvtrain.uniter.data.batch import Example, Microbatch, Packing, Row, present
from hvtrain.uniter.data.corpus import Corpus, Databases
from hvtrain.uniter.data.examples import Concatenation, Examples
from hvtrain.uniter.data.sampler import FixedSize
from hvtrain.uniter.data.source import Objective, Source, Target
from hvtrain.uniter.model.attention import pad
from hvtrain.uniter.model.encoder import Encoding
from hvtrain.uniter.model.network import Backbone, Head, two_layer_scorer
from hvtrain.uniter.tasks.base import Outcome, Task

_PADDING_SCORE = -1e4
_HARDEST = -1
_MIN_OVERLAP = 0.5


class Referent(NamedTuple):
    region: int
    rival: int  # the wrong region for the ranking loss, or _HARDEST
    true_box: Sequence[float]  # x, y, width and height, in pixels
    region_boxes: np.ndarray


class Phrases(Examples):
    def __init__(
        self, databases: Databases, txt_db: str, img_db: str, options: ReOptions, for_training: bool
    ) -> None:
        self._is_annotated = _is_annotated(img_db)
        if for_training and not self._is_annotated:
            raise InputError(
                f"train_img_db is {img_db}, but training needs the annotated regions: "
                "a folder with coco_gt in its name."
            )
        self._hard_ratio = options.hard_ratio
        texts = databases.texts(txt_db)
        images = databases.images(img_db, self._is_annotated)
        prefix = "visual_grounding_coco_gt" if self._is_annotated else "visual_grounding_det_coco"
        refs = read_json(texts.folder / "refs.json", list)
        scenes = read_json(texts.folder / "images.json", list)
        objects = read_json(texts.folder / "annotations.json", list)
        all_lengths = texts.lengths()
        try:
            self._scenes = {scene["id"]: scene for scene in scenes}
            self._boxes = {annotation["id"]: annotation["bbox"] for annotation in objects}
            images_of = {
                str(sentence): f"{prefix}_{int(ref['image_id']):012}.npz"
                for ref in refs
                for sentence in ref["sent_ids"]
            }
            lengths = {sentence: all_lengths[sentence] for sentence in images_of}
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"The JSON files in {txt_db} do not agree or lack a field ({error!r}). "
                "Build or copy the database again."
            ) from None
        limit = -1
        if for_training and options.max_txt_len > 0:
            # Unlike the other tasks, this one also drops texts of exactly max_txt_len.
            limit = options.max_txt_len - 1
        corpus = Corpus(texts, [images], lengths, images_of, databases.shard, limit, for_training)
        databases.corpora[txt_db, img_db, for_training] = corpus
        super().__init__(corpus)
        self._for_training = for_training

    def load(self, key: int, rng: np.random.Generator) -> Example:
        corpus = self.corpus
        text_id = self.corpus.ids[key]
        record = corpus.texts.record(text_id)
        [regions] = corpus.regions(text_id)
        scene = self._scenes[record["image_id"]]
        count = len(regions.boxes)
        if self._is_annotated:
            boxes = np.array([self._boxes[number] for number in scene["ann_ids"][:count]])
        else:
            size = np.array([scene["width"], scene["height"]] * 2)
            boxes = regions.boxes[:, [0, 1, 4, 5]] * size
        region = 0
        rival = _HARDEST
        if self._for_training:
            region = scene["ann_ids"][:count].index(record["ann_id"])
            if count > 1 and rng.random() >= self._hard_ratio:
                rival = (region + int(rng.integers(1, count))) % count
        row = Row(corpus.texts.enclose(record["input_ids"]), regions)
        return Example(text_id, [row], Referent(region, rival, record["bbox"], boxes))


class Grounding(Objective):
    loss_is_a_sum = True

    def __init__(self, options: ReOptions) -> None:
        self._options = options

    def collate(self, examples: Sequence[Example]) -> Microbatch:
        packing = Packing(examples)
        mask = present(packing.region_counts)
        boxes = np.zeros((*mask.shape, 4))
        boxes[mask] = np.concatenate([example.label.region_boxes for example in examples])
        target = {
            "mask": mask,
            "slots": np.flatnonzero(mask),
            "region": np.array([example.label.region for example in examples]),
            "rival": np.array([example.label.rival for example in examples]),
            "true_box": np.array([example.label.true_box for example in examples], np.float64),
            "region_boxes": boxes,
        }
        return Microbatch(packing.inputs(packing.regions), target)

    def scores(self, output: Tensor, target: Target) -> Tensor:
        return pad(output, target["mask"], target["slots"], _PADDING_SCORE)

    def losses(self, output: Tensor, target: Target) -> Tensor:
        scores = self.scores(output, target)
        region = target["region"]
        if self._options.train_loss == "cls":
            return functional.cross_entropy(scores, region, reduction="none")
        hardest = scores.detach().scatter(1, region[:, None], -torch.inf).argmax(1)
        rival = torch.where(target["rival"] == _HARDEST, hardest, target["rival"])
        right, wrong = scores.gather(1, torch.stack([region, rival], 1)).sigmoid().unbind(1)
        return (self._options.margin + wrong - right).clamp(min=0)

    def _chosen_boxes(self, output: Tensor, target: Target) -> Tensor:
        best = self.scores(output, target).argmax(1)
        return torch.take_along_dim(target["region_boxes"], best[:, None, None], 1).squeeze(1)

    def measure(self, output: Tensor, target: Target) -> dict[str, Tensor | int]:
        overlap = _intersection_over_union(self._chosen_boxes(output, target), target["true_box"])
        return {"acc": (overlap > _MIN_OVERLAP).sum(), "count": len(overlap)}

    def predict(self, output: Tensor, target: Target) -> Tensor:
        return torch.cat([self._chosen_boxes(output, target), target["true_box"]], 1).cpu()


def _intersection_over_union(first: Tensor, second: Tensor) -> Tensor:
    start = torch.maximum(first[:, :2], second[:, :2])
    end = torch.minimum(first[:, :2] + first[:, 2:], second[:, :2] + second[:, 2:])
    shared = (end - start).clamp(min=0).prod(1)
    return shared / (first[:, 2:].prod(1) + second[:, 2:].prod(1) - shared)


class RegionScorer(Head):
    def __init__(self, backbone: Backbone, layers: int) -> None:
        super().__init__(backbone)
        width = backbone.sizes.hidden_size
        self.re_output: nn.Module
        if layers == 1:
            self.re_output = nn.Linear(width, 1)
        else:
            self.re_output = two_layer_scorer(width, width, 1)

    def forward(self, encoding: Encoding) -> Tensor:
        regions, _ = encoding
        return self.re_output(regions).squeeze(1)


class ReferringExpressions(Task[ReOptions]):
    batch_unit = "phrases"
    validates_by_epoch = True
    checkpoint_prefix = "model_epoch"
    saves_final_copy = True

    def head(self, backbone: Backbone) -> Head:
        return RegionScorer(backbone, self.options.mlp)

    def _source(self, name: str, txt_db: str, img_db: str, batching: FixedSize) -> Source:
        phrases = Phrases(self.databases, txt_db, img_db, self.options, batching.shuffle)
        return Source(name, Concatenation([phrases]), Grounding(self.options), batching)

    def training_sources(self) -> list[Source]:
        options = self.options
        batching = FixedSize(options.train_batch_size, shuffle=True)
        return [self._source("", options.train_txt_db, options.train_img_db, batching)]

    def validation_sources(self) -> list[Source]:
        options = self.options
        batching = FixedSize(options.val_batch_size)
        return [self._source("", options.val_txt_db, options.val_img_db, batching)]

    def write_results(self, outcome: Outcome, folder: Path, step: int) -> None:
        if step == self.options.num_train_steps:
            for replica, predictions in enumerate(outcome.by_replica):
                results = {key: _boxes(values) for key, values in predictions.items()}
                write_json(folder / f"results_{step}_rank{replica}_final.json", results)

    def inference_sources(self, inference: Inference) -> list[Source]:
        request = inference.request
        batching = FixedSize(request.batch_size or self.options.val_batch_size)
        return [self._source(_stem(db), db, request.img_db, batching) for db in inference.txt_dbs]

    def write_inference(self, outcome: Outcome, inference: Inference) -> Path:
        name = f"{inference.label}_{outcome.source.name}_on_{_stem(inference.request.img_db)}"
        path = inference.output_dir / "results_test" / f"results_{name}_all.json"
        results = [
            {"sent_id": int(key) if key.isdecimal() else key, **_boxes(values)}
            for key, values in outcome.predictions.items()
        ]
        write_json(path, results)
        return path


def score_line(scores: Sequence[float], inference: Inference) -> str:
    """For --tmp_file: the accuracy on each database, under its split, as in refcoco_testA.db."""
    regions = "gt" if _is_annotated(inference.request.img_db) else "det"
    splits = [as_text(_stem(db).split("_")[:2][-1]) for db in inference.txt_dbs]
    pairs = zip(splits, scores, strict=True)
    return "".join(f"{split}-acc({regions}): {score:.2%} " for split, score in pairs) + "\n"


def _is_annotated(img_db: str) -> bool:
    return "coco_gt" in Path(img_db).name


def _stem(location: str) -> str:
    return Path(location).name.split(".")[0]


def _boxes(values: np.ndarray) -> dict[str, Any]:
    return {"pred_box": values[:4].tolist(), "tgt_box": values[4:].tolist()}

"""What VQA and visual entailment share: a score for each answer in a fixed list."""

import zipfile
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.nn import functional

from hvtrain.errors import InputError
from hvtrain.files import replacing, write_json
from hvtrain.uniter.config.inference import Inference
from hvtrain.uniter.data.batch import Example, Microbatch, Row, pooled_inputs
from hvtrain.uniter.data.corpus import Corpus
from hvtrain.uniter.data.examples import Examples, unlabelled
from hvtrain.uniter.data.source import Objective, Source, Target
from hvtrain.uniter.model.network import Backbone, Head, PooledHead, two_layer_scorer
from hvtrain.uniter.tasks.base import OptionsT, Outcome, Task


class Questions(Examples):
    def __init__(self, corpus: Corpus, answers: int, for_training: bool) -> None:
        super().__init__(corpus)
        self._answers = answers
        self._for_training = for_training

    def load(self, key: int, rng: np.random.Generator) -> Example:
        corpus = self.corpus
        text_id = self.corpus.ids[key]
        record = corpus.texts.record(text_id)
        row = Row(corpus.texts.enclose(record["input_ids"]), corpus.regions(text_id)[0])
        if (target := record.get("target")) is None:
            if self._for_training:
                raise unlabelled(corpus, text_id)
            return Example(text_id, [row])
        if not all(0 <= label < self._answers for label in target["labels"]):
            raise InputError(
                f"Example {text_id!r} in {corpus.texts.folder} has the labels {target['labels']}, "
                f"but there are {self._answers} answers. Check ans2label and --task."
            )
        scores = np.zeros(self._answers, np.float32)
        scores[target["labels"]] = target["scores"]
        return Example(text_id, [row], scores)


class Answering(Objective):
    def __init__(self, answers: int, keeps_logits: bool = False) -> None:
        self._no_scores = np.zeros(answers, np.float32)
        self._keeps_logits = keeps_logits

    def collate(self, examples: Sequence[Example]) -> Microbatch:
        scores = np.stack([self._no_scores if e.label is None else e.label for e in examples])
        labelled = np.array([example.label is not None for example in examples])
        target = {"scores": scores, "labelled": labelled}
        return Microbatch(pooled_inputs(examples), target)

    def losses(self, output: Tensor, target: Target) -> Tensor:
        scores = target["scores"]
        return functional.binary_cross_entropy_with_logits(output, scores, reduction="none").sum(1)

    def measure(self, output: Tensor, target: Target) -> dict[str, Tensor | int]:
        scores = target["scores"]
        labelled = target["labelled"]
        return {
            "loss": (self.losses(output, target) * labelled).sum(),
            "acc": scores.gather(1, output.argmax(1, keepdim=True)).sum(),
            "count": labelled.sum(),
        }

    def predict(self, output: Tensor, target: Target) -> Tensor:
        if self._keeps_logits:
            return output.cpu()
        return output.argmax(1, keepdim=True).cpu()


class AnsweringTask(Task[OptionsT]):
    @property
    @abstractmethod
    def answers(self) -> Sequence[str]: ...

    def head(self, backbone: Backbone) -> Head:
        width = self.sizes.hidden_size
        scorer = two_layer_scorer(width, 2 * width, len(self.answers))
        return PooledHead(backbone, "vqa_output", scorer)

    def questions(self, txt_db: str, img_db: str, for_training: bool = False) -> Questions:
        max_length = self.options.max_txt_len if for_training else -1
        corpus = self.databases.corpus(txt_db, [self.databases.images(img_db)], max_length)
        return Questions(corpus, len(self.answers), for_training)

    def write_results(self, outcome: Outcome, folder: Path, step: int) -> None:
        prefix = f"{outcome.source.name}_" if outcome.source.name else ""
        for replica, predictions in enumerate(outcome.by_replica):
            answers = {key: self.answers[label] for key, [label] in predictions.items()}
            write_json(folder / f"{prefix}results_{step}_rank{replica}.json", answers)

    def inference_sources(self, inference: Inference) -> list[Source]:
        request = inference.request
        objective = Answering(len(self.answers), request.save_logits)
        questions = self.questions(request.txt_db, request.img_db)
        return [self.bucketed_inference(questions, objective, inference)]

    def write_inference(self, outcome: Outcome, inference: Inference) -> Path:
        folder = inference.output_dir / "results_test"
        has_logits = inference.request.save_logits
        results = []
        for key, values in outcome.predictions.items():
            label = int(values.argmax() if has_logits else values[0])
            is_number = key.isdecimal() and str(int(key)) == key
            question = int(key) if is_number else key
            results.append({"answer": self.answers[label], "question_id": question})
        path = folder / f"results_{inference.label}_all.json"
        write_json(path, results)
        if has_logits:
            _write_logits(folder / f"logits_{inference.label}_all.npz", outcome.predictions)
        return path


def _write_logits(path: Path, logits: dict[str, np.ndarray]) -> None:
    # np.savez takes the names as keywords, where an id such as "file" would collide.
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for key, values in logits.items():
            with archive.open(f"{key}.npy", "w") as member:
                np.save(member, values.astype(np.float16))

"""Visual commonsense reasoning: choose an answer, and then the reason for it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hvtrain.errors import InputError
from hvtrain.files import write_csv, write_json
from hvtrain.uniter.config.inference import Inference
from hvtrain.uniter.config.options import VcrOptions
from hvtrain.uniter.data.batch import Example, Microbatch, Row, pooled_inputs
from hvtrain.uniter.data.corpus import Corpus, Databases
from hvtrain.uniter.data.examples import Concatenation, Examples, unlabelled
from hvtrain.uniter.data.image_db import ImageDb, join_regions
from hvtrain.uniter.data.sampler import FixedSize
from hvtrain.uniter.data.source import Objective, Source, Target
from hvtrain.uniter.model.network import Backbone, Head, PooledHead, two_layer_scorer
from hvtrain.uniter.tasks.base import Outcome, Task
from hvtrain.uniter.tasks.classification import NO_LABEL, measure_classes

CHOICES = 4
OBJECT_WORDS = 81
TOKEN_TYPES = 4
QUESTION = 0  # token types
ANSWER = 2
RATIONALE = 3
_INFERENCE_QUESTIONS = 10
_FINAL = "final"

# Which rows a question gives: its four answers; four rationales for its true answer; both of
# those; or the answers and then four rationales for each of them.
Rows = Literal["qa", "qar", "both", "all"]


def open_scenes(
    databases: Databases, txt_db: str, img_db: str, index: str, max_length: int = -1
) -> Corpus:
    """`img_db` joins a folder of annotated regions and one of detected ones with a semicolon."""
    folders = [folder for folder in img_db.split(";") if folder]
    by_kind = {"gt" in Path(folder).name: folder for folder in folders}
    if not folders or len(by_kind) < len(folders):
        raise InputError(
            f"The image database {img_db!r} must be GT;DETECTED, or one of the two, where only "
            "the folder of annotated regions has gt in its name."
        )
    image_dbs: list[ImageDb | None] = []
    for is_annotated in (True, False):
        if is_annotated in by_kind:
            image_dbs.append(databases.images(by_kind[is_annotated], is_annotated))
        else:
            image_dbs.append(None)
    return databases.corpus(txt_db, image_dbs, max_length, index)


def true_choices(record: dict[str, Any]) -> tuple[int, int] | None:
    answer = record.get("qa_target", -1)
    rationale = record.get("qar_target", -1)
    if max(answer, rationale) >= CHOICES:
        raise ValueError(f"the targets are {answer} and {rationale}")
    if min(answer, rationale) < 0:
        return None
    return answer, rationale


class Scenes(Examples):
    def __init__(self, corpus: Corpus, rows: Rows) -> None:
        super().__init__(corpus)
        self._rows = rows

    def load(self, key: int, rng: np.random.Generator) -> Example:
        corpus = self.corpus
        text_id = self.corpus.ids[key]
        record = corpus.texts.record(text_id)
        truth = true_choices(record)
        if truth is None and self._rows in ("qa", "qar"):
            raise unlabelled(corpus, text_id)
        answer, rationale = truth or (NO_LABEL, NO_LABEL)
        answers = record["input_ids_as"]
        rationales = record["input_ids_rs"]
        if not len(answers) == len(rationales) == CHOICES:
            raise ValueError(f"{text_id} does not have {CHOICES} answers and rationales")
        endings = []
        if self._rows != "qar":
            endings += [[choice] for choice in answers]
        if self._rows != "qa":
            given = answers if self._rows == "all" else [answers[answer]]
            endings += [[choice, reason] for choice in given for reason in rationales]
        regions = join_regions(corpus.regions(text_id))
        texts = [self._text(record["input_ids"], ending) for ending in endings]
        rows = [Row(tokens, regions, types) for tokens, types in texts]
        if self._rows == "qar":
            return Example(text_id, rows, [rationale])
        return Example(text_id, rows, [answer, rationale])

    def _text(self, question: list[int], ending: list[list[int]]) -> tuple[list[int], list[int]]:
        vocabulary = self.corpus.texts.vocabulary
        tokens = [vocabulary.CLS, *question]
        types = [QUESTION] * (1 + len(question))
        for segment, kind in zip(ending, (ANSWER, RATIONALE), strict=False):
            tokens += [vocabulary.SEP, *segment]
            types += [kind] * (1 + len(segment))
        return [*tokens, vocabulary.SEP], [*types, types[-1]]


class Choosing(Objective):
    """Trained as a yes or no for each row; evaluated by the best-scoring row of each four."""

    def collate(self, examples: Sequence[Example]) -> Microbatch:
        first = np.array([example.label[0] for example in examples])
        target = {
            "first": first,
            "second": np.array([example.label[-1] for example in examples]),
            "is_right": (first[:, None] == np.arange(CHOICES)).flatten().astype(np.int64),
        }
        return Microbatch(pooled_inputs(examples), target)

    def losses(self, output: Tensor, target: Target) -> Tensor:
        of_rows = functional.cross_entropy(output, target["is_right"], reduction="none")
        return of_rows.view(-1, CHOICES).mean(1)

    def measure(self, output: Tensor, target: Target) -> dict[str, Tensor | int]:
        answer = target["first"]
        rationale = target["second"]
        scores = output[:, 1].reshape(len(answer), -1, CHOICES)
        given = 1 + answer.clamp(0, scores.shape[1] - 2)
        qa = scores[:, 0]
        qar = torch.take_along_dim(scores, given[:, None, None], 1).squeeze(1)
        on_answers = measure_classes(qa, answer)
        on_rationales = measure_classes(qar, rationale)
        return {
            "acc_qa": on_answers["acc"],
            "acc_qar": on_rationales["acc"],
            "acc": ((qa.argmax(1) == answer) & (qar.argmax(1) == rationale)).sum(),
            "vcr_qa_loss": on_answers["loss"],
            "vcr_qar_loss": on_rationales["loss"],
            "count": on_answers["count"],
        }

    def predict(self, output: Tensor, target: Target) -> Tensor:
        return output[:, 1].reshape(len(target["first"]), -1).cpu()


class Vcr(Task[VcrOptions]):
    extra_words = OBJECT_WORDS
    token_types = TOKEN_TYPES

    def head(self, backbone: Backbone) -> Head:
        width = self.sizes.hidden_size
        return PooledHead(backbone, "vcr_output", two_layer_scorer(width, 2 * width, 2, nn.ReLU))

    def training_sources(self) -> list[Source]:
        subtasks: tuple[Rows, Rows] = ("qa", "qar")
        limit = self.options.max_txt_len
        parts = [
            Scenes(open_scenes(self.databases, txt_db, img_db, f"id2len_{rows}", limit), rows)
            for txt_db, img_db in self.options.training_databases
            for rows in subtasks
        ]
        return [self.bucketed_training(parts, Choosing())]

    def _evaluation(self, name: str, txt_db: str, img_db: str, rows: Rows, size: int) -> Source:
        scenes = Scenes(open_scenes(self.databases, txt_db, img_db, "id2len_qar"), rows)
        return Source(name, Concatenation([scenes]), Choosing(), FixedSize(size))

    def _validation(self, name: str, rows: Rows) -> Source:
        options = self.options
        size = options.val_batch_size
        return self._evaluation(name, options.val_txt_db, options.val_img_db, rows, size)

    def validation_sources(self) -> list[Source]:
        return [self._validation("", "both")]

    def final_sources(self) -> list[Source]:
        return [self._validation(_FINAL, "all")]

    def headline(self, outcome: Outcome, scalars: dict[str, float]) -> str:
        text = ""
        if "acc" in outcome.means:
            for subtask in ("qa", "qar"):
                text += f"score_{subtask}: {100 * outcome.means[f'acc_{subtask}']:.2f} "
        return text + super().headline(outcome, scalars)

    def write_results(self, outcome: Outcome, folder: Path, step: int) -> None:
        if outcome.source.name == _FINAL:
            for replica, predictions in enumerate(outcome.by_replica):
                logits = {key: values.tolist() for key, values in predictions.items()}
                write_json(folder / f"results_{step}_final_qa_qar_rank{replica}.json", logits)

    def inference_sources(self, inference: Inference) -> list[Source]:
        request = inference.request
        size = request.batch_size or _INFERENCE_QUESTIONS
        return [self._evaluation("", request.txt_db, request.img_db, "all", size)]

    def write_inference(self, outcome: Outcome, inference: Inference) -> Path:
        folder = inference.output_dir / f"results_{inference.request.split}"
        in_order = sorted(outcome.predictions, key=lambda key: (len(key), key))
        logits = {key: outcome.predictions[key].tolist() for key in in_order}
        write_json(folder / f"results_{inference.label}_all.json", logits)
        choices = range(CHOICES)
        header = ["annot_id", *(f"answer_{i}" for i in choices)]
        header += [f"rationale_conditioned_on_a{i}_{j}" for i in choices for j in choices]
        path = folder / f"results_{inference.label}_all.csv"
        write_csv(path, [header, *([key, *values] for key, values in logits.items())])
        return path

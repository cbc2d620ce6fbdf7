"""Visual entailment (SNLI-VE): question answering with three answers."""

import pickle
from pathlib import Path

from hvtrain.files import replacing
from hvtrain.uniter.config.options import VeOptions
from hvtrain.uniter.data.source import Source
from hvtrain.uniter.tasks.answering import Answering, AnsweringTask

ANSWERS = ("contradiction", "entailment", "neutral")


class VisualEntailment(AnsweringTask[VeOptions]):
    @property
    def answers(self) -> tuple[str, ...]:
        return ANSWERS

    def training_sources(self) -> list[Source]:
        options = self.options
        hypotheses = self.questions(options.train_txt_db, options.train_img_db, for_training=True)
        return [self.bucketed_training([hypotheses], Answering(len(ANSWERS)))]

    def validation_sources(self) -> list[Source]:
        objective = Answering(len(ANSWERS))
        return [
            self.bucketed_validation([self.questions(txt_db, img_db)], objective, split)
            for split, (txt_db, img_db) in self.options.splits.items()
        ]

    def write_run_files(self, ckpt_dir: Path) -> None:
        labels = {answer: label for label, answer in enumerate(ANSWERS)}
        with replacing(ckpt_dir / "ans2label.pkl") as scratch:
            scratch.write_bytes(pickle.dumps(labels, protocol=2))

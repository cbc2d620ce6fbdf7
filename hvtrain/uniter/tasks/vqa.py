"""Visual question answering."""

import logging
from functools import cached_property
from pathlib import Path

from hvtrain.errors import InputError
from hvtrain.files import read_json, write_json
from hvtrain.uniter.config.options import VqaOptions
from hvtrain.uniter.data.source import Source
from hvtrain.uniter.tasks.answering import Answering, AnsweringTask

logger = logging.getLogger(__name__)

VQA_V2_ANSWERS = 3129


class Vqa(AnsweringTask[VqaOptions]):
    @cached_property
    def answers(self) -> list[str]:
        path = self._find_answers()
        if path is None:
            logger.warning(
                "found no ans2label.json, so results will give the %d answers of VQA v2 by number; "
                "name the file with --ans2label",
                VQA_V2_ANSWERS,
            )
            return [str(label) for label in range(VQA_V2_ANSWERS)]
        labels = read_json(path)
        numbers = {label for label in labels.values() if type(label) is int}
        if not labels or numbers != set(range(len(labels))):
            raise InputError(f"{path} must map each answer to its own number, counting from 0.")
        return sorted(labels, key=labels.__getitem__)

    def _find_answers(self) -> Path | None:
        if self.options.ans2label:
            return Path(self.options.ans2label)
        checkout = Path(self.options.architecture).parent.parent
        folders = [*map(Path, self.options.train_txt_dbs), checkout / "utils", Path("utils")]
        paths = (folder / "ans2label.json" for folder in folders)
        return next((path for path in paths if path.is_file()), None)

    def training_sources(self) -> list[Source]:
        databases = self.options.training_databases
        parts = [self.questions(txt_db, img_db, for_training=True) for txt_db, img_db in databases]
        return [self.bucketed_training(parts, Answering(len(self.answers)))]

    def validation_sources(self) -> list[Source]:
        questions = self.questions(self.options.val_txt_db, self.options.val_img_db)
        return [self.bucketed_validation([questions], Answering(len(self.answers)))]

    def write_run_files(self, ckpt_dir: Path) -> None:
        labels = {answer: label for label, answer in enumerate(self.answers)}
        write_json(ckpt_dir / "ans2label.json", labels)

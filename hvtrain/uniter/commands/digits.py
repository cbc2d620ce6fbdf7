"""A small question-answering data set, made from real handwritten digits.

The digits are scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" data,
by E. Alpaydin and C. Kaynak (CC BY 4.0). Four make a scene, each as one region whose features
are its 64 pixels, and a question asks for the digit in one corner.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hvtrain.files import write_json
from hvtrain.uniter.data.image_db import RegionRule
from hvtrain.uniter.data.text_db import Vocabulary
from hvtrain.uniter.data.writers import write_image_db, write_text_db

PIXELS = 64
CORNERS = ("top left", "top right", "bottom left", "bottom right")
WORDINGS = ("which digit is {}", "what is the digit at the {}", "read the {} digit")
ANSWERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
WORDS = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(CORNERS + WORDINGS).split()})]
RULE = RegionRule(conf_th=-1, num_bb=len(CORNERS))
SCENES = {"train": 4000, "val": 500}

_BOXES = np.array([[x, y, x + 0.2, y + 0.2, 0.2, 0.2] for y in (0, 0.8) for x in (0, 0.8)])
_VOCABULARY = Vocabulary(CLS=1, SEP=2, MASK=3, v_range=(4, len(WORDS)))
_VALIDATION_SHARE = 0.2


def draw_scenes(digits: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """For each split, scenes by corners: the number of the source digit. Splits share none."""
    held_out, rest = np.split(rng.permutation(digits), [int(_VALIDATION_SHARE * digits)])
    pools = {"train": rest, "val": held_out}
    return {split: rng.choice(pool, (SCENES[split], len(CORNERS))) for split, pool in pools.items()}


def write_databases(folder: Path) -> None:
    """train.db, val.db, images, ans2label.json, and shuffled.db: val.db with the wrong scenes."""
    from sklearn.datasets import load_digits  # slow, and only rank 0 needs it

    rng = np.random.default_rng(0)
    pixels, values = load_digits(return_X_y=True)
    scenes = draw_scenes(len(values), rng)
    pixels = (pixels - pixels[np.unique(scenes["train"])].mean(0)) / pixels.max()

    def images() -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        for split, own in scenes.items():
            for number, scene in enumerate(own):
                order = rng.permutation(len(CORNERS))  # so only the boxes say where a digit is
                arrays = {"features": pixels[scene[order]], "norm_bb": _BOXES[order]}
                yield f"{split}_{number}.npz", arrays

    write_image_db(folder / "images", images(), RULE)
    for name, split, offset in (("train", "train", 0), ("val", "val", 0), ("shuffled", "val", 1)):
        questions = _questions(split, values[scenes[split]], offset)
        write_text_db(folder / f"{name}.db", questions, _VOCABULARY, "digit-questions")
    write_json(folder / "ans2label.json", {answer: n for n, answer in enumerate(ANSWERS)})


def _questions(split: str, scenes: np.ndarray, offset: int) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, ((scene, corner), value) in enumerate(np.ndenumerate(scenes)):
        question = WORDINGS[number % len(WORDINGS)].format(CORNERS[corner])
        record = {
            "question": question,
            "input_ids": [WORDS.index(word) for word in question.split()],
            "img_fname": f"{split}_{(scene + offset) % len(scenes)}.npz",
            "target": {"labels": [int(value)], "scores": [1.0]},
        }
        yield str(number), record

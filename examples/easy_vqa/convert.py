"""Write Victor Zhou's easy-VQA data set as VQA v2 JSON files and .npz region features.

    python examples/easy_vqa/convert.py FOLDER

An image shows one shape on a plain background. In place of a detector, it gets two regions: all
of it, and the box around what is not background. A region's features are its pixels, at 8 by 8.
"""

import argparse
import json
from pathlib import Path

import easy_vqa
import numpy as np
from PIL import Image

SIDE = 8
VALIDATION_EVERY = 10  # of the training images, so that the test split chooses nothing


def regions_of(path: str) -> dict[str, np.ndarray]:
    with Image.open(path) as file:
        image = file.convert("RGB")
    pixels = np.asarray(image)
    _, background = max(image.getcolors(image.width * image.height))
    rows, columns = np.nonzero((pixels != background).any(axis=2))
    boxes = [(0, 0, *image.size), (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]
    patches = [image.resize((SIDE, SIDE), Image.Resampling.BOX, box) for box in boxes]
    features = np.stack([np.ravel(patch) for patch in patches]) / 127.5 - 1
    return {"features": features, "norm_bb": np.array(boxes) / (image.size * 2)}


def write_split(folder: Path, split: str, rows: list[tuple], images: dict[int, str]) -> None:
    questions, annotations = [], []
    for number, (question, answer, image) in enumerate(rows):
        questions.append({"question_id": number, "image_id": image, "question": question})
        annotations.append({"question_id": number, "answers": [{"answer": answer}]})
    for name, entries in (("questions", questions), ("annotations", annotations)):
        (folder / f"{split}_{name}.json").write_text(json.dumps({name: entries}))
    for image in {image for _, _, image in rows}:
        np.savez(folder / "features" / f"{split}_{image}.npz", **regions_of(images[image]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="a new folder")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already. Name a new folder.")
    (folder / "features").mkdir(parents=True)
    known = list(zip(*easy_vqa.get_train_questions(), strict=True))
    images = easy_vqa.get_train_image_paths()
    write_split(folder, "train", [row for row in known if row[2] % VALIDATION_EVERY], images)
    write_split(folder, "val", [row for row in known if not row[2] % VALIDATION_EVERY], images)
    test = list(zip(*easy_vqa.get_test_questions(), strict=True))
    write_split(folder, "test", test, easy_vqa.get_test_image_paths())


if __name__ == "__main__":
    main()

"""NLVR2, SNLI-VE and caption files, read as texts with their images and labels."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from hvtrain.errors import InputError
from hvtrain.uniter.prepare.entries import Entry, read_entries

_TRUTH = {"true": 1, "false": 0, "1": 1, "0": 0}
_ENTAILMENT = {"contradiction": 0, "entailment": 1, "neutral": 2, "-": None}
_LABEL_NAMES = (
    "(gold|true|gt|class)?(labels?|lable|answers?|targets?|class)(ids?|name|text)?"
    "|gold|gt|y|(ground)?truth|judge?ment|verdict|relation|entailment"
)
_CAPTION_ID_NAMES = "(cap|caption|te?xt|sent|sentence|ann|annotation)id"
_NLVR2_ID = re.compile(r"(train|dev|test[12])(-\d+){3}", re.IGNORECASE)
_ID_IN_PATTERN = re.compile(r"\{id(?::0([0-9]{1,2}))?\}")
_IMAGE_SUFFIX = re.compile(r"\.(npz|jpe?g|png|gif|bmp|webp|tiff?)$", re.IGNORECASE)


class Text(NamedTuple):
    place: str  # in the user's file
    id: str
    words: str
    fields: dict[str, Any]  # img_fname, and the target where there is one


def name_image(pattern: str, image_id: str, entry: Entry, key: str) -> str:
    def pad(match: re.Match[str]) -> str:
        padded = image_id.zfill(int(match[1] or 0))
        # Zeros go before digits only. A hash that is long enough needs none.
        allowed = "[0-9]+" if padded != image_id else "[0-9a-zA-Z]+"
        if match[1] and not re.fullmatch(allowed, padded):
            wanted = f"digits to fit {pattern}. For text, use {{id}} in --image_name"
            raise entry.refusal(key, wanted)
        return padded

    name, found = _ID_IN_PATTERN.subn(pad, pattern)
    if not found or not pattern.endswith(".npz"):
        raise InputError(
            f"--image_name {pattern!r} must hold {{id}}, or {{id:012}} for 12 digits, and end in "
            ".npz, as in 'coco_val2014_{id:012}.npz'."
        )
    return name


def read_nlvr2(path: Path) -> Iterator[Text]:
    for entry in read_entries(path):
        identifier = entry.text("identifier")
        if not (pair := identifier.rpartition("-")[0]):
            raise entry.refusal("identifier", "SPLIT-SET-PAIR-SENTENCE, as in dev-850-0-0")
        if _NLVR2_ID.fullmatch(identifier) and not identifier.islower():
            raise entry.refusal("identifier", "in lower case, as the names of NLVR2's images are")
        images = [f"nlvr2_{pair}-img{side}.npz" for side in (0, 1)]
        fields: dict[str, Any] = {"img_fname": images, "target": None}
        if entry.has("label", _LABEL_NAMES):
            fields["target"] = entry.choice("label", _TRUTH)
        yield Text(entry.place, identifier, entry.sentence("sentence"), fields)


def read_snli_ve(path: Path, image_name: str) -> Iterator[Text]:
    for entry in read_entries(path):
        # The data set's own script has spelt this key both ways.
        key = "Flikr30kID" if "Flikr30kID" in entry.fields else "Flickr30K_ID"
        image = name_image(image_name, _IMAGE_SUFFIX.sub("", entry.id(key)), entry, key)
        fields: dict[str, Any] = {"img_fname": image}
        if entry.has("gold_label", _LABEL_NAMES):
            label = entry.choice("gold_label", _ENTAILMENT)
            if label is None:
                fields["target"] = {"labels": [], "scores": []}
            else:
                fields["target"] = {"labels": [label], "scores": [1.0]}
        yield Text(entry.place, entry.id("pairID"), entry.sentence("sentence2"), fields)


def read_captions(path: Path) -> Iterator[Text]:
    for number, entry in enumerate(read_entries(path)):
        if entry.has("annotations"):
            yield from _coco_captions(Entry(str(path), entry.fields))
        else:
            text_id = str(number)
            if entry.has("id", _CAPTION_ID_NAMES):
                text_id = entry.id("id")
            image = _features_file(entry.id("image"))
            yield Text(entry.place, text_id, entry.sentence("caption"), {"img_fname": image})


def _coco_captions(document: Entry) -> Iterator[Text]:
    files: dict[str, str] = {}
    for image in document.children("images"):
        name = _features_file(image.text("file_name"))
        if files.setdefault(image.id("id"), name) != name:
            raise image.refusal("id", "the id of one image only")
    for entry in document.children("annotations"):
        if (image_id := entry.id("image_id")) not in files:
            raise entry.refusal("image_id", "the id of one of the file's images")
        fields = {"img_fname": files[image_id]}
        yield Text(entry.place, entry.id("id"), entry.sentence("caption"), fields)


def _features_file(image: str) -> str:
    stem = _IMAGE_SUFFIX.sub("", PureWindowsPath(image).name)  # splits at either kind of slash
    return re.sub("^COCO_", "coco_", stem) + ".npz"

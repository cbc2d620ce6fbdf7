"""VQA v2's question and annotation files, read as texts with a soft score for each answer."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hvtrain.errors import InputError
from hvtrain.files import squash
from hvtrain.uniter.prepare.annotations import Text, name_image
from hvtrain.uniter.prepare.entries import Entry, read_document, tidy

Votes = dict[str, Counter[str]]  # by question id: how many people gave each answer
_COCO_SPLIT = re.compile(r"(train|val|test)(?:dev|idation)?(20\d\d)")
_PANEL = 10
_SCORE_PER_VOTE = 0.3  # VQA's accuracy, min(votes / 3, 1), averaged over each nine of the ten


def read_votes(path: Path) -> Votes:
    votes: Votes = {}
    for entry in read_document(path).children("annotations"):
        if (question := entry.id("question_id")) in votes:
            raise entry.refusal("question_id", "annotated only once")
        votes[question] = Counter(_plain(vote.name("answer")) for vote in entry.children("answers"))
    return votes


def commonest_answers(votes: Votes, count: int) -> dict[str, int]:
    """Ranked by the questions for which each is the favourite; ties go by the alphabet."""
    wins = Counter(min(own, key=lambda a: (-own[a], a)) for own in votes.values() if own)
    ranked = sorted(wins, key=lambda answer: (-wins[answer], answer))
    return {answer: label for label, answer in enumerate(ranked[:count])}


def read_labels(path: Path) -> dict[str, int]:
    document = read_document(path)
    labels = {answer: document.number(answer) for answer in document.fields}
    if not labels or sorted(labels.values()) != list(range(len(labels))):
        raise InputError(f"{path} must map each answer to its own number, counting from 0.")
    return labels


def read_questions(
    path: Path, image_name: str | None, votes: Votes | None, labels: Mapping[str, int]
) -> Iterator[Text]:
    document = read_document(path)
    questions = document.children("questions")
    pattern = image_name or _coco_pattern(document)
    labels = {_plain(answer): label for answer, label in labels.items()} | dict(labels)
    for entry in questions:
        question = entry.id("question_id")
        image = name_image(pattern, entry.id("image_id"), entry, "image_id")
        fields: dict[str, Any] = {"img_fname": image}
        if votes is not None:
            if question not in votes:
                raise entry.refusal("question_id", "in --annotations, which must be of this split")
            fields["target"] = _target(votes[question], labels)
        yield Text(entry.place, question, entry.sentence("question"), fields)


def _coco_pattern(document: Entry) -> str:
    if not document.has("data_subtype"):
        raise InputError(
            f"{document.place} has no data_subtype to name its images by. Say what their feature "
            "files are called, as in --image_name 'coco_val2014_{id:012}.npz'."
        )
    split = document.text("data_subtype").replace("test-dev", "test")  # they share their images
    if known := _COCO_SPLIT.fullmatch(squash(split)):
        split = known[1] + known[2]
    elif not re.fullmatch("[a-z0-9_-]+", split):
        raise document.refusal("data_subtype", "a split such as val2014. Or give --image_name")
    return f"coco_{split}_{{id:012}}.npz"


def _target(votes: Counter[str], labels: Mapping[str, int]) -> dict[str, list[Any]]:
    per_vote = _SCORE_PER_VOTE * _PANEL / max(votes.total(), 1)
    scores = {}
    for answer, count in votes.items():
        if answer in labels:
            scores[labels[answer]] = min(1.0, round(count * per_vote, 6))
    return {"labels": sorted(scores), "scores": [scores[label] for label in sorted(scores)]}


def _plain(answer: str) -> str:
    return tidy(answer).lower()

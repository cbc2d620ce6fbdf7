"""Tokenise texts as the original does, a word at a time, and write their database."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from hvtrain.errors import InputError
from hvtrain.uniter.data.text_db import Vocabulary
from hvtrain.uniter.data.writers import write_text_db
from hvtrain.uniter.prepare.annotations import Text

_RESERVED = re.compile(r"\[unused\d+\]")
_WORDS_REMEMBERED = 2**18


class Tokenizer:
    def __init__(self, location: str) -> None:
        self._backend = backend = _load(location)
        # Released databases say "bert-base-cased", and all databases of a run must agree.
        if Path(location).is_dir():
            self.name = Path(location).resolve().name
        else:
            self.name = location.rpartition("/")[2]
        self.size = len(backend)
        self.unknown = backend.unk_token_id
        specials = backend.cls_token_id, backend.sep_token_id, backend.mask_token_id
        reserved = set(backend.all_special_tokens)
        ordinary = [
            number
            for token, number in backend.get_vocab().items()
            if token not in reserved and not _RESERVED.fullmatch(token)
        ]
        if None in specials or not ordinary:
            raise InputError(
                f"--tokenizer {location} needs a vocabulary with CLS, SEP and MASK tokens. Use a "
                "BERT-like one, such as google-bert/bert-base-cased."
            )
        first, separator, mask = specials
        v_range = min(ordinary), max(ordinary) + 1
        self.vocabulary = Vocabulary(CLS=first, SEP=separator, MASK=mask, v_range=v_range)
        self._pieces = lru_cache(_WORDS_REMEMBERED)(self._encode_word)

    def encode(self, text: str) -> list[int]:
        return [token for word in text.split() for token in self._pieces(word)]

    def _encode_word(self, word: str) -> list[int]:
        return list(self._backend.encode(word, add_special_tokens=False, verbose=False))


def _load(location: str) -> Any:
    from transformers import AutoTokenizer  # slow, so a bad annotation file is refused first

    try:
        # A "[SEP]" that someone typed must stay text.
        return AutoTokenizer.from_pretrained(
            location, trust_remote_code=False, split_special_tokens=True
        )
    except Exception as error:  # the hub, the network and each parser raise their own kinds
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load --tokenizer {location} ({reason}). Give a Hugging Face name, such as "
            "google-bert/bert-base-cased, or the folder of a saved tokenizer."
        ) from None


def build_text_db(folder: Path, source: Path, texts: Iterable[Text], tokenizer: str) -> list[str]:
    """Returns a summary, in lines."""
    listed = _distinct(texts)
    if not listed:
        raise InputError(f"{source} holds no texts. Is it the right file?")
    encoder = Tokenizer(tokenizer)
    lengths = []
    unknown = 0

    def records() -> Iterator[tuple[str, dict[str, Any]]]:
        nonlocal unknown
        for text in listed:
            if not (tokens := encoder.encode(text.words)):
                raise InputError(f"{text.place}: {text.words!r:.60} has no tokens. Remove it.")
            lengths.append(len(tokens))
            unknown += tokens.count(encoder.unknown)
            yield text.id, {"sentence": text.words, "input_ids": tokens, **text.fields}

    write_text_db(folder, records(), encoder.vocabulary, encoder.name)
    return [
        f"wrote {len(listed):,} texts to {folder}; the first is of {listed[0].fields['img_fname']}",
        f"the longest has {max(lengths):,} tokens, and {unknown:,} of all {sum(lengths):,} are "
        f"unknown to {encoder.name}; the model needs vocab_size {encoder.size}",
        *_describe_labels(listed),
    ]


def _distinct(texts: Iterable[Text]) -> list[Text]:
    by_id: dict[str, Text] = {}
    for text in texts:
        if (first := by_id.setdefault(text.id, text)) is not text:
            raise InputError(
                f"{text.place} repeats the id {text.id!r} of {first.place}. Ids must be unique."
            )
    return list(by_id.values())


def _describe_labels(texts: list[Text]) -> Iterator[str]:
    targets = [target for text in texts if (target := text.fields.get("target")) is not None]
    if not targets:
        yield "none has a label, so the database is for inference, retrieval or pre-training"
    elif len(targets) < len(texts):
        yield f"{len(texts) - len(targets):,} have no label, so training will refuse this database"
    if empty := sum(isinstance(target, dict) and not target["labels"] for target in targets):
        yield f"{empty:,} have no answer among the known ones, so any prediction scores 0 on them"

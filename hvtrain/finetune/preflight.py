"""All that is read and checked before any weight is loaded, and the words that describe it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import transformers

from hvtrain.errors import InputError
from hvtrain.finetune.data.encoding import Encoder
from hvtrain.finetune.data.examples import Examples, Item, Tally, read_examples
from hvtrain.finetune.model import most_positions, opening_model, read_model_config
from hvtrain.finetune.options import FinetuneOptions

_SHOWN_CHARACTERS = 200  # of each part of the first example


@dataclass(frozen=True)
class Files:
    """The examples of train_file and of val_file."""

    train: Examples
    val: Examples | None

    def digests(self) -> dict[str, str | None]:
        digests: dict[str, str | None] = {"train_file": self.train.digest(), "val_file": None}
        if self.val is not None:
            digests["val_file"] = self.val.digest()
        return digests

    def divide(self, options: FinetuneOptions) -> tuple[Examples, Examples | None]:
        """Those to train on, and those held out."""
        if not options.val_fraction:
            return self.train, self.val
        training, held_out = self.train.split(options.val_fraction, options.seed)
        if not training:
            raise InputError(
                f"val_fraction leaves no row of {options.train_file} to train on. Lower it."
            )
        return training, held_out


def open_tokenizer(options: FinetuneOptions) -> Any:
    read_model_config(options)  # whose refusals say more
    with opening_model(options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            options.pretrained_model, trust_remote_code=options.trust_remote_code
        )
    # Where the files are missing, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(
            f"pretrained_model {options.pretrained_model} has no tokenizer. Save the model's own "
            "into that folder, with tokenizer.save_pretrained."
        )
    return tokenizer


def padding_id(tokenizer: Any) -> int:
    """Any token of the model's will do, since it is masked. A pad token may have been added."""
    return tokenizer.eos_token_id or 0


def read_files(options: FinetuneOptions, tokenizer: Any) -> tuple[Files, list[str]]:
    """The examples, and lines that say what became of the rows."""
    encoder = Encoder(tokenizer, options)
    config = read_model_config(options)
    lines: list[str] = []

    def read(name: str) -> Examples:
        examples, tally = read_examples(Path(name), encoder, options)
        _require_fit(examples, tally, config, options)
        lines.extend(_describe_file(examples, tally, options))
        return examples

    assert options.train_file is not None
    train = read(options.train_file)
    lines.append(f"first example, with «what is learnt»: {_show(train[0][:1], tokenizer)}")
    val = None
    if options.val_file is not None:
        val = read(options.val_file)
    return Files(train, val), lines


def total_steps(options: FinetuneOptions, examples: int) -> int:
    """One epoch, unless the config sets a limit. Of two limits, the first holds."""
    in_epoch = math.ceil(examples / options.batch_size)
    if options.epochs is None:
        return options.num_train_steps or in_epoch
    steps = options.epochs * in_epoch
    return min(steps, options.num_train_steps or steps)


def describe_training(options: FinetuneOptions, files: Files) -> Iterator[str]:
    training, held_out = files.divide(options)
    steps = total_steps(options, len(training))
    yield (
        f"{steps:,} updates of {options.batch_size:,} examples, out of {len(training):,}, at a "
        f"learning rate of {options.peak_learning_rate:g}"
    )
    if held_out is None:
        yield "no examples are held out; for a held-out loss, set val_file or val_fraction"
    else:
        yield f"{len(held_out):,} examples are held out"


def _require_fit(examples: Examples, tally: Tally, config: Any, options: FinetuneOptions) -> None:
    positions = most_positions(config)
    longest = min(tally.longest, options.max_length)
    if longest > positions:
        raise InputError(
            f"{tally.path} has an example of {longest:,} tokens, and {options.pretrained_model} "
            f"takes {positions:,}. Set max_length to {positions} or less."
        )
    words = getattr(config.get_text_config(), "vocab_size", math.inf)
    if (highest := int(examples.store.ids.max())) >= words:
        raise InputError(
            f"{tally.path} has token {highest:,}, and {options.pretrained_model} knows only "
            f"{words:,}. Resize the model's embeddings to its tokenizer, and save it again."
        )


def _describe_file(examples: Examples, tally: Tally, options: FinetuneOptions) -> Iterator[str]:
    store = examples.store
    yield (
        f"{tally.path}: {tally.rows:,} rows of {tally.columns.form} give {len(examples):,} "
        f"examples, with {len(store.ids):,} tokens, of which {int(store.is_label.sum()):,} are "
        "labels"
    )
    if tally.columns.ignored:
        yield f"{tally.path}: the columns {tally.columns.ignored!r:.200} are not used"
    limit = f"max_length, {options.max_length:,} tokens"
    if tally.cut:
        yield (
            f"{tally.cut:,} example(s) are cut at {limit}; the longest has {tally.longest:,}. "
            f"The first is {tally.first_cut}"
        )
    if tally.unlabelled:
        yield (
            f"{tally.unlabelled:,} example(s) have no label within {limit}, and are left out. "
            f"The first is {tally.first_unlabelled}"
        )


def _show(item: Item, tokenizer: Any) -> str:
    [(ids, is_label)] = item
    parts = []
    pairs = zip(ids.tolist(), is_label.tolist(), strict=True)
    for is_learnt, run in groupby(pairs, key=lambda pair: pair[1]):
        text = shortened(tokenizer.decode([token for token, _ in run]))
        if is_learnt:
            text = f"«{text}»"
        parts.append(text)
    return repr("".join(parts[:4]))


def shortened(text: str) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]} ... {text[-half:]}"

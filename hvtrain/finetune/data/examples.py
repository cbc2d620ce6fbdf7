"""All the examples of a file, at five bytes a token, and batches of them."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hvtrain.comm.group import Group
from hvtrain.errors import InputError
from hvtrain.finetune.data.encoding import Encoder, Example, NoTemplateError, Tokens
from hvtrain.finetune.data.rows import Columns
from hvtrain.finetune.data.tables import Record, read_records
from hvtrain.finetune.options import FinetuneOptions
from hvtrain.pipeline.label_counts import IGNORED

_MOST_PROBLEMS = 10

Item = list[tuple[Tensor, Tensor]]  # each sequence of an example: its tokens, and which are labels


class Store(NamedTuple):
    ids: Tensor  # of all sequences, end to end
    is_label: Tensor
    bounds: Tensor  # where each sequence begins, and where the last ends
    rows: Tensor  # for each example, the number of the row that it came from


class Examples:
    """A map-style data set."""

    def __init__(self, store: Store, chosen: Tensor | None = None) -> None:
        self.store = store
        self._width = (len(store.bounds) - 1) // len(store.rows)
        if chosen is None:
            chosen = torch.arange(len(store.rows))
        self._chosen = chosen

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> Item:
        store = self.store
        first = int(self._chosen[index]) * self._width
        bounds = store.bounds[first : first + self._width + 1].tolist()
        parts = [slice(start, end) for start, end in pairwise(bounds)]
        return [(store.ids[part].long(), store.is_label[part].clone()) for part in parts]

    def split(self, fraction: float, seed: int) -> tuple["Examples", "Examples"]:
        """The rest, and that share of the rows. The turns of one chat stay on one side."""
        rows = self.store.rows.unique()
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        count = max(1, round(fraction * len(rows)))
        is_held_out = torch.isin(self.store.rows, rows[order[:count]])
        return (
            Examples(self.store, self._chosen[~is_held_out]),
            Examples(self.store, self._chosen[is_held_out]),
        )

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in (self.store.ids, self.store.is_label, self.store.bounds):
            digest.update(tensor.numpy().data)
        return digest.hexdigest()


@dataclass
class Tally:
    """What became of a file's rows."""

    path: Path
    columns: Columns
    rows: int = 0
    cut: int = 0  # examples
    first_cut: str = ""
    unlabelled: int = 0
    first_unlabelled: str = ""
    longest: int = 0  # tokens, before the cut


def read_examples(path: Path, encoder: Encoder, options: FinetuneOptions) -> tuple[Examples, Tally]:
    records = read_records(path)
    first = next(records, None)
    if first is None:
        raise InputError(f"{path} has no rows. Is it the right file?")
    tally = Tally(path, Columns(first, options))
    ids = array("i")
    is_label = array("b")
    bounds = array("q", [0])
    rows = array("q")
    for place, example in _encode_all(chain([first], records), encoder, tally):
        kept = _cut(example, options.max_length, place, tally)
        if kept:
            rows.append(tally.rows)
        for tokens in kept:
            ids.extend(tokens.ids)
            is_label.extend(tokens.is_label)
            bounds.append(len(ids))
    if not rows:
        raise InputError(
            f"{path} leaves nothing to learn within max_length, {options.max_length:,} tokens. "
            f"Its longest example has {tally.longest:,}. Raise max_length, or check the file."
        )
    store = Store(
        torch.frombuffer(ids, dtype=torch.int32),
        torch.frombuffer(is_label, dtype=torch.bool),
        torch.frombuffer(bounds, dtype=torch.int64),
        torch.frombuffer(rows, dtype=torch.int64),
    )
    return Examples(store), tally


def _encode_all(
    records: Iterator[Record], encoder: Encoder, tally: Tally
) -> Iterator[tuple[str, Example]]:
    """Several bad rows are refused together, to spare the user a run for each."""
    problems = []
    for record in records:
        place, _ = record
        tally.rows += 1
        try:
            examples = encoder.encode(tally.columns.form, tally.columns.read(record), place)
        except NoTemplateError:
            raise
        except InputError as error:
            problems.append(str(error))
            if len(problems) == _MOST_PROBLEMS:
                problems.append("The rest of the file was not read.")
                break
            continue
        for example in examples:
            yield place, example
    if problems:
        raise InputError("\n".join(problems))


def _cut(example: Example, length: int, place: str, tally: Tally) -> Example:
    """It is empty if nothing is left to learn."""
    longest = max(len(tokens.ids) for tokens in example)
    tally.longest = max(tally.longest, longest)
    kept = [Tokens(tokens.ids[:length], tokens.is_label[:length]) for tokens in example]
    if not all(any(tokens.is_label) for tokens in kept):
        tally.unlabelled += 1
        tally.first_unlabelled = tally.first_unlabelled or place
        return []
    if longest > length:
        tally.cut += 1
        tally.first_cut = tally.first_cut or place
    return kept


def from_first_rank(examples: Examples | None, world: Group) -> Examples | None:
    """Rank 0's examples, which are a whole file's. Every rank calls this."""
    sizes = None
    if examples is not None:
        sizes = [len(tensor) for tensor in examples.store]
    sizes = world.gather(sizes)[0]
    if sizes is None:
        return None
    if examples is None:
        dtypes = (torch.int32, torch.bool, torch.int64, torch.int64)
        pairs = zip(sizes, dtypes, strict=True)
        examples = Examples(Store(*(torch.empty(size, dtype=dtype) for size, dtype in pairs)))
    world.broadcast(examples.store, root=0)
    return examples


def collate(items: Sequence[Item], pad_id: int) -> dict[str, Tensor]:
    """A causal model's arguments or, for pairs, those of `Preference`."""
    sequences = [sequence for item in items for sequence in item]
    ids = pad_sequence([ids for ids, _ in sequences], batch_first=True, padding_value=pad_id)
    mask = pad_sequence([torch.ones_like(ids) for ids, _ in sequences], batch_first=True)
    is_label = pad_sequence([is_label for _, is_label in sequences], batch_first=True)
    if len(sequences) == len(items):
        labels = ids.masked_fill(~is_label, IGNORED)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}
    batch = {"input_ids": ids, "attention_mask": mask, "answer_mask": is_label.long()}
    return {name: tensor.unflatten(0, (-1, 2)) for name, tensor in batch.items()}

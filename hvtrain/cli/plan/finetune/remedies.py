"""What would make a fine-tune fit. Each remedy has been planned, and is enough on its own."""

import math
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

from hvtrain.cli.plan.finetune.layouts import Cards, Skeleton
from hvtrain.cli.plan.finetune.search import (
    LAYOUT_KEYS,
    can_fit,
    changed,
    is_set,
    quickest,
    smallest,
)
from hvtrain.finetune.options import FinetuneOptions
from hvtrain.pipeline.defaults import USABLE

GIB = 2**30
_USUAL_LORA_RANK = 16
_SHORTEST = 128  # tokens; no shorter max_length is suggested
_DOUBLINGS = 7  # of the number of GPUs
_ATTEMPTS = 3  # at a size of card, which changes the split


class Remedy(NamedTuple):
    keys: dict[str, Any]  # of the config, to change
    cards: Cards


def remedies(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> Iterator[Remedy]:
    for find in (_other_layout, _more_cards, _larger_cards, _shorter_examples, _adapters):
        if remedy := find(skeleton, options, cards):
            yield remedy


def _other_layout(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> Remedy | None:
    keys = [key for key in (*LAYOUT_KEYS, "pipeline_split") if is_set(options, key)]
    if not keys:
        return None
    others = {key: getattr(options, key) for key in options.model_fields_set.difference(keys)}
    found = quickest(skeleton, FinetuneOptions.model_construct(**others), cards)
    if found is None:
        return None
    chosen = {key: getattr(found.options, key) for key in keys}
    return Remedy({key: chosen[key] for key in keys if chosen[key] != getattr(options, key)}, cards)


def _more_cards(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> Remedy | None:
    for doublings in range(1, _DOUBLINGS + 1):
        more = cards._replace(number=cards.number * 2**doublings)
        if can_fit(skeleton, options, more):
            return Remedy({}, more)
    return None


def _larger_cards(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> Remedy | None:
    for _ in range(_ATTEMPTS):
        needed = smallest(skeleton, options, cards).most_bytes / USABLE
        cards = cards._replace(memory=GIB * math.ceil(needed / GIB))
        if can_fit(skeleton, options, cards):
            return Remedy({}, cards)
    return None


def _shorter_examples(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> Remedy | None:
    if not can_fit(skeleton, changed(options, max_length=_SHORTEST), cards):
        return None
    # By bisection of its power of two.
    fitting = _SHORTEST.bit_length() - 1
    too_long = (options.max_length - 1).bit_length()
    while too_long - fitting > 1:
        middle = (fitting + too_long) // 2
        if can_fit(skeleton, changed(options, max_length=2**middle), cards):
            fitting = middle
        else:
            too_long = middle
    return Remedy({"max_length": 2**fitting}, cards)


def _adapters(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> Remedy | None:
    """A model with adapters is slow to build, so only where its weights alone would fit."""
    room = cards.number * cards.usable
    keys: dict[str, Any] = {}
    if options.lora_rank is None:
        keys["lora_rank"] = _USUAL_LORA_RANK
        if skeleton.policy_bytes < room and _fits_anew(changed(options, **keys), cards):
            return Remedy(keys, cards)
    if not options.load_in_4bit and options.tensor_parallel == 1 and find_spec("bitsandbytes"):
        keys["load_in_4bit"] = True
        if skeleton.policy_weights / 2 < room and _fits_anew(changed(options, **keys), cards):
            return Remedy(keys, cards)
    return None


def _fits_anew(options: FinetuneOptions, cards: Cards) -> bool:
    return can_fit(Skeleton(options), options, cards)

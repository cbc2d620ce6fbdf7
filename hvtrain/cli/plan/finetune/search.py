"""The quickest layout that fits the GPUs.

A key that the config or a flag sets is kept. The others of `LAYOUT_KEYS` are chosen.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from hvtrain.cli.plan.finetune.layouts import Cards, Estimate, Skeleton
from hvtrain.errors import InputError
from hvtrain.finetune.options import FinetuneOptions

LAYOUT_KEYS = (
    "pipeline_stages",
    "pipeline_microbatches",
    "pipeline_schedule",
    "pipeline_recompute",
    "gradient_checkpointing",
    "shard_optimizer",
    "offload_optimizer",
)
# So that a default stands unless something else is clearly quicker. Doubling the stages counts too.
_COST_OF_A_FLAG = 1.03


def quickest(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> Estimate | None:
    """Offloading comes last, since nothing tells how quick the host is."""
    for offloads in _choices(options, "offload_optimizer", [False, True]):
        wanted = changed(options, offload_optimizer=offloads)
        ranked: list[tuple[float, Estimate]] = []
        for lean in _leanest(skeleton, wanted, cards):
            if lean.may_fit():  # or no layout with these stages does
                stages = lean.options.pipeline_stages
                ranked += _variants(skeleton, changed(wanted, pipeline_stages=stages), cards)
        for _, estimate in sorted(ranked, key=lambda pair: pair[0]):
            if estimate.fits() and (exact := replace(estimate, is_rough=False)).fits():
                return exact
    return None


def smallest(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> Estimate:
    """The layout that needs the least memory."""
    return min(_leanest(skeleton, options, cards), key=lambda estimate: estimate.least_bytes)


def can_fit(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> bool:
    if skeleton.stored_bytes > cards.number * cards.usable:
        return False
    return any(estimate.fits() for estimate in _leanest(skeleton, options, cards))


def changed(options: FinetuneOptions, **keys: Any) -> FinetuneOptions:
    """These keys then count as set."""
    return options.model_copy(update=keys)


def is_set(options: FinetuneOptions, key: str) -> bool:
    return key in options.model_fields_set and getattr(options, key) is not None


def _choices(options: FinetuneOptions, key: str, free: list[Any]) -> list[Any]:
    """`free` goes from the default to what takes the least memory."""
    if is_set(options, key):
        return [getattr(options, key)]
    return free


def _stage_counts(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> list[int]:
    ranks = options.tensor_parallel
    if cards.number % ranks:
        raise InputError(
            f"tensor_parallel is {ranks}, so --gpus must be a multiple of that, not {cards.number}."
        )
    free = [n for n in range(1, skeleton.layers + 1) if cards.number % (n * ranks) == 0]
    counts = _choices(options, "pipeline_stages", free)
    if cards.number % (counts[0] * ranks):
        multiple = "that" if ranks == 1 else f"that times tensor_parallel, {counts[0] * ranks}"
        raise InputError(
            f"pipeline_stages is {counts[0]}, so --gpus must be a multiple of {multiple}, not "
            f"{cards.number}. Change one, or leave pipeline_stages out for the plan to choose."
        )
    return counts


def _table(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> dict[str, list[Any]]:
    """The choices for each key, once the number of stages is set."""
    stages = options.pipeline_stages
    replicas = cards.number // options.ranks_of_a_replica
    examples = math.ceil(options.batch_size / replicas)
    sizes = [2**power for power in reversed(range(examples.bit_length()))]
    free: dict[str, list[Any]] = {
        "pipeline_microbatches": [None, *(math.ceil(examples / size) for size in sizes)],
        "pipeline_schedule": [None],
        "pipeline_recompute": [False],
        "gradient_checkpointing": [False],
        "shard_optimizer": [False],
        "offload_optimizer": [False, True],
    }
    is_refused = is_set(options, "gradient_checkpointing") and not options.gradient_checkpointing
    # For the same work, recomputing layer by layer takes less memory than a whole stage at once.
    if skeleton.can_checkpoint and not is_refused:
        free["gradient_checkpointing"].append(True)
    elif stages > 1:  # a lone stage recomputes all that it would have kept
        free["pipeline_recompute"].append(True)
    if stages > 1 and options.task != "dpo":  # which takes laps, and they have their own schedule
        free["pipeline_schedule"].append("1f1b")
    if replicas > 1:
        free["shard_optimizer"].append(True)
    return {key: _choices(options, key, values) for key, values in free.items()}


def _leanest(skeleton: Skeleton, options: FinetuneOptions, cards: Cards) -> Iterator[Estimate]:
    """For each number of stages, the most first."""
    for stages in reversed(_stage_counts(skeleton, options, cards)):
        wanted = changed(options, pipeline_stages=stages)
        last = {key: values[-1] for key, values in _table(skeleton, wanted, cards).items()}
        yield Estimate(skeleton, changed(wanted, **last), cards)


def _variants(
    skeleton: Skeleton, options: FinetuneOptions, cards: Cards
) -> Iterator[tuple[float, Estimate]]:
    """Each with its cost in time."""
    table = _table(skeleton, options, cards)
    sharding = table.pop("shard_optimizer")
    for values in product(*table.values()):
        estimate = Estimate(
            skeleton, changed(options, **dict(zip(table, values, strict=True))), cards
        )
        for shards in sharding:  # which takes next to no time
            flags = sum(map(bool, (*values, shards))) + math.log2(options.pipeline_stages)
            variant = replace(estimate, options=changed(estimate.options, shard_optimizer=shards))
            yield estimate.duration * _COST_OF_A_FLAG**flags, variant

"""Open a run's data and try a batch of each source, so that bad input costs no GPU time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvtrain.errors import InputError
from hvtrain.uniter.commands.runner import evaluation_orders
from hvtrain.uniter.data.loader import UpdateLoader
from hvtrain.uniter.data.prefetch import Assembler, Order
from hvtrain.uniter.data.source import Source
from hvtrain.uniter.tasks.base import Task

_MICROBATCHES_PER_STAGE = 4  # keeps the bubble under a fifth of a step


@dataclass(frozen=True)
class RunData:
    loader: UpdateLoader
    validation: list[Source]
    final: list[Source]
    epoch_batches: list[int]  # for each training source, on this replica
    batch_examples: float  # in an average batch


def update_shape(task: Task[Any]) -> tuple[int, float, int]:
    """The batches in an update, the weight of each, and the micro-batches each is cut into."""
    options, stages = task.options, task.options.pipeline_stages
    batches, weight = task.accumulation
    if options.keep_effective_batch:
        # The replicas that became stages were averaged over, where accumulation steps are summed.
        batches, weight = batches * stages, weight / stages
    wanted = options.pipeline_microbatches or (stages > 1) * stages * _MICROBATCHES_PER_STAGE
    return batches, weight, task.fixed_pieces or max(1, -(-wanted // batches))


def describe_update(task: Task[Any], replicas: int) -> list[str]:
    options = task.options
    batches, _, pieces = update_shape(task)
    size = options.train_batch_size * batches // task.accumulation[0] * replicas
    size *= 1 if task.fixed_pieces else options.gradient_accumulation_steps
    lines = [
        f"effective batch: {size:,} {task.batch_unit} an update, from {replicas} replica(s) of "
        f"{options.pipeline_stages} stage(s), each running {batches * pieces} micro-batch(es)"
    ]
    if options.pipeline_stages > 1 and not options.keep_effective_batch:
        lines.append(
            f"the same GPUs without stages would give {size * options.pipeline_stages:,}; "
            "add --keep_effective_batch to keep that"
        )
    return lines


def open_data(task: Task[Any]) -> RunData:
    options = task.options
    batches, weight, pieces = update_shape(task)
    sources = task.training_sources()
    assembler = Assembler(sources, task.sizes, pieces, options.n_workers, options.pin_mem)
    loader = UpdateLoader(assembler, options.seed, task.databases.shard.replica, batches, weight)
    epoch_batches, sizes = [], []
    for number, source in enumerate(sources):
        orders = loader.epoch(number, 0)
        _try(task, source, orders)
        epoch_batches.append(len(orders))
        sizes.append(sum(len(order.keys) for order in orders) / len(orders))
    validation, final = task.validation_sources(), task.final_sources()
    try_evaluation(task, [*validation, *final])
    average = np.average(sizes, weights=[source.share for source in sources])
    return RunData(loader, validation, final, epoch_batches, float(average))


def try_evaluation(task: Task[Any], sources: Sequence[Source]) -> None:
    for source in sources:
        if not any(part.corpus.size for part in source.examples.parts):
            raise InputError(f"{source.examples} holds no examples. Check the path.")
        _try(task, source, evaluation_orders(source, task.options.seed))


def _try(task: Task[Any], source: Source, orders: Sequence[Order]) -> None:
    for order in orders[:1]:
        source.assemble(order.keys, np.random.default_rng(order.seed), len(order.keys), task.sizes)


def describe_data(task: Task[Any], data: RunData) -> list[str]:
    lines = [
        f"{corpus.texts.folder}: {corpus.size:,} examples"
        + f", after dropping {corpus.dropped:,} for max_txt_len" * bool(corpus.dropped)
        for corpus in task.databases.corpora.values()
    ]
    for source, batches in zip(data.loader.assembler.sources, data.epoch_batches, strict=True):
        lines.append(f"an epoch of {source.name or 'training'} has {batches:,} batches a replica")
    examples = data.batch_examples * data.loader.batches * task.databases.shard.replicas
    return [*dict.fromkeys(lines), f"an update has about {examples:,.0f} examples"]

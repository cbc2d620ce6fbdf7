"""Open a run's data and try a batch of each source, so that bad input costs no GPU time."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import hvtrain
from hvtrain.errors import InputError
from hvtrain.uniter.data.loader import UpdateLoader, UpdateShape
from hvtrain.uniter.data.prefetch import Assembler
from hvtrain.uniter.data.sampler import Cut
from hvtrain.uniter.data.source import Draw, Source
from hvtrain.uniter.tasks.base import Task

_MICROBATCHES_PER_STAGE = 4  # keeps the bubble under a fifth of a step
_SHARE_FOR_ACTIVATIONS = 0.5


@dataclass(frozen=True)
class RunData:
    loader: UpdateLoader
    validation: list[Source]
    final: list[Source]
    epoch_batches: list[int]  # for each training source, on this replica
    batch_examples: float  # in an average batch


def device_memory(job: "hvtrain.Job") -> float:
    """The least that any rank has. The total, since what is free would differ after a resume."""
    # The cut depends on it, and a replica's stages must all cut alike.
    ranks_a_host = 1 + max(job.gather(job.local_rank))
    if torch.cuda.is_available():
        return min(job.gather(torch.cuda.get_device_properties().total_memory))
    return min(job.gather(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))) / ranks_a_host


def update_shape(task: Task[Any], memory: float = math.inf) -> UpdateShape:
    options = task.options
    sizes = task.sizes
    stages = task.options.pipeline_stages
    batches, weight = task.accumulation
    if options.keep_effective_batch:
        # The replicas that became stages were averaged over, where accumulation steps are summed.
        batches *= stages
        weight /= stages
    if options.pipeline_microbatches:
        wanted = options.pipeline_microbatches
    elif stages > 1:
        wanted = stages * _MICROBATCHES_PER_STAGE
    else:
        wanted = 1
    if not options.join_batches:
        pieces = 2 if task.selects else math.ceil(wanted / batches)  # of two anchors, or of any
        return UpdateShape(batches, weight, joined=False, cut=Cut(pieces))
    # A GPU that proves too small raises an error, and the cut gets finer. A host kills the process.
    kept = sizes.num_hidden_layers * (12 * sizes.hidden_size + 2 * sizes.intermediate_size)
    value_bytes = 4 if options.precision == "O0" else 2
    room = _SHARE_FOR_ACTIVATIONS * memory / (kept * value_bytes)
    return UpdateShape(batches, weight, joined=True, cut=Cut(wanted, room))


def describe_update(task: Task[Any], replicas: int) -> list[str]:
    options = task.options
    shape = update_shape(task)
    size = options.train_batch_size * shape.batches // task.accumulation[0] * replicas
    if not task.selects:
        size *= options.gradient_accumulation_steps
    line = (
        f"effective batch: {size:,} {task.batch_unit} an update, from {replicas} replica(s) of "
        f"{options.pipeline_stages} stage(s), each running {shape.microbatches} micro-batch(es)"
    )
    if shape.microbatches < shape.batches:
        line += " if memory allows"
    lines = [line]
    if options.pipeline_stages > 1 and not options.keep_effective_batch:
        lines.append(
            f"the same GPUs without stages would give {size * options.pipeline_stages:,}; "
            "add --keep_effective_batch to keep that"
        )
    return lines


def open_data(task: Task[Any], memory: float = math.inf) -> RunData:
    sources = task.training_sources()
    validation = task.validation_sources()
    final = task.final_sources()
    assembler = make_assembler(task, [*sources, *validation, *final])
    replica = task.databases.shard.replica
    shape = update_shape(task, memory)
    loader = UpdateLoader(assembler, len(sources), task.options.seed, replica, shape)
    epoch_batches = []
    sizes = []
    for number, source in enumerate(sources):
        draws = loader.epoch(number, 0)
        _try(task, source, draws)
        epoch_batches.append(len(draws))
        sizes.append(sum(len(draw.keys) for draw in draws) / len(draws))
    try_evaluation(task, [*validation, *final])
    average = np.average(sizes, weights=[source.share for source in sources])
    return RunData(loader, validation, final, epoch_batches, float(average))


def make_assembler(task: Task[Any], sources: Sequence[Source]) -> Assembler:
    return Assembler(sources, task.sizes, task.options.n_workers, task.options.pin_mem)


def try_evaluation(task: Task[Any], sources: Sequence[Source]) -> None:
    for source in sources:
        if not any(part.corpus.size for part in source.examples.parts):
            raise InputError(f"{source.examples} holds no examples. Check the path.")
        _try(task, source, source.epoch([task.options.seed]))


def _try(task: Task[Any], source: Source, draws: Sequence[Draw]) -> None:
    if draws:
        source.assemble([draws[0]], task.sizes, Cut(len(draws[0].keys)))


def describe_data(task: Task[Any], data: RunData) -> list[str]:
    lines = []
    for corpus in task.databases.corpora.values():
        line = f"{corpus.texts.folder}: {corpus.size:,} examples"
        if corpus.dropped:
            line += f", after dropping {corpus.dropped:,} for max_txt_len"
        lines.append(line)
    for source, batches in zip(data.loader.sources, data.epoch_batches, strict=True):
        lines.append(f"an epoch of {source.name or 'training'} has {batches:,} batches a replica")
    examples = data.batch_examples * data.loader.shape.batches * task.databases.shard.replicas
    return [*dict.fromkeys(lines), f"an update has about {examples:,.0f} examples"]

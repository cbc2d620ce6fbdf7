"""A task's model in a pipeline, and passes over data that do not train it."""

import ctypes
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

import hvtrain
from hvtrain.errors import InputError, PeerAbortedError
from hvtrain.uniter.commands.ranks import collect
from hvtrain.uniter.config.options import Options
from hvtrain.uniter.data.batch import Microbatch
from hvtrain.uniter.data.prefetch import Assembler, Order
from hvtrain.uniter.data.source import Source, Target
from hvtrain.uniter.model.network import UniterModel
from hvtrain.uniter.tasks.base import Outcome

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, as CUDA's allocator does. A joined update's tensors would
    otherwise be mapped and zeroed afresh, which is a quarter of its time on a CPU."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def build_pipeline(model: UniterModel, options: Options) -> "hvtrain.Pipeline":
    is_in_process = options.pipeline_executor == "in-process"
    return hvtrain.Pipeline(
        model,
        stages=options.pipeline_stages if is_in_process else None,
        split=options.pipeline_split,
        schedule=options.pipeline_schedule,
        recompute=options.pipeline_recompute,
    )


def score(job: "hvtrain.Job", pipe: "hvtrain.Pipeline", microbatches: list[Microbatch]) -> Tensor:
    """The head's output without dropout or gradients, on every rank of this replica."""
    failure: Exception | None = None
    try:
        output = pipe.eval()(hvtrain.Microbatches([(m.inputs, None) for m in microbatches]))
    except Exception as error:
        failure = error
    pipe.train()
    # A stage that has done its part would otherwise wait for the output for ever.
    if (job.stages > 1 and any(job.gather(failure is not None))) or failure:
        raise failure or PeerAbortedError()
    if output is not None:
        output = output.float().cpu()
    return job.share(output)  # only the last stage has it, and all must choose the same examples


def evaluate(
    job: "hvtrain.Job",
    trainer: "hvtrain.Trainer",
    options: Options,
    assembler: Assembler,
    source: Source,
) -> Outcome:
    predictions: dict[str, np.ndarray] = {}

    def measure(output: Any, target: Target) -> dict[str, Tensor | int]:
        if (vectors := source.objective.predict(output, target)) is not None:
            predictions.update(zip(target["ids"], (v.numpy().copy() for v in vectors), strict=True))
        return source.objective.measure(output, target) | {"examples": len(target["ids"])}

    problems: list[InputError] = []

    def groups() -> Iterator["hvtrain.Microbatches"]:
        try:
            yield from _groups(options, assembler, source)
        except InputError as error:
            problems.append(error)  # the other replicas will be waiting for this one's totals

    sums = dict(trainer.evaluate(groups(), measure))
    with job.mesh.world.together():  # one replica's bad record ends every rank
        if problems:
            raise problems[0]
    examples = sums.pop("examples", 0)
    count = sums.pop("count", 0)
    means = {}
    if count:
        means = {name: total / count for name, total in sums.items()}
    return Outcome(source, int(examples), means, collect(job, predictions))


def _groups(
    options: Options, assembler: Assembler, source: Source
) -> Iterator["hvtrain.Microbatches"]:
    """Whole batches serve as micro-batches, enough at a time to keep the stages busy."""
    group = 2 * options.pipeline_stages
    number = assembler.sources.index(source)
    # One seed for every validation, so that scores differ only by the model.
    orders = [Order(number, [draw]) for draw in source.epoch([options.seed])]
    ready = assembler.stream(orders, ahead=2 * group)
    while batches := list(islice(ready, group)):
        yield hvtrain.Microbatches(microbatch for [microbatch] in batches)

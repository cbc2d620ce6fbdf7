"""The words in which the plan of a fine-tune is given."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hvtrain.cli.plan.finetune.layouts import Cards, Estimate
from hvtrain.cli.plan.finetune.remedies import GIB, Remedy
from hvtrain.cli.plan.finetune.search import LAYOUT_KEYS, is_set
from hvtrain.cli.plan.table import as_size, as_table
from hvtrain.finetune.options import FinetuneOptions
from hvtrain.pipeline.defaults import USABLE

ASSUMPTION = "a stage's time goes with its floating-point operations"


def describe(estimate: Estimate) -> Iterator[str]:
    options = estimate.options
    layout = f"{estimate.replicas} replica(s) of {options.pipeline_stages} stage(s)"
    if options.tensor_parallel > 1:
        layout += f" on {options.tensor_parallel} tensor ranks each"
    if options.pipeline_stages > 1:
        layout += f", schedule {estimate.layout.schedule.name}"
    if estimate.layout.stages > options.pipeline_stages:
        layout += f" in {estimate.layout.stages // options.pipeline_stages} laps"
    yield f"Layout: {layout}, in {options.precision(has_bfloat16=True)}"
    yield from estimate.skeleton.divided.description
    yield (
        f"A replica's step: {estimate.microbatches} micro-batch(es) of {estimate.examples} "
        f"example(s), each of {options.max_length:,} tokens"
    )
    yield ""
    yield from as_table(list(_rows(estimate)), "><>>>>>")
    yield ""
    cards = estimate.cards
    yield (
        f"The totals may reach {as_size(cards.usable)}, which is {USABLE:.0%} of a GPU. CUDA and "
        "NCCL need some of the rest."
    )
    if on_host := max(usage.on_host for usage in estimate.usages):
        yield (
            f"The optimizer needs up to {as_size(on_host)} of the host's memory for each GPU, and "
            "updates on the CPU, which is slow."
        )


def instructions(
    estimate: Estimate, bubble: float, given: FinetuneOptions, words: Sequence[str]
) -> Iterator[str]:
    """`words` are the plan's own arguments that `hvtrain train` takes too."""
    yield f"Expected bubble: {bubble:.1%} of the GPUs' time is idle."
    chosen = {key: getattr(estimate.options, key) for key in LAYOUT_KEYS if not is_set(given, key)}
    flags = as_flags({key: value for key, value in chosen.items() if value != getattr(given, key)})
    yield f"Flags to add: {shlex.join(flags) or 'none'}"
    command = ["hvtrain", "train", *words, *flags]
    if estimate.cards.number > 1:
        command = ["torchrun", "--nproc_per_node", str(estimate.cards.number), "-m", *command]
    yield f"On one host: {shlex.join(command)}"


def advice(remedies: Sequence[Remedy], cards: Cards) -> Iterator[str]:
    if not remedies:
        yield "No single change makes it fit. Try more and larger GPUs, with shorter examples."
        return
    yield "Any one of these makes it fit:"
    for keys, other in remedies:
        flags = as_flags(keys)
        if other.number != cards.number:
            flags += ["--gpus", str(other.number)]
        if other.memory != cards.memory:
            flags += ["--gpu_memory", f"{other.memory / GIB:g}"]
        yield f"  {shlex.join(flags)}"


def as_flags(keys: Mapping[str, Any]) -> list[str]:
    words = []
    for key, value in keys.items():
        words.append(f"--{key}")
        if value is None:
            words.append("null")
        elif value is False:
            words.append("false")
        elif value is not True:
            words.append(str(value))
    return words


def _rows(estimate: Estimate) -> Iterator[list[str]]:
    """With several laps, a GPU's row has all its stages."""
    yield ["stage", "begins at", "work", "weights", "state", "activations", "total"]
    layout = estimate.layout
    operations = [0] * layout.worker_count
    for stage, work in enumerate(estimate.work):
        operations[estimate.worker_of(stage)] += work.forward + work.backward
    starts = ["the inputs", *estimate.plan.partition.split]
    for worker, (weights, state, total, _) in enumerate(estimate.usages):
        share = f"{operations[worker] / sum(operations):.0%}"
        sizes = weights, state, total - weights - state, total
        yield [str(worker), starts[worker], share, *map(as_size, sizes)]

"""`hvtrain plan` for a fine-tune."""

from collections.abc import Sequence
from pathlib import Path

import torch

from hvtrain.cli.plan.finetune import wording
from hvtrain.cli.plan.finetune.layouts import Cards, Estimate, Skeleton
from hvtrain.cli.plan.finetune.remedies import GIB, remedies
from hvtrain.cli.plan.finetune.search import changed, quickest, smallest
from hvtrain.cli.terminal import say
from hvtrain.errors import InputError
from hvtrain.finetune.data.rows import with_task
from hvtrain.finetune.model import most_positions, read_model_config
from hvtrain.finetune.options import FinetuneOptions


def plan_finetune(
    options: FinetuneOptions, gpus: int | None, gpu_memory: float | None, words: Sequence[str]
) -> Estimate | None:
    """It prints the plan. None if nothing fits."""
    cards = _cards(gpus, gpu_memory)
    options = _completed(options)
    skeleton = Skeleton(options)
    say(skeleton.description)
    on_cards = f"{cards.number} GPU(s) of {cards.memory / GIB:.4g} GiB"
    if estimate := quickest(skeleton, options, cards):
        bubble = estimate.timeline.bubble
        say(
            f"It fits on {on_cards}.",
            *wording.describe(estimate),
            *wording.instructions(estimate, bubble, options, words),
        )
        return estimate
    say(
        f"It does not fit on {on_cards}. This needs the least memory:",
        *wording.describe(smallest(skeleton, options, cards)),
    )
    say(*wording.advice(list(remedies(skeleton, options, cards)), cards))
    return None


def _cards(gpus: int | None, gpu_memory: float | None) -> Cards:
    """By default, this machine's."""
    if gpus is not None and gpu_memory is not None:
        return Cards(gpus, gpu_memory * GIB)
    here = range(torch.cuda.device_count())
    if not here:
        raise InputError(
            "This machine has no GPU to plan for. Say what to plan for, as in "
            "--gpus 8 --gpu_memory 80."
        )
    if gpu_memory is not None:
        return Cards(len(here), gpu_memory * GIB)
    least = min(torch.cuda.get_device_properties(index).total_memory for index in here)
    return Cards(gpus or len(here), least)


def _completed(options: FinetuneOptions) -> FinetuneOptions:
    """With the task, and with the length of the longest example that training would take."""
    if options.train_file is not None and Path(options.train_file).exists():
        options = with_task(options)
    if options.task is None:
        say("Without train_file, the task is taken to be SFT. For DPO, add --task dpo.")
        options = changed(options, task="sft")
    longest = min(options.max_length, most_positions(read_model_config(options)))
    return changed(options, max_length=longest)

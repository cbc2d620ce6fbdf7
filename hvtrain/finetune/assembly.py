"""From a config to the job, the pipeline and the Trainer."""

import os
from functools import partial
from typing import Any

import torch
import transformers

import hvtrain
from hvtrain.finetune.model import make_trainable, model_options, opening_model
from hvtrain.finetune.options import FinetuneOptions
from hvtrain.finetune.preference import sample_pairs
from hvtrain.job import find_launcher

_SAMPLE_LENGTH = 16  # tokens


def join_job(options: FinetuneOptions) -> "hvtrain.Job":
    """Each stage has a rank of its own, unless there is only one, which then holds them all."""
    _, ranks = find_launcher(os.environ)
    if ranks == options.tensor_parallel == 1:
        return hvtrain.init()
    return hvtrain.init(stages=options.pipeline_stages, tensor_parallel=options.tensor_parallel)


def pipeline_options(options: FinetuneOptions, job: "hvtrain.Job") -> dict[str, Any]:
    chosen: dict[str, Any] = {
        "split": options.pipeline_split,
        "microbatches": options.pipeline_microbatches,
        "schedule": options.pipeline_schedule,
        "recompute": options.pipeline_recompute,
    }
    if options.task == "dpo":  # it shows, before the weights are loaded, that they are used twice
        chosen["sample"] = sample_pairs(min(options.max_length, _SAMPLE_LENGTH))
    if options.gradient_checkpointing and options.task != "dpo" and not options.pipeline_split:
        # The default might be zero-bubble, which cannot divide a checkpointed backward pass.
        chosen["schedule"] = options.pipeline_schedule or "1f1b"
    if job.stages == 1:
        chosen["stages"] = options.pipeline_stages
        # DPO makes two passes, and within one rank only this schedule divides each of them.
        if options.task == "dpo" and options.pipeline_stages > 1:
            chosen["schedule"] = options.pipeline_schedule or "interleaved"
    return chosen


def build_pipeline(
    options: FinetuneOptions, job: "hvtrain.Job", precision: str
) -> "hvtrain.Pipeline":
    torch.manual_seed(options.seed)  # for new adapters, and for the order of the examples
    with opening_model(options):
        return hvtrain.Pipeline.from_pretrained(
            transformers.AutoModelForCausalLM,
            options.pretrained_model,
            model_options=model_options(options, precision),
            prepare=partial(make_trainable, options=options),
            **pipeline_options(options, job),
        )


def build_trainer(
    pipe: "hvtrain.Pipeline", options: FinetuneOptions, precision: str, steps: int
) -> "hvtrain.Trainer":
    trained = [weight for weight in pipe.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in trained if weight.dim() > 1]},
        {"params": [weight for weight in trained if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(
        groups,
        lr=options.peak_learning_rate,
        betas=options.betas,
        weight_decay=options.weight_decay,
    )
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, options.warmup_steps, steps)
    grad_norm = None
    if options.grad_norm != -1:
        grad_norm = options.grad_norm
    return hvtrain.Trainer(
        pipe,
        optimizer,
        opt_level=precision,
        grad_norm=grad_norm,
        scheduler=scheduler,
        seed=options.seed,
        save_every=options.save_every or options.valid_steps,
        trace=options.trace,
        on_fault=options.on_fault,
        output_dir=options.output_dir,
        timeout=options.chosen_timeout,
        shard_optimizer=options.shard_optimizer,
        offload_optimizer=options.offload_optimizer,
    )

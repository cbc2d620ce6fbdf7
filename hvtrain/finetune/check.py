"""Find what would stop a fine-tune, on one process and without loading a weight."""

from collections.abc import Iterator

from hvtrain.finetune.data.rows import with_task
from hvtrain.finetune.model import (
    build_skeleton,
    describe_model,
    quieten_libraries,
    require_weights,
)
from hvtrain.finetune.options import FinetuneOptions
from hvtrain.finetune.preflight import describe_training, open_tokenizer, read_files
from hvtrain.finetune.run_folder import RunFolder
from hvtrain.pipeline.options import PipelineOptions, plan_split
from hvtrain.pipeline.partition.split_points import find_modules
from hvtrain.pipeline.slicing import plan_slices


def check(options: FinetuneOptions, with_data: bool = True) -> Iterator[str]:
    """Yield findings as they are made, and raise the first problem."""
    quieten_libraries()
    if with_data:
        options = with_task(options)
    skeleton = build_skeleton(options, options.precision(has_bfloat16=False))
    yield describe_model(skeleton, options)
    if options.pipeline_split is None:
        plan_split(skeleton, PipelineOptions(devices=["cpu"] * options.pipeline_stages))
    else:
        find_modules(skeleton, options.pipeline_split)
    if options.tensor_parallel > 1:
        plan = plan_slices(skeleton, None, None, options.pipeline_stages, options.tensor_parallel)
        yield plan.describe(skeleton)
    if not with_data:
        return
    require_weights(options)
    files, lines = read_files(options, open_tokenizer(options))
    yield from lines
    yield from describe_training(options, files)
    RunFolder(options).require_usable(files.digests())

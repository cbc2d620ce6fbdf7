"""The commands that take a config, be it a fine-tune's or UNITER's.

Each reads its settings before it imports torch, so refusals are quick.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hvtrain.cli.extras import require_extra
from hvtrain.cli.terminal import say
from hvtrain.config.flags import parse_flags, parse_mounts
from hvtrain.errors import InputError
from hvtrain.files import read_settings
from hvtrain.finetune.options import FinetuneOptions, is_finetune, parse_options
from hvtrain.monitoring import logs

if TYPE_CHECKING:
    from hvtrain.uniter.config.options import Options

# Which keys exist depends on the task, so the commands parse those flags themselves.
TAKES_CONFIG_KEYS = {"allow_extra_args": True, "ignore_unknown_options": True}
PIPELINE_FLAGS = """Pipeline flags, also valid as config keys:

--pipeline_stages N
--pipeline_microbatches N
--pipeline_schedule gpipe|1f1b|interleaved|zero-bubble|zbv
--pipeline_split MODULE...
--pipeline_recompute
--trace off|stage|module
--on_fault raise|skip
--timeout SECONDS

For UNITER only:

--pipeline_executor in-process|process
--keep_effective_batch
--join_batches true|false
--compile

docs/finetune.md and docs/uniter.md list every key."""

UNITER_MODULES = ("lmdb", "lz4", "msgpack", "tensorboard")
_FINETUNE_MODULES = ("transformers", "accelerate", "datasets", "peft", "tensorboard")

Config = Annotated[
    Path | None, typer.Option(help="A JSON config: a fine-tune's, or one of UNITER's.")
]
Mount = Annotated[
    list[str] | None,
    typer.Option(metavar="PREFIX=FOLDER", help="Remap paths, as in /txt=data/txt_db. Repeatable."),
]


def train(context: typer.Context, config: Config = None, mount: Mount = None) -> None:
    """Fine-tune a language model, or train UNITER. Any config key is also a flag."""
    options = options_of(context, config, mount)
    if isinstance(options, FinetuneOptions):
        options.require("train_file", "output_dir")
        from hvtrain.finetune.train import train as train_finetune

        train_finetune(options)
    else:
        from hvtrain.uniter.commands.train import train as train_uniter

        train_uniter(options)


def check(
    context: typer.Context,
    config: Config = None,
    mount: Mount = None,
    no_data: Annotated[bool, typer.Option("--no-data", help="Check the config alone.")] = False,
    replicas: Annotated[int, typer.Option(min=1, help="How many replicas will train.")] = 1,
) -> None:
    """Check a training config, its data and its model, without a GPU."""
    options = options_of(context, config, mount)
    if isinstance(options, FinetuneOptions):
        if not no_data:
            options.require("train_file", "output_dir")
        from hvtrain.finetune.check import check as check_finetune

        findings = check_finetune(options, with_data=not no_data)
    else:
        from hvtrain.uniter.commands.check import check as check_uniter

        findings = check_uniter(options, replicas, with_data=not no_data)
    for finding in findings:
        say(finding)
    if no_data:
        print("The config is valid.")
    else:
        print("The config and its data are ready to train.")


def options_of(
    context: typer.Context, config: Path | None, mount: list[str] | None
) -> "Options | FinetuneOptions":
    logs.log_to_terminal()
    flags = parse_flags(context.args)
    mounts = parse_mounts(mount or [])
    if config is None and not flags.keys() - {"task"}:
        raise InputError(
            "Name a config with --config FILE; examples/configs has one for each task."
        )
    in_file = {}
    if config is not None:
        in_file = read_settings(config)
    if is_finetune(in_file | flags):
        require_extra("finetune", *_FINETUNE_MODULES)
        options = parse_options(in_file, flags, config or "the command line", mounts)
        if options.load_in_4bit:
            require_extra("finetune", "bitsandbytes")
        return options
    require_extra("uniter", *UNITER_MODULES)
    from hvtrain.uniter.config import loading

    return loading.parse_options(in_file, flags, config, mounts)

"""The UNITER commands. Each reads its settings before it imports torch, so refusals are quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hvtrain.cli.extras import require_extra
from hvtrain.errors import InputError

if TYPE_CHECKING:
    from hvtrain.uniter.config.options import Options

# Which keys exist depends on the task, so the commands parse those flags themselves.
TAKES_CONFIG_KEYS = {"allow_extra_args": True, "ignore_unknown_options": True}
PIPELINE_FLAGS = """Pipeline flags, also valid as config keys:

--pipeline_stages N
--pipeline_executor in-process|process
--pipeline_microbatches N
--pipeline_schedule gpipe|1f1b|interleaved|zero-bubble|zbv
--pipeline_split MODULE...
--pipeline_recompute
--keep_effective_batch
--join_batches true|false
--compile
--trace off|stage|module
--on_fault raise|skip
--timeout SECONDS

docs/uniter.md lists every key."""

_UNITER_MODULES = ("pydantic", "lmdb", "lz4", "msgpack", "tensorboard")
_MODULES_OF_EXTRA = {"uniter": _UNITER_MODULES, "demo": (*_UNITER_MODULES, "sklearn")}

Config = Annotated[Path | None, typer.Option(help="A UNITER training config (JSON).")]
Mount = Annotated[
    list[str] | None,
    typer.Option(metavar="PREFIX=FOLDER", help="Remap paths, as in /txt=data/txt_db. Repeatable."),
]


def train(context: typer.Context, config: Config = None, mount: Mount = None) -> None:
    """Train a UNITER task. Any config key is also a flag, as in --learning_rate 5e-5."""
    options = options_of(context, config, mount)
    from hvtrain.uniter.commands.train import train

    train(options)


def check(
    context: typer.Context,
    config: Config = None,
    mount: Mount = None,
    no_data: Annotated[bool, typer.Option("--no-data", help="Check the config alone.")] = False,
    replicas: Annotated[int, typer.Option(min=1, help="How many replicas will train.")] = 1,
) -> None:
    """Check a training config, its databases and its checkpoint, without a GPU."""
    options = options_of(context, config, mount)
    from hvtrain.uniter.commands.check import check

    for finding in check(options, replicas, with_data=not no_data):
        print(finding, flush=True)
    if no_data:
        print("The config is valid.")
    else:
        print("The config and its data are ready to train.")


def infer(context: typer.Context, mount: Mount = None) -> None:
    """Predict with a trained UNITER model, and write the original's result files.

    Needs --txt_db DB --img_db DB --output_dir RUN --checkpoint STEP_OR_FILE.

    With --train_dir RUN, results go to --output_dir instead.

    Also takes --batch_size, --fp16, --compressed_db, --save_logits, --split,
    --task, --model_config, --train_config, --tmp_file and the pipeline flags
    of `hvtrain train`.
    """
    flags = _start(context, "uniter")
    from hvtrain.uniter.config.flags import parse_mounts
    from hvtrain.uniter.config.inference import load_inference

    inference = load_inference(flags, parse_mounts(mount or []))
    from hvtrain.uniter.commands.infer import infer

    infer(inference)


def demo(
    context: typer.Context,
    output_dir: Annotated[
        Path, typer.Option("--output_dir", "--output-dir", help="A new folder for data and run.")
    ],
) -> None:
    """Train a small UNITER, in two stages a rank, to read handwritten digits."""
    flags = _start(context, "demo")
    from hvtrain.uniter.commands.demo import demo

    demo(output_dir, flags)


def _start(context: typer.Context, extra: str) -> dict[str, Any]:
    require_extra(extra, *_MODULES_OF_EXTRA[extra])
    from hvtrain.uniter.config.flags import parse_flags
    from hvtrain.uniter.logs import log_to_terminal

    log_to_terminal()
    return parse_flags(context.args)


def options_of(context: typer.Context, config: Path | None, mount: list[str] | None) -> "Options":
    flags = _start(context, "uniter")
    if config is None and not flags.keys() - {"task"}:
        raise InputError(
            "Name a config with --config FILE; examples/configs has one for each task."
        )
    from hvtrain.uniter.config.flags import parse_mounts
    from hvtrain.uniter.config.loading import load_options

    return load_options(config, flags, parse_mounts(mount or []))

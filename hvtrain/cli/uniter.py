"""UNITER's own commands. Each reads its settings before it imports torch."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hvtrain.cli.configs import UNITER_MODULES, Mount
from hvtrain.cli.extras import require_extra
from hvtrain.config.flags import parse_flags, parse_mounts
from hvtrain.monitoring import logs

_MODULES_OF_EXTRA = {"uniter": UNITER_MODULES, "demo": (*UNITER_MODULES, "sklearn")}


def infer(context: typer.Context, mount: Mount = None) -> None:
    """Predict with a trained UNITER model, and write the original's result files.

    Needs --txt_db DB --img_db DB --output_dir RUN --checkpoint STEP_OR_FILE.

    With --train_dir RUN, results go to --output_dir instead.

    Also takes --batch_size, --fp16, --compressed_db, --save_logits, --split,
    --task, --model_config, --train_config, --tmp_file and the pipeline flags
    of `hvtrain train`.
    """
    flags = _start(context, "uniter")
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
    logs.log_to_terminal()
    return parse_flags(context.args)

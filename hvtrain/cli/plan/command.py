"""The command, and the words in which it gives a forecast."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hvtrain.cli.chrome_trace import TRACE_MARK, chrome_trace
from hvtrain.cli.configs import Config, Mount, options_of
from hvtrain.cli.outputs import write_own_file
from hvtrain.cli.plan.picture import draw
from hvtrain.cli.plan.table import as_size, as_table
from hvtrain.cli.terminal import say
from hvtrain.errors import InputError
from hvtrain.finetune.options import FinetuneOptions
from hvtrain.pipeline.schedule.timeline import Timeline

if TYPE_CHECKING:
    from hvtrain.cli.plan.forecast import Forecast
    from hvtrain.uniter.config.options import Options

EXIT_DOES_NOT_FIT = 1
_MOST_GPUS = 2**20
_GPU_MEMORY = (0.01, 2**14)  # GiB


def plan(
    context: typer.Context,
    config: Config = None,
    mount: Mount = None,
    timeline: Annotated[
        Path | None, typer.Option(help="Also write the schedule as a Chrome/Perfetto trace.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=_MOST_GPUS, help="For a fine-tune: how many GPUs.")
    ] = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option("--gpu_memory", "--gpu-memory", metavar="GIB", help="The memory of each."),
    ] = None,
) -> None:
    """Show a config's layout, each stage's memory and work, and the bubble, without a GPU."""
    options = options_of(context, config, mount)
    if not isinstance(options, FinetuneOptions):
        if gpus is not None or gpu_memory is not None:
            raise InputError(
                "--gpus and --gpu_memory are for a fine-tune. For UNITER, give --pipeline_stages "
                "and compare the totals with your GPUs."
            )
        _plan_uniter(options, timeline)
        return
    if gpu_memory is not None and not _GPU_MEMORY[0] <= gpu_memory <= _GPU_MEMORY[1]:
        raise InputError(f"--gpu_memory {gpu_memory:g} must be the GiB of one GPU, such as 80.")
    from hvtrain.cli.plan.finetune.command import plan_finetune
    from hvtrain.cli.plan.finetune.wording import ASSUMPTION

    estimate = plan_finetune(options, gpus, gpu_memory, _shared_words(context, config, mount))
    if estimate is None:
        raise typer.Exit(EXIT_DOES_NOT_FIT)
    if timeline is not None:
        _write_timeline(timeline, estimate.timeline, estimate.layout.schedule.name, ASSUMPTION)


def _shared_words(
    context: typer.Context, config: Path | None, mount: list[str] | None
) -> list[str]:
    """The arguments that `hvtrain train` takes too."""
    words = []
    if config is not None:
        words += ["--config", str(config)]
    for pair in mount or ():
        words += ["--mount", pair]
    return words + context.args


def _write_timeline(path: Path, timeline: Timeline, schedule: str, assumption: str) -> None:
    trace = chrome_trace(timeline, schedule, assumption)
    write_own_file(path, json.dumps(trace), TRACE_MARK, "--timeline")
    say(f"wrote {path}; open it in Perfetto or chrome://tracing")


def _plan_uniter(options: "Options", timeline: Path | None) -> None:
    from hvtrain.cli.plan.forecast import make_forecast

    forecast = make_forecast(options)
    say(
        f"{options.task} in {options.precision}: {len(forecast.stages)} stage(s) on "
        f"{forecast.timeline.workers} device(s), {forecast.microbatches} micro-batch(es) an "
        f"update, schedule {options.pipeline_schedule}",
        "",
        *_table(forecast),
        "",
        *_remarks(forecast),
        "",
        *draw(forecast.timeline),
    )
    if timeline is not None:
        _write_timeline(timeline, forecast.timeline, options.pipeline_schedule, forecast.assumption)


def _table(forecast: "Forecast") -> Iterator[str]:
    rows = [["stage", "device", "begins at", "parameters", "work", "state", "activations", "total"]]
    for number, stage in enumerate(forecast.stages):
        row = [
            str(number),
            str(stage.device),
            stage.first_module,
            f"{stage.parameters:,}",
            f"{stage.share_of_work:.0%}",
            as_size(stage.state_bytes),
        ]
        if (kept := stage.activation_bytes) is None:
            row += ["?", "?"]
        else:
            row += [as_size(kept), as_size(stage.state_bytes + kept)]
        rows.append(row)
    return as_table(rows, ">><>>>>>")


def _remarks(forecast: "Forecast") -> Iterator[str]:
    yield "State is weights, gradients and the optimizer's moments."
    if forecast.without_data:
        yield f"Activations are left out, as they need the training data: {forecast.without_data}"
    else:
        yield "Activations are what each stage keeps for backward passes, at the largest batch."
    if len(forecast.stages) > (workers := forecast.timeline.workers):
        sizes = [0] * workers
        for stage in forecast.stages:
            sizes[stage.device] += stage.state_bytes + (stage.activation_bytes or 0)
        totals = map(as_size, sizes)
        yield f"The stages of each device add up to {', '.join(totals)}."
    yield f"Expected bubble: {forecast.timeline.bubble:.1%} of the devices' time is idle."
    if better := forecast.better:
        yield f"It would be {better.bubble:.1%} with --pipeline_split {' '.join(better.split)}"
    yield f"This is a cost model: {forecast.assumption}, and transfers are free."

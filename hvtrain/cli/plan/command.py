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
from hvtrain.cli.terminal import say
from hvtrain.errors import InputError
from hvtrain.finetune.options import FinetuneOptions

if TYPE_CHECKING:
    from hvtrain.cli.plan.forecast import Forecast

_ALIGNMENTS = ">><>>>>>"  # of the table's columns


def plan(
    context: typer.Context,
    config: Config = None,
    mount: Mount = None,
    timeline: Annotated[
        Path | None, typer.Option(help="Also write the schedule as a Chrome/Perfetto trace.")
    ] = None,
) -> None:
    """Show a config's split, memory per stage, bubble and schedule, without a GPU."""
    options = options_of(context, config, mount)
    if isinstance(options, FinetuneOptions):
        raise InputError("A fine-tune cannot be planned yet.")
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
        trace = chrome_trace(forecast.timeline, options.pipeline_schedule, forecast.assumption)
        write_own_file(timeline, json.dumps(trace), TRACE_MARK, "--timeline")
        say(f"wrote {timeline}; open it in Perfetto or chrome://tracing")


def _table(forecast: "Forecast") -> Iterator[str]:
    rows = [["stage", "device", "begins at", "parameters", "work", "state", "activations", "total"]]
    for number, stage in enumerate(forecast.stages):
        row = [
            str(number),
            str(stage.device),
            stage.first_module,
            f"{stage.parameters:,}",
            f"{stage.share_of_work:.0%}",
            _size(stage.state_bytes),
        ]
        if (kept := stage.activation_bytes) is None:
            row += ["?", "?"]
        else:
            row += [_size(kept), _size(stage.state_bytes + kept)]
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, _ALIGNMENTS, widths, strict=True)
        yield "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in cells)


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
        totals = map(_size, sizes)
        yield f"The stages of each device add up to {', '.join(totals)}."
    yield f"Expected bubble: {forecast.timeline.bubble:.1%} of the devices' time is idle."
    if better := forecast.better:
        yield f"It would be {better.bubble:.1%} with --pipeline_split {' '.join(better.split)}"
    yield f"This is a cost model: {forecast.assumption}, and transfers are free."


def _size(size: int) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    if size >= 2**20:
        return f"{size / 2**20:,.1f} MiB"
    return f"{size / 2**10:,.1f} KiB"

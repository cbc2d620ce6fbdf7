"""Shows how training goes: a progress bar on a terminal, and scalars for TensorBoard."""

import os
import shutil
import sys
import time
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO

from hvtrain.comm.mesh import Mesh
from hvtrain.comm.processes import launchers
from hvtrain.errors import InputError
from hvtrain.job import find_launcher
from hvtrain.training.step import Measured, StepResult

_REDRAW_SECONDS, _BAR_WIDTH = 0.1, 20


class ProgressBar:
    """One line, which is taken away while other code may print. `total` may be unknown."""

    def __init__(self, first: int, total: int | None, *, wanted: bool) -> None:
        self._terminal = _open_terminal() if wanted else None
        self._first, self._total, self._began = first, total, time.monotonic()
        self._line, self._due = "", 0.0

    def show(self, result: StepResult) -> None:
        if self._terminal is not None and (
            time.monotonic() > self._due or result.step == self._total
        ):
            self._line, self._due = self._describe(result), time.monotonic() + _REDRAW_SECONDS
        # The cursor goes back to the start, so that a warning takes the bar's place.
        self._write(f"\x1b[K{self._line}\r")

    def hide(self) -> None:
        self._write("\x1b[K")

    def close(self) -> None:
        self._write(f"\x1b[K{self._line}\n" * bool(self._line))
        if self._terminal is not None:
            self._terminal.close()

    def _describe(self, result: StepResult) -> str:
        rate = (result.step - self._first) / (time.monotonic() - self._began)
        loss = "-" if result.loss is None else f"{result.loss:.4g}"
        line = f"step {result.step}  loss {loss}  {rate:.3g} steps/s"
        if self._total:
            done = "#" * (_BAR_WIDTH * result.step // max(self._total, result.step))
            left = timedelta(seconds=round(max(0, self._total - result.step) / rate))
            line = f"[{done:-<{_BAR_WIDTH}}] {line}  {left} left"
        return line[: shutil.get_terminal_size().columns - 1]

    def _write(self, text: str) -> None:
        if self._terminal is not None:
            with suppress(OSError):  # a terminal that has been closed must not end the training
                self._terminal.write(text.encode())


def _open_terminal() -> BinaryIO | None:
    """horovodrun passes on its ranks' output by whole lines, so the bar goes to its terminal."""
    with suppress(OSError, ValueError, AttributeError):
        if sys.stderr.isatty():
            return os.fdopen(os.dup(sys.stderr.fileno()), "wb", 0)
        is_launched = find_launcher(os.environ)[0] == "horovod"
        for pid, *_ in launchers()[-1:] if is_launched else ():
            if (path := Path(f"/proc/{pid}/fd/2").readlink()).is_relative_to("/dev/pts"):
                return os.fdopen(os.open(path, os.O_WRONLY | os.O_NOCTTY), "wb", 0)
    return None


class Scalars:
    """Each rank of the first replica writes those of its own stages."""

    def __init__(self, mesh: Mesh, folder: Path) -> None:
        self._is_first, self._writer = mesh.rank == 0, None
        with mesh.world.together():
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise InputError(
                    "tensorboard= needs TensorBoard: pip install tensorboard"
                ) from None
            if mesh.replica == 0:
                self._writer = SummaryWriter(str(folder), flush_secs=10)

    def write(self, result: StepResult, measured: Measured) -> None:
        if self._writer is None or result.loss is None:
            return
        scalars: dict[str, float | None] = {}
        if self._is_first:
            scalars = {key: getattr(result, key) for key in ("loss", "grad_norm", "loss_scale")}
            scalars |= {f"metrics/{name}": value for name, value in result.metrics.items()}
            scalars["learning_rate"] = measured.rate
        seconds: dict[str, float] = defaultdict(float)
        for (_, stage), spent in measured.seconds.items():
            if stage is not None:
                seconds[f"stage {stage}/seconds"] += spent
        scalars |= seconds | {f"stage {s}/grad_norm": norm for s, norm in measured.norms.items()}
        for name, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(name, value, result.step)

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

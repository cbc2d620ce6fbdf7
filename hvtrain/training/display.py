"""Shows how training goes: a progress bar on a terminal, and scalars for TensorBoard."""

import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from hvtrain.comm.mesh import Mesh
from hvtrain.control.processes import launchers
from hvtrain.errors import InputError
from hvtrain.job import find_launcher
from hvtrain.training.step import Measured, StepResult


class ProgressBar:
    """One line, which is taken away while other code may print. `total` may be unknown."""

    def __init__(self, first: int, total: int | None, *, wanted: bool) -> None:
        self._terminal = _open_terminal() if wanted else None
        self._bar = None
        self._is_hidden = False
        if self._terminal is not None:
            self._bar = tqdm(
                initial=first, total=total, file=self._terminal, unit="step", dynamic_ncols=True
            )

    def show(self, result: StepResult) -> None:
        if self._bar is None:
            return
        if result.loss is not None:
            self._bar.set_postfix_str(f"loss {result.loss:.4g}", refresh=False)
        is_drawn = self._bar.update(result.step - self._bar.n)
        if self._is_hidden and not is_drawn:
            self._bar.refresh()
        self._is_hidden = False

    def hide(self) -> None:
        if self._bar is not None:
            self._bar.clear()
            self._is_hidden = True

    def close(self) -> None:
        if self._bar is not None and self._terminal is not None:
            self._bar.close()
            with suppress(OSError):  # a terminal that has gone must not fail the training
                self._terminal.close()


def _open_terminal() -> TextIO | None:
    """horovodrun passes on its ranks' output by whole lines, so the bar goes to its terminal."""
    with suppress(OSError, ValueError, AttributeError):
        if sys.stderr.isatty():
            return os.fdopen(os.dup(sys.stderr.fileno()), "w")
        is_launched = find_launcher(os.environ)[0] == "horovod"
        for pid, *_ in launchers()[-1:] if is_launched else ():
            if (path := Path(f"/proc/{pid}/fd/2").readlink()).is_relative_to("/dev/pts"):
                return os.fdopen(os.open(path, os.O_WRONLY | os.O_NOCTTY), "w")
    return None


class Scalars:
    """Each rank of the first replica writes those of its own stages."""

    def __init__(self, mesh: Mesh, folder: Path) -> None:
        self._is_first = mesh.rank == 0
        self._writer = None
        with mesh.world.together():
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise InputError(
                    "tensorboard= needs TensorBoard: pip install tensorboard"
                ) from None
            if mesh.here.replica == mesh.here.tensor_rank == 0:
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

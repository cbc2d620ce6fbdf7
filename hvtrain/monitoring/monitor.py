"""What rank 0 shows of a run: the progress bar, TensorBoard and log/log.txt."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

from rich.live import Live
from rich.text import Text

import hvtrain
from hvtrain.monitoring.logs import logging_to, print_line

logger = logging.getLogger(__name__)

_BAR_WIDTH = 20
_SMOOTHING = 0.99
_SPEED_EVERY = 100
# Seconds between printed bars: a tenth of the time so far, within these bounds.
_SHORTEST_PAUSE = 2
_LONGEST_PAUSE = 60


class Monitor:
    def __init__(self, log_dir: Path, steps: int, live: Live | None) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow, and only rank 0 needs it

        self._board = SummaryWriter(str(log_dir))
        self._steps = steps
        self._live = live
        self._losses: dict[str, float] = {}
        self._steps_seen = 0
        self.start_clock()

    def start_clock(self) -> None:
        """Again after a slow set-up, which would count in the time that is left."""
        self._started = self._last_shown = time.monotonic()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._board.add_scalar(name, value, step)

    def step(
        self, result: "hvtrain.StepResult", source: str, loss: float, rate: float, examples: int
    ) -> None:
        """`examples` counts those since this process started."""
        self._steps_seen += 1
        elapsed = time.monotonic() - self._started
        name = f"loss/{source}" if source else "loss"
        values = {"lr": rate}
        if not result.skipped and result.grad_norm is not None:
            average = _SMOOTHING * self._losses.get(name, loss) + (1 - _SMOOTHING) * loss
            values[name] = self._losses[name] = average
            values["grad_norm"] = result.grad_norm
        if result.step % _SPEED_EVERY == 0:
            values["perf/ex_per_s"] = speed = examples / elapsed
            logger.info("%d examples trained at %d ex/s", examples, speed)
        self.scalars(result.step, values)
        self._show(result.step, f"{name} {loss:.4g}", elapsed)

    def _show(self, step: int, status: str, elapsed: float) -> None:
        filled = _BAR_WIDTH * step // self._steps
        left = timedelta(seconds=round(elapsed / self._steps_seen * (self._steps - step)))
        bar = f"[{'#' * filled:.<{_BAR_WIDTH}}] {step}/{self._steps}  {status}  {left} left"
        pause = min(max(elapsed / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if self._live:
            self._live.update(Text(bar))
        elif step == self._steps or time.monotonic() - self._last_shown >= pause:
            self._last_shown = time.monotonic()
            print_line(bar)

    def close(self) -> None:
        self._board.close()


@contextmanager
def monitoring(job: "hvtrain.Job", log_dir: Path, steps: int) -> Iterator[Monitor | None]:
    if job.rank:
        yield None
        return
    with ExitStack() as stack:
        stack.enter_context(logging_to(log_dir / "log.txt"))
        live = None
        # Launchers prefix each line, which garbles a bar that redraws itself: print whole lines.
        if job.engine == "local" and sys.stdout.isatty():
            live = stack.enter_context(Live())
        monitor = Monitor(log_dir, steps, live)
        stack.callback(monitor.close)
        yield monitor

"""Run the installer's commands: progress on the screen, everything else in a log."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from hvtrain.errors import InputError

# -P keeps a folder named horovod or pip in the working directory from being imported.
PYTHON = [sys.executable, "-P"]
PIP = [*PYTHON, "-m", "pip", "--no-input"]

_POLL_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 15  # without a terminal, where a line can't be redrawn
_SECONDS_TO_STOP = 10  # horovodrun takes up to five to end its ranks
_TAIL_LINES = 20
_ERROR_LINES = 10
_LINE_WIDTH = 240  # compiler command lines run to thousands of characters
_PERCENT = re.compile(r"\[ *(\d+)%\]")
_COMPILER_ERROR = re.compile(r"\d: (fatal )?error: |CMake Error|undefined reference")


class Steps:
    def __init__(self, log: Path) -> None:
        self._path = log
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            # Appended to, so that a later install from the cache keeps the log of the build.
            self._log = log.open("a", encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"Can't write {log}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._log.close()

    def run(
        self,
        title: str,
        command: Sequence[str | Path],
        environment: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> None:
        print(f"\n$ {shlex.join(map(str, command))}", file=self._log, flush=True)
        start = self._path.stat().st_size
        # A group of its own lets a time limit end the whole tree. Without a limit, the command
        # stays in ours, so that whatever stops the installer stops the compilers too.
        own_group = timeout is not None
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=own_group,
        )
        progress = _Progress(title)
        try:
            while (code := _wait(process, _POLL_SECONDS)) is None:
                if timeout is not None and progress.seconds > timeout:
                    break
                progress.update(self._output_since(start))
        finally:
            if process.poll() is None:
                _stop(process, own_group)
        progress.finish("done" if code == 0 else "failed")
        if code != 0:
            print(_excerpt(self._output_since(start)), file=sys.stderr)
            reason = f"did not end in {timeout:g} s" if code is None else f"failed (exit {code})"
            raise InputError(f"{title} {reason}. The full log is {self._path}")

    def _output_since(self, offset: int) -> str:
        with self._path.open("rb") as log:
            log.seek(offset)
            return log.read().decode(errors="replace")


class _Progress:
    """One line that is redrawn on a terminal; elsewhere, a new line now and then."""

    def __init__(self, title: str) -> None:
        self._started = time.monotonic()
        self._last_line = 0.0
        self._redraw = sys.stdout.isatty()
        print(title, flush=True)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def update(self, output: str) -> None:
        if self._redraw or self.seconds - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = self.seconds
            percents = _PERCENT.findall(output)
            self._show(f"{percents[-1]}%" if percents else "working", final=False)

    def finish(self, state: str) -> None:
        self._show(state, final=True)

    def _show(self, state: str, final: bool) -> None:
        erase = "\r\x1b[K" if self._redraw else ""
        end = "" if self._redraw and not final else "\n"
        print(f"{erase}  {state}, {self.seconds:.0f} s", end=end, flush=True)


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None


def _stop(process: subprocess.Popen[bytes], own_group: bool) -> None:
    send = os.killpg if own_group else os.kill
    send(process.pid, signal.SIGTERM)
    deadline = time.monotonic() + _SECONDS_TO_STOP
    # mpirun outlives the shell that started it, and needs its time to end the ranks.
    with contextlib.suppress(ProcessLookupError):
        while time.monotonic() < deadline:
            process.poll()
            send(process.pid, 0)
            time.sleep(0.05)
        send(process.pid, signal.SIGKILL)
    process.wait()


def _excerpt(output: str) -> str:
    """The tail, after the first compiler error, which pip's own clean-up pushes out of it."""
    lines = output.splitlines()
    earlier, shown = lines[:-_TAIL_LINES], lines[-_TAIL_LINES:]
    first = next((i for i, line in enumerate(earlier) if _COMPILER_ERROR.search(line)), None)
    if first is not None:
        shown = [*earlier[first : first + _ERROR_LINES], "...", *shown]
    return "\n".join(f"  | {line[:_LINE_WIDTH]}" for line in shown)

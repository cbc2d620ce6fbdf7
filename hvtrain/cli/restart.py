"""Run a job again after an accident that would not recur."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from hvtrain.cli.report.reading import Fault, read_faults
from hvtrain.control.processes import is_running_here, kill_if_here
from hvtrain.control.stop import grace_seconds
from hvtrain.errors import InputError
from hvtrain.runs import EXIT_PREEMPTED, FOLDER_VARIABLE, STOP_FILE, Run, newest_run

_ACCIDENTS = ("rank-lost", "hang", "device-error", "network-error")
_LINGER_SECONDS = 10.0  # for ranks that outlive their launcher, to write a report


def restart(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The job's output_dir.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The launcher.")],
    max_restarts: Annotated[
        int, typer.Option(min=0, help="How many in a row may bring no new checkpoint.")
    ] = 3,
) -> None:
    """Run a job, and again after a lost rank, a hang, a device or network error, or pre-emption."""
    job = _Job(folder, command)
    in_vain = 0
    signal.signal(signal.SIGTERM, job.pass_on)
    signal.signal(signal.SIGINT, job.note)  # the terminal sends it to the launcher too
    signal.signal(signal.SIGUSR1, job.ask_to_stop)
    while True:
        saved = _checkpoints(folder)
        status = job.run()
        if status == 0 and not job.was_preempted:
            return
        if job.signal == signal.SIGTERM:  # wherever it came, the run is unfinished
            raise typer.Exit(EXIT_PREEMPTED)
        if job.signal is not None:
            raise typer.Exit(128 + job.signal)
        cause, may_pass = job.cause(status)
        in_vain = 1 if _checkpoints(folder) - saved else in_vain + 1
        if not may_pass or in_vain > max_restarts:
            why = f"{max_restarts} restart(s) saved nothing new" if may_pass else "it would recur"
            print(f"hvtrain: not restarting after {cause}, since {why}.", file=sys.stderr)
            raise typer.Exit(status or 1)
        print(f"hvtrain: restarting after {cause}.", file=sys.stderr, flush=True)


class _Job:
    def __init__(self, folder: Path, command: list[str]) -> None:
        self._folder = folder
        self._command = command
        self.signal: int | None = None
        self._launcher: subprocess.Popen[bytes] | None = None
        self._before = Run()
        self._has_begun = False
        self._grace = grace_seconds()

    @property
    def was_preempted(self) -> bool:
        return self._run().ending == "pre-empted"

    def run(self) -> int:
        self._before = newest_run(self._folder)
        self._reports = set(self._folder.glob("faults/*.json"))
        if self.signal is not None:
            return 128 + self.signal
        known = {FOLDER_VARIABLE: str(self._folder.absolute())}
        try:
            self._launcher = subprocess.Popen(self._command, env=os.environ | known)
        except OSError as error:
            raise InputError(f"Cannot run {self._command[0]}: {error.strerror}.") from None
        status = self._launcher.wait()
        ranks = self._run().processes
        self._wait_for(ranks, _LINGER_SECONDS)
        if not self._fatal_faults():  # ranks that have lost their launcher are saving
            self._wait_for(ranks, self._grace)
        for rank in ranks:
            kill_if_here(rank)
        self._has_begun |= bool(ranks)
        return status if status >= 0 else 128 - status

    def cause(self, status: int) -> tuple[str, bool]:
        """Why the job ended, and whether another try may pass."""
        fatal = self._fatal_faults()
        for fault in fatal:
            # An assertion in a kernel, such as on an index, is the program's own mistake.
            if fault.kind not in _ACCIDENTS or "device-side assert" in fault.message:
                return f"{fault.kind} at step {fault.step}", False
        if fatal:
            return f"{fatal[0].kind} at step {fatal[0].step}", True
        run = self._run()
        if not run.name and status != 128 + signal.SIGKILL:
            # A command that has got further before may again.
            return f"a failure before any Trainer opened {self._folder}", self._has_begun
        if run.ending == "exited":
            return "an error in the program", False
        return "a pre-emption" if run.ending else "a kill", True

    def note(self, number: int, *_: Any) -> None:
        self.signal = number

    def pass_on(self, number: int, *_: Any) -> None:
        """To the ranks, because a launcher would kill them before they have saved."""
        self.note(number)
        reached = [kill_if_here(rank, number) for rank in self._run().processes]
        if not any(reached) and self._launcher is not None:
            self._launcher.send_signal(number)

    def ask_to_stop(self, *_: Any) -> None:
        """By a file, which waits for ranks that are still starting, on whatever host."""
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / STOP_FILE).touch()

    def _wait_for(self, ranks: list[Any], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(is_running_here, ranks)) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _fatal_faults(self) -> list[Fault]:
        """This try's."""
        faults = read_faults(self._folder)[0] if self._folder.is_dir() else []
        return [fault for fault in faults if fault.fatal and fault.path not in self._reports]

    def _run(self) -> Run:
        """This try's, or a blank one."""
        run = newest_run(self._folder)
        return Run() if run.name == self._before.name else run


def _checkpoints(folder: Path) -> set[Path]:
    return set(folder.glob("checkpoints/step-" + "[0-9]" * 8))

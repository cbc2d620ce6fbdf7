"""Run real multi-process jobs on loopback, with a time limit, and leave no process behind."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAUNCHERS = ["mpi", "gloo", "torchrun"]
_MARK = "HVTRAIN_TEST_JOB"
# A rank knows its launcher by the word in the comment.
_HOROVODRUN = "from horovod.runner.launch import run_commandline; run_commandline()  # horovodrun"


@dataclass
class Ended:
    returncode: int
    output: str
    seconds: float
    ended_at: float  # on the monotonic clock, which all processes share
    survivors: list[int]  # processes that outlived the launcher; they have been killed since


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher_command(launcher, ranks):
    """The words before `python`'s own arguments. Skips the test if the launcher is missing."""
    if launcher == "alone":
        return [sys.executable]
    if launcher == "torchrun":
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        run = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        return [*run, *address, "--no-python", sys.executable]
    if find_spec("horovod") is None:
        pytest.skip("Horovod is not installed; run `hvtrain install-horovod`")
    if launcher == "mpi" and not (shutil.which("mpirun") and find_spec("mpi4py")):
        pytest.skip("Horovod was installed without MPI")
    # A Horovod in a folder on PYTHONPATH has no script beside Python.
    horovodrun = shutil.which("horovodrun", path=Path(sys.executable).parent)
    run = [horovodrun] if horovodrun else [sys.executable, "-c", _HOROVODRUN]
    return [*run, f"--{launcher}", "-np", str(ranks), sys.executable]


class RunningJob:
    """A started job. Its processes are known by a mark in their environment."""

    def __init__(self, launcher, ranks, arguments, env=None, inherited=os.environ):
        self._mark = uuid.uuid4().hex
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._started = time.monotonic()
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "OMPI_MCA_btl_tcp_if_include": "lo"}
        folders = [str(ROOT), str(ROOT / "tests/startup"), inherited.get("PYTHONPATH")]
        path = os.pathsep.join(filter(None, folders))
        own = {_MARK: self._mark, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        own["PYTHONDONTWRITEBYTECODE"] = ""  # or every rank would compile hvtrain again
        self.process = subprocess.Popen(
            [*launcher_command(launcher, ranks), *map(str, arguments)],
            env=inherited | loopback | own | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
        self.process.wait()
        self._log.close()

    def output(self):
        self._log.seek(0)
        return self._log.read()

    def pids(self):
        found = []
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"{_MARK}={self._mark}".encode() in environ.read_bytes():
                    found.append(int(environ.parent.name))
        return found

    def wait_until(self, condition, timeout=120, pause=0.01):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the job never got that far:\n{self.output()}")
            time.sleep(pause)
        return result

    def wait(self, timeout, grace=10):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"the job was still running after {timeout} s:\n{self.output()}")
        seconds = time.monotonic() - self._started
        deadline = time.monotonic() + grace
        while self.pids() and time.monotonic() < deadline:
            time.sleep(0.05)
        return Ended(
            self.process.returncode, self.output(), seconds, self._started + seconds, self.pids()
        )


def launch(launcher, ranks, *arguments, timeout=240, env=None, check=True):
    """Run `python ARGUMENTS` on each rank. `launcher` is in LAUNCHERS, or "alone"."""
    with RunningJob(launcher, ranks, arguments, env) as job:
        ended = job.wait(timeout)
    assert not ended.survivors, f"processes outlived the job:\n{ended.output}"
    assert not check or ended.returncode == 0, ended.output
    return ended


def module_of(function):
    """The name under which a rank imports the function's file."""
    path = Path(function.__code__.co_filename).relative_to(ROOT)
    return ".".join(path.with_suffix("").parts)


def on_ranks(function, *arguments):
    """The arguments for `launch` that call `function` on each rank, with strings."""
    load = f"from {module_of(function)} import {function.__name__} as f"
    return ["-c", f"import sys; {load}; f(*sys.argv[1:])", *arguments]

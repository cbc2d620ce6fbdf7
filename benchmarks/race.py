"""Time contenders in turn, each in a job of its own that is frozen while another runs.

So none pays for another's background threads, and all meet the same drift in the machine's speed.
"""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Contender:
    """`builder` names a function of (device, **options) that returns the step to time.

    A step returns its loss, or None on a rank that has none.
    """

    name: str
    builder: str
    launcher: str = "alone"
    options: dict[str, Any] = field(default_factory=dict)
    same_result: bool = True
    is_short: bool = True  # if not, a step is long enough to need no warm-up in each round

    @property
    def ranks(self) -> int:
        return 1 if self.launcher == "alone" else 2


def race(
    contenders: Sequence[Contender], device: str, rounds: int, steps: int, tolerance: float
) -> dict[str, list[float]]:
    """Each contender's seconds per step, in each round."""
    seconds: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    with contextlib.ExitStack() as stack:
        jobs = [(c, stack.enter_context(_started(c, device))) for c in contenders]
        for index in range(-1, rounds):  # the first round is a warm-up
            losses = {}
            # Shuffled, so that no contender always has the same neighbours.
            for contender, job in random.Random(index).sample(jobs, len(jobs)):
                took, loss = job.run(steps)
                seconds[contender.name] += [took] * (index >= 0)
                losses |= {contender.name: loss} if contender.same_result else {}
            if losses and max(losses.values()) > min(losses.values()) * (1 + tolerance):
                raise RuntimeError(f"the contenders' losses differ: {losses}")
    return seconds


class _Job:
    def __init__(self, connections: list[Connection]) -> None:
        self._connections = connections
        self._pids = self._replies()

    def run(self, steps: int) -> tuple[float, float]:
        self.signal(signal.SIGCONT)
        self.tell(steps)
        replies = self._replies()
        self.signal(signal.SIGSTOP)
        losses = [loss for _, loss in replies if loss is not None]
        return max(took for took, _ in replies), sum(losses) / max(len(losses), 1)

    def tell(self, message: Any) -> None:
        for connection in self._connections:
            connection.send(message)

    def signal(self, number: int) -> None:
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _replies(self) -> list[Any]:
        if not all(connection.poll(_PATIENCE_SECONDS) for connection in self._connections):
            raise TimeoutError("a contender has stopped answering")
        return [connection.recv() for connection in self._connections]


@contextlib.contextmanager
def _started(contender: Contender, device: str) -> Iterator[_Job]:
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
        log = Path(folder, "log")
        with log.open("w") as output:
            process = subprocess.Popen(
                [*_launcher(contender), sys.executable, "-m", __name__, listener.address],
                env=os.environ | {"OMP_NUM_THREADS": "1", "HVTRAIN_CHECK_STREAMS": "0"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        job = None
        try:
            listener._listener._socket.settimeout(120)
            connections = [listener.accept() for _ in range(contender.ranks)]
            for connection in connections:
                connection.send((contender.builder, device, contender.options, contender.is_short))
            job = _Job(connections)
            job.signal(signal.SIGSTOP)
            yield job
            job.signal(signal.SIGCONT)
            job.tell(None)
            process.wait(60)
        except (EOFError, OSError) as error:
            raise RuntimeError(f"{contender.name} may have failed:\n{log.read_text()}") from error
        finally:
            if job is not None and process.poll() is None:
                job.signal(signal.SIGKILL)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def _launcher(contender: Contender) -> list[str]:
    if contender.launcher == "alone":
        return []
    if contender.launcher == "torchrun":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
        run = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        return [*run, *address, "--no-python"]
    return [str(Path(sys.executable).with_name("horovodrun")), "-np", "2"]


def _serve(address: str) -> None:
    import torch

    connection = Client(address)
    builder, device, options, is_short = connection.recv()
    module, function = builder.split(":")
    step = getattr(import_module(f"benchmarks.{module}"), function)(device, **options)
    connection.send(os.getpid())

    def now() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    while steps := connection.recv():
        if is_short:
            step()  # untimed: it lines the ranks up, and refills the caches
        began = now()
        for _ in range(steps):
            loss = step()
        connection.send(((now() - began) / steps, None if loss is None else float(loss)))


if __name__ == "__main__":
    _serve(sys.argv[1])
